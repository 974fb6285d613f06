"""The kernel set in plain Triton, which runs on every card and in the interpreter."""
