"""Workers. Each device has a worker process of its own, whose child processes compile and measure its kernels."""
