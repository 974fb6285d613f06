"""GDN's `prepare` for unit keys in 16 bits: one warp keeps a chunk's triangles in registers, as 16 x 16 tiles.

It skips the zero half of each triangle and never waits at a barrier, and the value heads of a qk head share their Gram
matrices. So it inverts without the gate and applies the decay afterwards, which needs unit keys to stay in range.
That order also keeps a repeated key's entries of A equal: with the decay, each diagonal would round in its own way.

The results' columns, the readers, are in the order of `adjacent`, so a tile goes from registers straight to memory.
The registers are full, and each `keep_order` stops ptxas from starting on later tiles, which it would spill.
"""

import triton
import triton.language as tl

from ....device.dependent_launch import wait_for_previous_kernel
from ....device.ordering import keep_order, to_float16_now
from ....runtime import compat
from ..common import ordinary, records
from ..common.places import CHUNK, adjacent, find_chunk
from ..common.steps import (
    BETA_GAIN,
    activate_gates,
    inverse_norm,
    load_raw_gates,
    running_gate,
    two_terms,
    with_gain,
)
from ..common.tokens import first_row

_INTERPRETED = tl.constexpr(compat.is_interpreting())
_KEY_BLOCK = tl.constexpr(32)  # channels loaded at a time


@triton.jit
def _times_transpose(x, y, acc=None, DTYPE: tl.constexpr = tl.float16):
    """x @ y.T. A plain y.T would go through shared memory."""
    return tl.dot(x, y.reshape(16, 2, 8).permute(1, 2, 0).reshape(16, 16), acc, out_dtype=DTYPE)


@triton.jit
def _diagonal(tile):
    return tl.sum(tl.where(tl.arange(0, 16)[:, None] == tl.arange(0, 16)[None, :], tile, 0.0), 1)


@triton.jit
def _quarters(x):
    even, odd = x.reshape(2, 2, 16).permute(2, 0, 1).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@triton.jit
def _join(x):
    return tl.join(tl.join(x[0], x[1]), tl.join(x[2], x[3]))


@triton.jit
def _by_token(parts):
    """[64], from its quarters."""
    return _join(parts).permute(2, 1, 0).reshape(CHUNK)


@triton.jit
def _store_tile(Triangles, record, DOWN: tl.constexpr, ACROSS: tl.constexpr, tile):
    by_token = tile.reshape(16, 2, 4, 2).permute(0, 2, 1, 3).reshape(16, 16)
    o_tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    if not _INTERPRETED:
        o_tile = tl.max_contiguous(o_tile, [1, 4])
    tl.store(records.triangle_start(Triangles, record) + 256 * records.tile_number(DOWN, ACROSS) + o_tile, by_token)


@triton.jit
def _load_rows(X, p_first, TILE: tl.constexpr, row, tokens, channels, HEADS: tl.constexpr):
    o_key, m_rows = tl.arange(0, _KEY_BLOCK)[None, :], 16 * TILE + row < tokens
    if HEADS.key_size % _KEY_BLOCK.value:
        m_rows &= o_key < channels
    return tl.load(p_first + 16 * TILE * X.token_stride + (row * X.token_stride + o_key), m_rows, 0.0)


@triton.jit
def _gram_tiles(Q, K, at, h, HEADS: tl.constexpr):
    """The lower tiles of K K^T; or given Q, those of Q K^T and q's squared lengths, whose rows are readers."""
    row, z, none = tl.arange(0, 16)[:, None], tl.zeros((16, 16), tl.float32), tl.zeros((16,), tl.float32)
    tiles, qq = ((z,), (z, z), (z, z, z), (z, z, z, z)), (none, none, none, none)
    for d in tl.range(0, HEADS.key_size, _KEY_BLOCK, num_stages=3):
        k, tiles_next, qq_next = (), (), ()
        for i in tl.static_range(4):
            k += (_load_rows(K, first_row(K, at, h) + d, i, row, at.left, HEADS.key_size - d, HEADS),)
            if Q is None:
                left, squares = k[i], qq[i]
            else:
                left = _load_rows(Q, first_row(Q, at, h) + d, i, adjacent(row), at.left, HEADS.key_size - d, HEADS)
                squares = qq[i] + _diagonal(tl.dot(left, left.T))
            tiles_row = ()
            for j in tl.static_range(i + 1):
                tiles_row += (tl.dot(left, k[j].T, tiles[i][j]),)
            keep_order()
            tiles_next += (tiles_row,)
            qq_next += (squares,)
        tiles, qq = tiles_next, qq_next
    return tiles, qq


