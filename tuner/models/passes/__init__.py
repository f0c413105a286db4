"""Rewrites of a Relax module that expose its workloads and remove work around them."""
