"""MLA's kernels: the logic that they share, one in plain Triton, and a small file for each architecture in Gluon."""
