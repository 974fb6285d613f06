"""The convolution's Triton kernels."""
