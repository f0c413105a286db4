"""Builds a Relax module with its winners in place, and profiles the result."""
