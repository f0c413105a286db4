"""Searches over a user's own knobs. The user compiles and times each config, so nothing here runs a kernel."""
