"""Benchmarks of studies: replayed on a recorded table, and live against `triton.autotune`."""
