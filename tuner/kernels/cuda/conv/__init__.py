"""The CUDA families for particular kinds of convolution."""
