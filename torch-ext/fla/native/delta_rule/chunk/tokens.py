"""Reading and writing one chunk of a [B, T, heads, channels] tensor, whatever its strides.

A kernel receives such a tensor as a TMA descriptor or as the tuple that `strided` makes. A chunk's place is the tuple
(batch, first token, tokens left in its sequence). Tokens past the sequence's end and channels past the head's are read
as zeros and never written.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

_constant = functools.lru_cache(maxsize=1024)(tl.constexpr)


def axis_strides(x: torch.Tensor) -> tuple[int, int, int]:
    """Of the batch, token and head axes. Torch leaves the stride of an axis of size 1 arbitrary."""
    strides, shape = x.stride(), x.shape
    token = strides[1]
    return strides[0] if shape[0] > 1 else token, token, strides[2] if shape[2] > 1 else token


def strided(x: torch.Tensor) -> tuple[Any, ...]:
    """The batch and head strides may grow with T. Triton recompiles when a number stops being a multiple of 16, so
    they travel in sixteenths of `unit`, the alignment that they share with the token stride."""
    batch, token, head = axis_strides(x)
    bits = batch | token | head | 16 if x.ndim == 4 else 1
    unit = bits & -bits
    return x, batch * 16 // unit, head * 16 // unit, _constant(token), _constant(unit)


def descriptor(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], block_shape: list[int]) -> Any:
    """For a tensor known to be aligned. Triton's own checks take longer than the launch."""
    made = object.__new__(TensorDescriptor)
    made.base, made.shape, made.strides, made.block_shape = base, shape, strides, block_shape
    return made


def addressable(x: torch.Tensor) -> bool:
    """Whether TMA can address `x`, whose channels are contiguous."""
    batch, token, head = axis_strides(x)
    return min(batch, token, head) > 0 and not (x.data_ptr() | (batch | token | head) * x.itemsize) & 15


def tiled(x: torch.Tensor, width: int, tma: bool, packed: bool) -> Any:
    """A descriptor of tiles `width` channels wide where TMA can address `x`, and `strided(x)` elsewhere."""
    if not (tma and addressable(x)):
        return strided(x)
    batch, token, head = axis_strides(x)
    B, T, heads, size = x.shape  # with the axes of size 1 first, a tile can feed a product from shared memory
    if packed:
        made = create_ragged_descriptor(x.as_strided((heads, T, size), (head, token, 1)), [1, 64, width], ragged_dim=1)
        made.base = x  # at the same address, and known to `replay`
        return made
    return descriptor(x, (B, heads, T, size), (batch, head, token, 1), [1, 1, 64, width])


@triton.jit
def later(at, chunks):
    """The place of a chunk further on in the same sequence."""
    return at[0], at[1] + 64 * chunks, at[2] - 64 * chunks


@triton.jit
def first_row(X, at, head):
    """The address of a head's first token in the chunk. `X[3]` is the distance to the next token's."""
    batch, first, _ = at
    units = tl.cast(batch, tl.int64) * (X[1] // 16) + tl.cast(head, tl.int64) * (X[2] // 16)
    return X[0] + units * X[4] + tl.cast(first, tl.int64) * X[3]


@triton.jit
def _tile(X, at, head, column, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    o_token, o_channel = tl.arange(0, 64)[:, None], tl.arange(0, WIDTH)[None, :]
    p_tile = first_row(X, at, head) + column + (o_token * X[3] + o_channel)
    return p_tile, (o_token < at[2]) & (column + o_channel < SIZE)


@triton.jit
def load_tile(X, at, head, column, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """[64, WIDTH], from channel `column` of a head of SIZE channels."""
    if not isinstance(X, tl.tensor_descriptor):
        p_tile, m_tile = _tile(X, at, head, column, SIZE, WIDTH)
        tile = tl.load(p_tile, m_tile, 0.0)
    elif len(X.shape) == 5:
        tile = load_ragged(X, at[1], at[2], [head, 0, column], 1).reshape(64, WIDTH)
    else:
        tile = X.load([at[0], head, at[1], column]).reshape(64, WIDTH)
    return tile


@triton.jit
def store_tile(X, at, head, column, SIZE: tl.constexpr, tile):
    WIDTH: tl.constexpr = tile.shape[1]
    if not isinstance(X, tl.tensor_descriptor):
        p_tile, m_tile = _tile(X, at, head, column, SIZE, WIDTH)
        tl.store(p_tile, tile, m_tile)
    elif len(X.shape) == 5:
        store_ragged(X, at[1], at[2], [head, 0, column], tile.to(X.dtype).reshape(1, 64, WIDTH), 1)
    else:
        X.store([at[0], head, at[1], column], tile.to(X.dtype).reshape(1, 1, 64, WIDTH))


@triton.jit
def load_raw_scalars(X, at, head, o_token):
    """Not cast, which would wait for the load."""
    return tl.load(first_row(X, at, head) + o_token * X[3], o_token < at[2], 0.0)


@triton.jit
def load_scalars(X, at, head, o_token=None):
    """[64] in float32, from a [B, T, heads] tensor. A Gluon kernel gives the tokens' indices, in its layout."""
    if o_token is None:
        o_token = tl.arange(0, 64)
    return load_raw_scalars(X, at, head, o_token).to(tl.float32)


@triton.jit
def store_scalars(X, at, head, values, o_token=None):
    if o_token is None:
        o_token = tl.arange(0, 64)
    tl.store(first_row(X, at, head) + o_token * X[3], values, o_token < at[2])
