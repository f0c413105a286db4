"""Benchmarks of the search, and the parts that they share."""
