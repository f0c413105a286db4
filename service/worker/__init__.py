"""Workers. Each device is served by a process of its own, the only kind that loads the compiler."""
