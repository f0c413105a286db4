"""The CUDA families that compute a matmul, or a convolution as an implicit one."""
