"""Benchmarks of the service: its store, its pages, its readers, and its behaviour under faults."""
