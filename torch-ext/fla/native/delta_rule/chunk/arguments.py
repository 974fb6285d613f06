"""The forms in which a kernel gets a [B, T, heads, channels] tensor, or a dense matrix."""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from ...runtime import compat
from ...runtime.hardware import Hardware
from ...runtime.launch import Descriptor
from .plan import CHUNK


class Strided(NamedTuple):
    """The batch and head strides may grow with T, and Triton recompiles when a number stops being a multiple of 16. So
    they travel in sixteenths of `unit`, the alignment that they share with the token stride."""

    base: Tensor
    batch_sixteenths: int
    head_sixteenths: int
    token_stride: Any  # A constexpr, as is the next.
    unit: Any


def _axis_strides(x: Tensor) -> tuple[int, int, int]:
    """Of the batch, token and head axes. Torch leaves the stride of an axis of size 1 arbitrary."""
    strides, shape = x.stride(), x.shape
    token = strides[1]
    return strides[0] if shape[0] > 1 else token, token, strides[2] if shape[2] > 1 else token


def strided(x: Tensor) -> Strided:
    batch, token, head = _axis_strides(x)
    bits = batch | token | head | 16 if x.ndim == 4 else 1
    unit = int(bits & -bits)
    return Strided(x, batch * (16 // unit), head * (16 // unit), tl.constexpr(int(token)), tl.constexpr(unit))


def is_addressable(x: Tensor) -> bool:
    """Whether TMA can address `x`, whose channels are contiguous."""
    batch, token, head = _axis_strides(x)
    return batch > 0 and token > 0 and head > 0 and not (x.data_ptr() | (batch | token | head) * x.itemsize) & 15


def token_tiles(x: Tensor, width: int, is_packed: bool) -> Descriptor:
    """Of one chunk and `width` channels. With the axes of size 1 first, a tile can feed a product as it is."""
    (batch, token, head), (B, T, heads, size) = _axis_strides(x), x.shape
    if is_packed:
        return Descriptor(x, *compat.ragged_view(heads, size, head, token), [1, 1, 1, CHUNK, width])
    return Descriptor(x, (B, heads, T, size), (batch, head, token, 1), [1, 1, CHUNK, width])


def row_blocks(matrix: Tensor, rows: int) -> Descriptor:
    """Blocks of whole rows of a dense matrix."""
    columns = int(matrix.shape[1])
    return Descriptor(matrix, matrix.shape, (columns, 1), [rows, columns])


def blocks_for(card: Hardware, matrix: Tensor | None, rows: int) -> Descriptor | Tensor | None:
    """For `load_block` and `store_block`, which take either."""
    return row_blocks(matrix, rows) if matrix is not None and card.has_tma else matrix
