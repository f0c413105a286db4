"""The CUDA family for softmax and the norms."""
