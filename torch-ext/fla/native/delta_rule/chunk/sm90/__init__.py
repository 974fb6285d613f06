"""Gluon kernels for Hopper, which the "gluon" route runs in place of their Triton twins. They take bfloat16, with K and
V padded to 128."""
