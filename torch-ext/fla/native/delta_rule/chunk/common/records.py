"""What `prepare` leaves for the scans, in records numbered `chunk * HV + value head`.

`mixers`     W^T. Like the next, it is stored without its zeros.
`inverses`   T^T. KDA needs it only for the backward. GDN in 16 bits has two terms for each record: T^T rounded, and
             what the rounding took. On a repeated key each diagonal of T repeats one rounding error, and the sum of
             these can make a chunk's map expand the state where the true one contracts it.
`scales`     float32: the chunk's whole decay (one number, or one for each key channel), then vectors over its tokens.
`tiles`      KDA only: k exp(G), q exp(G) and T^T beta (k exp(G_last - G)), each [64, BK].

GDN's scan reads raw q and k, and scales its products instead.
"""

import triton
import triton.language as tl

from .places import CHUNK

# The vectors of a record. The forward needs only the first three, and only for GDN.
K_SCALE = tl.constexpr(0)  # exp(G) / |k|
Q_SCALE = tl.constexpr(1)  # scale exp(G) / |q|
TAIL_SCALE = tl.constexpr(2)  # beta exp(G_last - G) / |k|
BETA = tl.constexpr(3)
GATE = tl.constexpr(4)  # G, in base 2
K_NORM = tl.constexpr(5)  # 1 / |k|
Q_NORM = tl.constexpr(6)  # 1 / |q|

VECTORS_SIZE = tl.constexpr(7 * CHUNK.value)

READ_KEYS = tl.constexpr(0)
READ_QUERIES = tl.constexpr(1)
WRITE_KEYS = tl.constexpr(2)

# A triangle is ten [16, 16] tiles in a row: the four of its first 16 rows, the three of the next, and so on.
TILE = tl.constexpr(16)
TRIANGLE = tl.constexpr(10 * TILE.value**2)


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
    return load_block(Tiles, (record * 3 + WHICH) * CHUNK, 0, CHUNK, HEADS.padded_key_size, HEADS.padded_key_size)


@triton.constexpr_function
def tile_number(down, across):
    return down * (7 - down) // 2 + across


@triton.jit
def triangle_start(Triangles, record):
    return Triangles + tl.cast(record, tl.int64) * TRIANGLE


@triton.jit
def triangle_entries(Triangles, record, row, column):
    """The addresses of some entries of an upper triangle, and which of them are stored."""
    down, across = row // TILE, column // TILE
    o_row, o_column = down * (7 - down) // 2 * TILE + row % TILE, across * (TILE * TILE) + column % TILE
    return triangle_start(Triangles, record) + (o_row * TILE + o_column), across >= down


@triton.jit
def load_triangle(Triangles, record):
    p_triangle, m_triangle = triangle_entries(
        Triangles, record, tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    )
    return tl.load(p_triangle, m_triangle, 0.0)


@triton.jit
def load_both_terms(Inverses, record):
    """One above the other, as [128, 64]."""
    row = tl.arange(0, 2 * CHUNK)[:, None]
    p_first, m_terms = triangle_entries(Inverses, 2 * record, row % CHUNK, tl.arange(0, CHUNK)[None, :])
    return tl.load(p_first + row // CHUNK * TRIANGLE, m_terms, 0.0)


@triton.jit
def store_triangle(Triangles, record, rows, first_column):
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    p_triangle, m_triangle = triangle_entries(Triangles, record, row, column)
    tl.store(p_triangle, rows, m_triangle & (column >= first_column))


@triton.jit
def decay_of(Scales, record, HEADS: tl.constexpr):
    return Scales + tl.cast(record, tl.int64) * (HEADS.decay_size + VECTORS_SIZE)


@triton.jit
def load_decay(Scales, record, HEADS: tl.constexpr):
    """The factor of a [V, K] state."""
    if HEADS.per_channel:
        decay = tl.load(decay_of(Scales, record, HEADS) + tl.arange(0, HEADS.padded_key_size))[None, :]
    else:
        decay = tl.load(decay_of(Scales, record, HEADS))
    return decay


@triton.jit
def vector(Scales, record, WHICH: tl.constexpr, HEADS: tl.constexpr, o_token=None):
    if o_token is None:
        o_token = tl.arange(0, CHUNK)
    return decay_of(Scales, record, HEADS) + (HEADS.decay_size + CHUNK * WHICH) + o_token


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
