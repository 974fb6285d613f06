"""Each route's launch settings, computed from the call's shape and the hardware."""

from typing import NamedTuple

from ..runtime.arithmetic import next_power_of_2
from ..runtime.hardware import Hardware
from .call import Attention
from .splits import mean_rows

SMALLEST_TILE = 16  # rows or keys, for a matrix instruction
WIDE = 64  # the rows of `kernels/sm90_wide.py`


class Tiling(NamedTuple):
    rows: int  # that one program attends for
    keys: int  # in one tile of the cache
    warps: int
    stages: int
    per_sm: int = 1  # programs that run on one SM at once
    rereads_query: bool = False


def width(size: int) -> int:
    """`size` as a power of two that a matrix instruction takes."""
    return max(SMALLEST_TILE, next_power_of_2(size))


def _rows(work: Attention, most: int) -> int:
    return int(min(width(mean_rows(work.q.shape[0], work.seqused_k.shape[0], work.group)), most))


def triton_shared_bytes(work: Attention, tiling: Tiling, hardware: Hardware) -> int:
    """An upper bound. Triton keeps a tile for every stage but one, and on NVIDIA the query too.

    A tile that is not aligned is not pipelined, and is stored once for each of its two products.
    """
    channels = width(work.latent.shape[3]) + width(work.rope.shape[3])
    size = max(2, work.q.itemsize)
    tiles = (max(1, tiling.stages - 1) if work.cache_is_aligned else 2) * tiling.keys * channels * size
    query = tiling.rows * channels * size
    return (max(tiles, query) if hardware.kind == "rocm" else tiles + query) + tiling.rows * tiling.keys * 4 + 2048


def triton_tiling(work: Attention, hardware: Hardware) -> Tiling:
    """The largest that fits in shared memory, or else the smallest."""
    narrow = work.latent.shape[3] <= 512 and work.q.itemsize < 4
    if hardware.is_rdna:
        return Tiling(SMALLEST_TILE, SMALLEST_TILE, 8, 1, rereads_query=True)
    if hardware.kind == "rocm":
        choices = [Tiling(16, 32, 4, 2)] if narrow else []
    elif hardware.kind == "interpreter":
        choices = [Tiling(_rows(work, 32), 64, 4, 3)]
    elif hardware.arch == "sm90" and narrow and work.latent.itemsize == 1 and _rows(work, 32) == 16:
        choices = [Tiling(16, 32, 4, 3, per_sm=2)]
    elif hardware.has_tensor_memory and narrow:  # Its code spills with more keys.
        choices = [Tiling(_rows(work, 32), 32, 8, 5), Tiling(16, 32, 8, 3)]
    else:
        choices = [Tiling(_rows(work, 32), 64, 8, 3), Tiling(16, 32, 8, 3)] if narrow else [Tiling(16, 16, 8, 3)]
    for tiling in choices:
        if triton_shared_bytes(work, tiling, hardware) <= hardware.shared_bytes:
            return tiling
    return Tiling(SMALLEST_TILE, SMALLEST_TILE, 4 if hardware.kind == "rocm" else 8, 2)


def gluon_tiling(work: Attention, hardware: Hardware) -> Tiling:
    if hardware.has_mma_sync:
        rows = _rows(work, 32)
        return Tiling(rows, 32, rows // 4, 4 if hardware.shared_bytes >= 163 * 1024 else 2)
    rows = 16 if hardware.arch == "gfx950" else _rows(work, WIDE)
    if rows == WIDE:
        return Tiling(WIDE, 32, 8, 4 if work.latent.itemsize == 1 else 6)
    if work.latent.itemsize == 1:  # one program widens while the other multiplies
        return Tiling(16, 64, 4, 2, per_sm=2)
    return Tiling(rows, 64, 4 if rows == 16 else 8, 2)
