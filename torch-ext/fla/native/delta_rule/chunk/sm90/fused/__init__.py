"""GDN's `prepare` and `scan` in one kernel. T and W stay on the SM, and q and k are read once.

A program takes a sequence of one value head. One warp group prepares a chunk while two more take the state through
the chunk before it. The backward's replay writes its workspace in place of the output.
"""
