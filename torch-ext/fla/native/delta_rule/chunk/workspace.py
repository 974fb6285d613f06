"""The buffers that the preparation fills. `common/records.py` says what they hold."""

from typing import NamedTuple

import torch
from torch import Tensor

from .common import records
from .plan import CHUNK, Plan


class Workspace(NamedTuple):
    mixers: Tensor
    inverses: Tensor | None
    scales: Tensor
    tiles: Tensor | None


def allocate(plan: Plan, like: Tensor) -> Workspace:
    """A fused scan leaves nothing but the scales that the gradients read."""
    heads = plan.heads
    count = 0 if plan.fuses else plan.chunks * heads.HV
    scales = plan.chunks * heads.HV if plan.backward else count
    has_inverses = plan.backward or not heads.per_channel
    return Workspace(
        like.new_empty((count, records.TRIANGLE.value)),
        like.new_empty((count * plan.terms, records.TRIANGLE.value)) if has_inverses else None,
        like.new_empty((scales, heads.decay_size + records.VECTORS_SIZE.value), dtype=torch.float32),
        like.new_empty((count * 3 * CHUNK, heads.padded_key_size)) if heads.per_channel else None,
    )
