"""What the tuner works out about a device: its ceilings, its limits, and its distance from another."""
