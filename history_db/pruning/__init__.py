"""Drops old trials, jobs, models and libraries, while the service runs."""
