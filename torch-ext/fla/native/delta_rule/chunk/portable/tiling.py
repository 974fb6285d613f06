"""The portable kernels' tiles, from the plan and the card."""

from typing import NamedTuple

from ..kernel_set import Tiling
from ..plan import CHUNK, Plan


def scan_tiling(plan: Plan, token_tiles: int, stores_states: bool) -> Tiling:
    """For a scan that reads `token_tiles` tiles of keys or queries in each step."""
    tiling = _fitting(plan, token_tiles, stores_states, plan.fills_gpu, most_stages=3)
    if plan.hardware.has_mma_sync and plan.dtype.itemsize == 2:
        # Its operands pass through registers, which a wide tile of the state overflows.
        return Tiling(32, tiling.stages if plan.hardware.has_tma else 2, 4)
    return tiling


def summary_tiling(plan: Plan, token_tiles: int) -> Tiling:
    is_wide = (
        plan.heads.padded_key_size == 128 and plan.hardware.capability == 90
    )  # Blackwell's tensor memory is too small.
    return _fitting(plan, token_tiles, False, is_wide, most_stages=4 if is_wide and token_tiles == 1 else 3)


def _fitting(plan: Plan, token_tiles: int, stores_states: bool, prefers_wide: bool, most_stages: int) -> Tiling:
    heads, card, size = plan.heads, plan.hardware, plan.dtype.itemsize
    keys = heads.padded_key_size
    is_wide = prefers_wide and heads.padded_value_size % 128 == 0 and keys <= 128 and size == 2
    triangles = 1 if heads.per_channel else (token_tiles > 1) + plan.terms
    for rows in (128, 64) if is_wide else (64,):
        stage = CHUNK * (token_tiles * keys + rows + triangles * CHUNK) * size + 1024
        stores = rows * (CHUNK + keys * stores_states) * size
        # On Hopper, GDN's values and vectors go to registers at once, which frees one stage of their buffers.
        spared = CHUNK * rows * size + 1024 if card.capability == 90 and not heads.per_channel else 0
        stages = (card.shared_bytes + spared - stores) // stage
        if stages >= 3:  # With wgmma, two stages overlap nothing.
            break
    return Tiling(rows, max(1, min(stages, most_stages)) if size == 2 else 1, rows // 16)


class GradientTiling(NamedTuple):
    values: int  # The channels that a product takes at a time.
    keys: int
    warps: int


def gradient_tiling(plan: Plan) -> GradientTiling:
    # KDA spills with 64 keys. But on Hopper narrower tiles have another swizzle, and ptxas can miscompile a kernel that
    # has two.
    card, is_kda = plan.hardware, plan.heads.per_channel
    least = 64 if card.capability == 90 else 32
    keys, warps = least if is_kda else 64, 8 if card.has_tensor_memory else 4
    if plan.dtype.itemsize != 2 or card.shared_bytes < 99 * 1024:
        return GradientTiling(least, keys, warps)
    return GradientTiling(128 if plan.heads.padded_value_size == 128 else 64, keys, warps)
