"""The public API: reading it from source, comparing two of them, and the version rule."""
