"""Reading and writing one chunk of a [B, tokens, heads, channels] tensor, whatever its strides.

A kernel receives such a tensor as a TMA descriptor or as a `Strided`, and `at` is the chunk's `Place`. Tokens past the
sequence's end and channels past the head's are read as zeros and never written.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged, store_ragged

from .places import CHUNK


@triton.jit
def first_row(X, at, head):
    """The address of a head's first token in the chunk. `X.token_stride` is the distance to the next token's."""
    batch, first, _ = at
    units = tl.cast(batch, tl.int64) * (X.batch_sixteenths // 16) + tl.cast(head, tl.int64) * (X.head_sixteenths // 16)
    return X.base + units * X.unit + tl.cast(first, tl.int64) * X.token_stride


@triton.jit
def _tile(X, at, head, column, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    o_token, o_channel = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH)[None, :]
    p_tile = first_row(X, at, head) + column + (o_token * X.token_stride + o_channel)
    return p_tile, (o_token < at.left) & (column + o_channel < SIZE)


@triton.jit
def load_tile(X, at, head, column, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """[64, WIDTH], from channel `column` of a head of SIZE channels."""
    if not isinstance(X, tl.tensor_descriptor):
        p_tile, m_tile = _tile(X, at, head, column, SIZE, WIDTH)
        tile = tl.load(p_tile, m_tile, 0.0)
    elif len(X.shape) == 5:
        tile = load_ragged(X, at.first, at.left, [head, 0, column], 1).reshape(CHUNK, WIDTH)
    else:
        tile = X.load([at.batch, head, at.first, column]).reshape(CHUNK, WIDTH)
    return tile


@triton.jit
def store_tile(X, at, head, column, SIZE: tl.constexpr, tile):
    WIDTH: tl.constexpr = tile.shape[1]
    if not isinstance(X, tl.tensor_descriptor):
        p_tile, m_tile = _tile(X, at, head, column, SIZE, WIDTH)
        tl.store(p_tile, tile, m_tile)
    elif len(X.shape) == 5:
        store_ragged(X, at.first, at.left, [head, 0, column], tile.to(X.dtype).reshape(1, CHUNK, WIDTH), 1)
    else:
        X.store([at.batch, head, at.first, column], tile.to(X.dtype).reshape(1, 1, CHUNK, WIDTH))


@triton.jit
def load_raw_scalars(X, at, head, o_token):
    """Not cast, which would wait for the load."""
    return tl.load(first_row(X, at, head) + o_token * X.token_stride, o_token < at.left, 0.0)


@triton.jit
def load_scalars(X, at, head, o_token=None):
    """[64] in float32, from a [B, T, heads] tensor. A Gluon kernel gives the tokens' indices, in its layout."""
    if o_token is None:
        o_token = tl.arange(0, CHUNK)
    return load_raw_scalars(X, at, head, o_token).to(tl.float32)


@triton.jit
def store_scalars(X, at, head, values, o_token=None):
    if o_token is None:
        o_token = tl.arange(0, CHUNK)
    tl.store(first_row(X, at, head) + o_token * X.token_stride, values, o_token < at.left)
