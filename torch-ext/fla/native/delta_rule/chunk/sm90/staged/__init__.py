"""The scan of a workspace that all of the SMs have prepared. It serves calls whose scans fill too few of them."""
