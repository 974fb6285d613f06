"""Kernel code that several ops share."""
