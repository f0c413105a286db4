"""Compiling: a pool of warm processes, its division among jobs, and the cache of binaries."""
