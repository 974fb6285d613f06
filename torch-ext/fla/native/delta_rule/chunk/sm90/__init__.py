"""Hopper's kernel set, in Gluon. It takes bfloat16, with K and V padded to 128."""
