"""Checking and timing kernels, in a process that can be killed."""