@triton.jit
def _of_unit_keys(kk, CHECKS: tl.constexpr, ACT: tl.constexpr):
    """The tiles of the normalised -K K^T in float16, the factors that normalise k, and its squared lengths.

    If it CHECKS, a key of another length than 1 counts as zero."""
    unit, norms, squares = (), (), ()
    for i in tl.static_range(4):
        squares += (_diagonal(kk[i][i]),)
        norms += (tl.where(ordinary.has_length_1(squares[i]), 1.0, 0.0) if CHECKS else inverse_norm(squares[i], ACT),)
        unit_row = ()
        for j in tl.static_range(i + 1):
            a = kk[i][j] * -norms[i][:, None] * norms[j][None, :]
            if i == j and CHECKS:  # An infinite squared length has left NaN on the diagonal.
                a = tl.maximum(a, -2.0)
            unit_row += (to_float16_now(a),)
        unit += (unit_row,)
    return unit, norms, _by_token(squares)


@triton.jit
def _of_unit_queries(qk, qq, k_norms, ACT: tl.constexpr):
    """Likewise Q K^T, and q's squared lengths. A query may have any, as its entries reach no other token's."""
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    unit, squares = (), ()
    for i in tl.static_range(4):
        squares += (qq[i].reshape(2, 4, 2).permute(1, 0, 2).reshape(16),)
        unit_row = ()
        for j in tl.static_range(i + 1):
            p = qk[i][j] * inverse_norm(qq[i], ACT)[:, None] * k_norms[j][None, :]
            if i == j:  # After a `where`, each 16-bit entry would keep a register to itself.
                p *= (adjacent(row) >= column).to(tl.float32)
            unit_row += (to_float16_now(p),)
        unit += (unit_row,)
    return unit, _by_token(squares)


@triton.jit
def _invert_tile(a_t):
    """(I - strict_lower(a))^-1, from a^T, by merging blocks of 1, 2, 4 and then 8."""
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    eye = (row == column).to(tl.float16)
    inverse_t = a_t * ((row % 2 == 0) & (column == row + 1)).to(tl.float16) + eye
    inverse = _times_transpose(eye, inverse_t)
    for level in tl.static_range(1, 4):
        corner = ((row >> level) == (column >> level) + 1) & ((row >> level) % 2 == 1)
        y = _times_transpose(inverse, a_t) * corner.to(tl.float16)
        inverse, inverse_t = _times_transpose(y, inverse_t, inverse), _times_transpose(inverse_t, y, inverse_t)
    return inverse


