"""What the search benchmarks share."""
