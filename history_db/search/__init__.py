"""What a search is given from the store: the nearest workloads and their trials."""
