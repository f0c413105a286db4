"""Checks and times kernels, in a process that can be killed."""
