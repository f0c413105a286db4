"""The CUDA families for attention. Each takes tiles of queries through blocks of keys, with a running softmax."""
