"""Compiles candidates, in a pool of warm processes that jobs share, into a cache of binaries."""
