"""Our own kernels. Triton is imported only when a route that needs it runs."""
