"""GDN's `prepare` and `scan` in one kernel. T and W stay on the SM, and q and k are read once.

A program takes a sequence of one value head, and three partitions of its warps pass each chunk along. `feed.py` moves
tiles and finds each token's factors, `prepare.py` finds T and W, and `scan.py` takes the state through the chunk.
`shared.py` has what they hand each other.
"""
