"""What `prepare` leaves for the scans, in records numbered `chunk * HV + value head`.

`mixers`     W^T. Like the next, it is stored without its zeros.
`inverses`   T^T. KDA needs it only for the backward. GDN in 16 bits has two terms for each record: T^T rounded, and
             what the rounding took. On a repeated key each diagonal of T repeats one rounding error, and the sum of
             these can make a chunk's map expand the state where the true one contracts it.
`scales`     float32: the chunk's whole decay (one number, or one for each key channel), then vectors over its tokens.
`tiles`      KDA only: k exp(G), q exp(G) and T^T beta (k exp(G_last - G)), each [64, BK].

GDN's scan reads raw q and k, and scales its products instead.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...replay import empty
from .levels import make_table
from .plan import CHUNK, Heads, Plan
from .tokens import descriptor

# The vectors of a record. The forward needs only the first three, and only for GDN.
K_SCALE = tl.constexpr(0)  # exp(G) / |k|
Q_SCALE = tl.constexpr(1)  # scale exp(G) / |q|
TAIL_SCALE = tl.constexpr(2)  # beta exp(G_last - G) / |k|
BETA = tl.constexpr(3)
GATE = tl.constexpr(4)  # G, in base 2
K_NORM = tl.constexpr(5)  # 1 / |k|
Q_NORM = tl.constexpr(6)  # 1 / |q|

READ_KEYS = tl.constexpr(0)
READ_QUERIES = tl.constexpr(1)
WRITE_KEYS = tl.constexpr(2)

_GRAIN = tl.constexpr(16)  # a triangle's row starts at a multiple of this column: one 32-byte sector
_TRIANGLE = tl.constexpr(32 * (64 + _GRAIN.value))


class Workspace(NamedTuple):
    mixers: torch.Tensor
    inverses: torch.Tensor | None
    scales: torch.Tensor
    tiles: torch.Tensor | None
    levels: torch.Tensor | None  # KDA's table, in the type in which it sums gates


@triton.constexpr_function
def decay_size(heads: Heads) -> int:
    return heads.BK if heads.per_channel else 16


@triton.constexpr_function
def _scales_size(heads: Heads) -> int:
    return (heads.BK if heads.per_channel else 16) + 64 * 7


def allocate(plan: Plan, like: torch.Tensor) -> Workspace:
    records = 0 if plan.fused and not plan.backward else plan.chunks * plan.heads.HV
    # Float16 is enough for sums of gates: a relative error e in an exponent moves the decay by less than e / 2.
    sums = torch.float32 if plan.dtype == torch.float32 else torch.float16
    return Workspace(
        empty(like, records, _TRIANGLE.value),
        empty(like, records * plan.terms, _TRIANGLE.value) if plan.backward or not plan.heads.per_channel else None,
        empty(like, records, _scales_size.fn(plan.heads), dtype=torch.float32),
        empty(like, records * 3 * CHUNK, plan.heads.BK) if plan.heads.per_channel else None,
        make_table(like, sums) if plan.needs_levels else None,
    )


def blocks(x: torch.Tensor | None, rows: int, columns: int | None, tma: bool) -> Any:
    """A dense matrix, for `load_block` and `store_block`. Without `columns`, a block has whole rows."""
    if x is None or not tma:
        return x
    return descriptor(x, x.shape, x.stride(), [rows, columns or x.shape[1]])


@triton.jit
def _block(X, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    o_block = tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]
    return X + (tl.cast(row, tl.int64) * STRIDE + column) + o_block


@triton.jit
def load_block(X, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    if isinstance(X, tl.tensor):
        block = tl.load(_block(X, row, column, ROWS, COLUMNS, STRIDE))
    else:
        block = X.load([row, column])
    return block


@triton.jit
def store_block(X, row, block):
    if isinstance(X, tl.tensor):
        tl.store(_block(X, row, 0, block.shape[0], block.shape[1], block.shape[1]), block)
    else:
        X.store([row, 0], block.to(X.dtype))


@triton.jit
def load_key_tile(Tiles, record, WHICH: tl.constexpr, HEADS: tl.constexpr):
    return load_block(Tiles, (record * 3 + WHICH) * 64, 0, 64, HEADS.BK, HEADS.BK)


@triton.jit
def triangle_entries(Triangles, record, row, column):
    """The addresses of some entries of an upper triangle, and which of them are stored."""
    band, BANDS = row // _GRAIN, 64 // _GRAIN
    before = _GRAIN * (band * (2 * BANDS + 1 - band) // 2) + row % _GRAIN * (BANDS - band)
    start = Triangles + tl.cast(record, tl.int64) * _TRIANGLE
    return start + ((before - band) * _GRAIN + column), column // _GRAIN >= band


@triton.jit
def load_triangle(Triangles, record):
    p_triangle, m_triangle = triangle_entries(Triangles, record, tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :])
    return tl.load(p_triangle, m_triangle, 0.0)


@triton.jit
def load_both_terms(Inverses, record):
    """One above the other, as [128, 64]."""
    row = tl.arange(0, 128)[:, None]
    p_first, m_terms = triangle_entries(Inverses, 2 * record, row % 64, tl.arange(0, 64)[None, :])
    return tl.load(p_first + row // 64 * _TRIANGLE, m_terms, 0.0)


@triton.jit
def store_triangle(Triangles, record, rows, first_row: tl.constexpr = 0):
    row, column = first_row + tl.arange(0, rows.shape[0])[:, None], tl.arange(0, 64)[None, :]
    p_triangle, m_triangle = triangle_entries(Triangles, record, row, column)
    tl.store(p_triangle, rows, m_triangle)


@triton.jit
def decay_of(Scales, record, HEADS: tl.constexpr):
    return Scales + tl.cast(record, tl.int64) * _scales_size(HEADS)


@triton.jit
def load_decay(Scales, record, HEADS: tl.constexpr):
    """The factor of a [V, K] state."""
    if HEADS.per_channel:
        decay = tl.load(decay_of(Scales, record, HEADS) + tl.arange(0, HEADS.BK))[None, :]
    else:
        decay = tl.load(decay_of(Scales, record, HEADS))
    return decay


@triton.jit
def vector(Scales, record, WHICH: tl.constexpr, HEADS: tl.constexpr, o_token=None):
    if o_token is None:
        o_token = tl.arange(0, 64)
    return decay_of(Scales, record, HEADS) + (decay_size(HEADS) + 64 * WHICH) + o_token


@triton.jit
def store_gdn_scales(
    Scales, record, gate, total, beta, k_norm, q_norm, scale, BACKWARD: tl.constexpr, HEADS: tl.constexpr
):
    tl.store(decay_of(Scales, record, HEADS), tl.exp2(total))
    tl.store(vector(Scales, record, K_SCALE, HEADS), tl.exp2(gate) * k_norm)
    tl.store(vector(Scales, record, Q_SCALE, HEADS), tl.exp2(gate) * q_norm * scale)
    tl.store(vector(Scales, record, TAIL_SCALE, HEADS), tl.exp2(total - gate) * k_norm * beta)
    if BACKWARD:
        tl.store(vector(Scales, record, BETA, HEADS), beta)
        tl.store(vector(Scales, record, GATE, HEADS), gate)
        tl.store(vector(Scales, record, K_NORM, HEADS), k_norm)
        tl.store(vector(Scales, record, Q_NORM, HEADS), q_norm)
