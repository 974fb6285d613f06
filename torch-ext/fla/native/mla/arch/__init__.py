"""One file for each architecture that has a Gluon kernel: its layouts, loads and matrix instruction."""
