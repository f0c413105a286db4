"""Workers. Each device has a worker process of its own, and no other process of the service loads the compiler."""
