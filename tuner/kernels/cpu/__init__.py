"""Kernel families for CPUs, compiled through LLVM."""
