"""What every benchmark shares: cases, clocks, pinning upstream, and the report."""
