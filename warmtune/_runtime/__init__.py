"""What the client shares with the tuner: devices, data types, the kernel runtime and compiled models."""
