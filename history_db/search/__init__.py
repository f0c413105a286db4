"""Loads the history that seeds a search: the nearest workloads and their trials."""