@triton.jit(do_not_specialize=["n_tokens"])
def prepare_gdn_in_a_warp(
    Q,
    K,
    G,
    ALog,
    DtBias,
    Beta,
    Mixers,
    Inverses,
    Scales,
    Irregular,
    Chunks,
    n_tokens,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BACKWARD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Grid: one warp for each chunk and qk head. From Q, K, G and Beta by token, it writes its value heads' records.

    Irregular is as in `ordinary.py`, or None if the keys are known to have length 1.
    """
    GROUP: tl.constexpr = HEADS.HV // HEADS.H
    DTYPE: tl.constexpr = Mixers.dtype.element_ty
    wait_for_previous_kernel(OVERLAP)
    at, h = find_chunk(Chunks, tl.program_id(0) // HEADS.H, n_tokens), tl.program_id(0) % HEADS.H
    if at.left <= 0:
        if Irregular is not None:
            for member in range(GROUP):
                tl.store(Irregular + tl.program_id(0) * GROUP + member, 0)
        return
    # Both Gram matrices in float32 would not fit in the registers, so the keys are read twice.
    kk, k_factors, k_squares = _of_unit_keys(_gram_tiles(None, K, at, h, HEADS)[0], Irregular is not None, ACT)
    qk, qq = _gram_tiles(Q, K, at, h, HEADS)
    # Any earlier, these would be spilled as they arrive, and the keys' loads would wait for that.
    o_token = tl.arange(0, CHUNK)
    raw = load_raw_gates(G, Beta, at, h * GROUP, o_token)
    qk, q_squares = _of_unit_queries(qk, qq, k_factors, ACT)
    keep_order()
    k_norm, q_norm = inverse_norm(k_squares, ACT), inverse_norm(q_squares, ACT)
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    as_readers = (adjacent(row) == column).to(tl.float16)
    for member in range(GROUP):
        record, hv = tl.program_id(0) * GROUP + member, h * GROUP + member
        g, beta = activate_gates(raw, ALog, DtBias, at, hv, o_token, HEADS, ACT)
        gate, total = running_gate(g)
        records.store_gdn_scales(Scales, record, gate, total, beta, k_norm, q_norm, scale, BACKWARD, HEADS)
        if Irregular is not None:
            keeps = ordinary.is_ordinary(k_squares, q_squares, beta)
            ordinary.count_irregular(Irregular, record, keeps, o_token)
            beta = tl.where(ordinary.is_strength(beta), beta, 0.0)  # With `keeps`, Triton adds 1,000 instructions.
        gates, betas = _quarters(gate), _quarters(beta)
        readers_gates = _quarters(gate.reshape(4, 4, 2, 2).permute(0, 2, 1, 3).reshape(CHUNK))
        if GROUP > 1:  # They are loaded a head ahead, as nothing else hides the wait.
            raw = load_raw_gates(G, Beta, at, h * GROUP + tl.minimum(member + 1, GROUP - 1), o_token)
        diagonal = ()
        for i in tl.static_range(4):
            diagonal += (_invert_tile(kk[i][i] * betas[i].to(tl.float16)[:, None]),)
        for j in tl.static_range(4):
            # Forward substitution down tile column j: t is tile (i, j) of the ungated T, transposed, and
            # written[i - j] that of beta T, which raised[i - j] has with beta's gain.
            written, raised = (), ()
            for i in tl.static_range(j, 4):
                keep_order()
                if i == j:
                    t = _times_transpose((row == column).to(tl.float16), diagonal[j])
                else:
                    t = tl.zeros((16, 16), tl.float16)
                    for p in tl.static_range(j, i):
                        t = _times_transpose(written[p - j], kk[i][p], t)
                    t = _times_transpose(t, diagonal[i])
                written += (t * betas[i].to(tl.float16)[None, :],)
                raised += (t * with_gain(betas[i]).to(tl.float16)[None, :],)
                mixer = tl.zeros((16, 16), tl.float32)
                for p in tl.static_range(j, i + 1):
                    mixer = _times_transpose(raised[p - j], qk[i][p], mixer, tl.float32)
                gap = readers_gates[i][None, :] - gates[j][:, None]
                if i == j:
                    gap = tl.where(adjacent(column) > row, gap, 0.0)
                decay = tl.exp2(gap)
                _store_tile(Mixers, record, j, i, (mixer * decay * (scale / BETA_GAIN)).to(DTYPE))
                high, low = two_terms(_times_transpose(t, as_readers, None, tl.float32) * decay, DTYPE)
                _store_tile(Inverses, 2 * record, j, i, high)
                _store_tile(Inverses, 2 * record + 1, j, i, low)
