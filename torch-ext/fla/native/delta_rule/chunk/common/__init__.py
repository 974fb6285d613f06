"""Kernel code that every kernel set shares."""
