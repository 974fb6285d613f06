"""What the sweeps of seeded random calls share."""

import os

import torch


def count_calls(on_gpu, on_cpu):
    """FLA_RANDOM_CALLS sets the size of every sweep: 500 is thorough on a GPU."""
    return int(os.environ.get("FLA_RANDOM_CALLS", on_gpu if torch.cuda.is_available() else on_cpu))
