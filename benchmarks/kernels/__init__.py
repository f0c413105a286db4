"""Benchmarks of kernels against the vendors' and against each other."""
