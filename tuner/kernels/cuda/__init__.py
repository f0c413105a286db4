"""Kernel families for NVIDIA GPUs, and the pieces that they share."""
