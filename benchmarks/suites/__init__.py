"""One module for each family of ops, found by `run.py`.

A module has `OPS`, a dict from each op's name to its table's heading, and `cases(request)`, which yields `Case`s
without making any tensors.
"""
