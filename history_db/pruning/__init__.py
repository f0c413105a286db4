"""Drops old trials, jobs, models and libraries, and studies' trials, while the service runs."""
