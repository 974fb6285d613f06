"""The chunk-parallel half: each chunk's T and W. They are built transposed, as the scan multiplies them."""

import triton
import triton.language as tl

from ..common import levels, ordinary, records
from ..common.places import CHUNK, Head, find_chunk
from ..common.steps import (
    BETA_GAIN,
    Gates,
    activate_gate,
    dot,
    inverse_norm,
    load_beta,
    load_raw_gate,
    running_gate,
    two_terms,
    with_gain,
)
from ..common.tokens import load_tile


@triton.jit
def _merge(inverse, corners):
    """The inverse for blocks twice as large, given the negated entries that join them. Unlike a Neumann series,
    this forms nothing larger than the result, so repeated keys are safe."""
    # A float16 accumulator would save conversions, but Triton 3.6 then serialises every product of the kernel.
    return dot(dot(inverse, corners).to(inverse.dtype), inverse, inverse.to(tl.float32)).to(inverse.dtype)


@triton.jit
def _head(Chunks, record, n_tokens, HEADS: tl.constexpr):
    return Head(find_chunk(Chunks, record // HEADS.HV, n_tokens), record % HEADS.HV, record)


@triton.jit
def _gdn_record(
    Q,
    K,
    G,
    ALog,
    DtBias,
    Beta,
    Mixers,
    Inverses,
    Scales,
    head,
    first,
    scale,
    IS_NEW: tl.constexpr,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BACKWARD: tl.constexpr,
    SOLVE: tl.constexpr,
):
    """Writes the entries of the tokens from `first` on, and the scales if the record IS_NEW."""
    at, hv, record = head
    k = load_tile(K, at, hv // (HEADS.HV // HEADS.H), 0, HEADS.key_size, HEADS.padded_key_size)
    q = load_tile(Q, at, hv // (HEADS.HV // HEADS.H), 0, HEADS.key_size, HEADS.padded_key_size)
    beta = load_beta(Beta, at, hv, ACT)
    gate, total = running_gate(activate_gate(load_raw_gate(Gates(G, ALog, DtBias), at, hv, 0, 1, HEADS), ACT))
    k_norm = inverse_norm(tl.sum(k.to(tl.float32) * k, 1), ACT)
    q_norm = inverse_norm(tl.sum(q.to(tl.float32) * q, 1), ACT)
    if IS_NEW:
        records.store_gdn_scales(Scales, record, gate, total, beta, k_norm, q_norm, scale, BACKWARD, HEADS)

    j, i = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    decay = tl.exp2(tl.where(i >= j, gate[None, :] - gate[:, None], float("-inf")))
    # In float16 the decay comes after the inverse, as in `prepare_warp.py`. Other keys may need it to stay in range.
    if SOLVE.is_fp16():
        before, after = tl.where(i >= j, (k_norm * beta)[:, None], 0.0), decay
    else:
        before, after = decay * (k_norm * beta)[:, None], 1.0
    a = (dot(k, k.T) * before * -k_norm[None, :]).to(SOLVE)
    p = (dot(k, q.T) * before * (q_norm * BETA_GAIN)[None, :]).to(SOLVE)
    inverse = tl.where(i == j, 1.0, tl.where(levels.pairs_at(i, j, 0), a, 0.0)).to(SOLVE)
    for level in range(1, levels.LEVELS):
        inverse = _merge(inverse, tl.where(levels.pairs_at(i, j, level), a, 0.0).to(SOLVE))
    records.store_triangle(Mixers, record, dot(inverse, p) * after * (scale / BETA_GAIN), first)
    decayed = inverse.to(tl.float32) * after
    if Inverses.dtype.element_ty.is_fp32():
        records.store_triangle(Inverses, record, decayed, first)
    else:
        high, low = two_terms(decayed, Inverses.dtype.element_ty)
        records.store_triangle(Inverses, 2 * record, high, first)
        records.store_triangle(Inverses, 2 * record + 1, low, first)


@triton.jit(do_not_specialize=["n_tokens", "n_records"])
def prepare_gdn(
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
    n_records,
    Chunks,
    n_tokens,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BACKWARD: tl.constexpr,
    SOLVE: tl.constexpr,
):
    """Grid: one program for each record. From Q, K, G and Beta by token, it writes Mixers, Inverses and Scales.

    SOLVE is the type in which it inverts.
    Given Irregular, any number of programs take turns, and write only what `ordinary.py` leaves to them.
    """
    if Irregular is None:
        head = _head(Chunks, tl.program_id(0), n_tokens, HEADS)
        if head.at.left > 0:
            _gdn_record(
                Q, K, G, ALog, DtBias, Beta, Mixers, Inverses, Scales, head, 0, scale, True, HEADS, ACT, BACKWARD, SOLVE
            )
    else:
        end = ordinary.end_of_turns(Irregular, n_records)
        for record in tl.range(tl.program_id(0), end, tl.num_programs(0), disable_licm=True):
            head, count = _head(Chunks, record, n_tokens, HEADS), tl.load(Irregular + record)
            if count > 0:
                _gdn_record(
                    Q,
                    K,
                    G,
                    ALog,
                    DtBias,
                    Beta,
                    Mixers,
                    Inverses,
                    Scales,
                    head,
                    CHUNK - count,
                    scale,
                    False,
                    HEADS,
                    ACT,
                    BACKWARD,
                    SOLVE,
                )


@triton.jit
def _normalise(blocks, DTYPE: tl.constexpr, ACT: tl.constexpr):
    """A chunk of q or k, given as a tuple of blocks of channels; and its inverse norms."""
    unit, squares = (), tl.zeros(blocks[0].shape, tl.float32)
    for b in tl.static_range(len(blocks)):
        squares += blocks[b].to(tl.float32) * blocks[b]
    norm = inverse_norm(tl.sum(squares, 1), ACT)
    for b in tl.static_range(len(blocks)):
        unit += ((blocks[b] * norm[:, None]).to(DTYPE),)
    return unit, norm


@triton.jit
def _kda_record(
    Q,
    K,
    G,
    ALog,
    DtBias,
    Beta,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    Levels,
    head,
    first,
    scale,
    IS_NEW: tl.constexpr,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    SOLVE: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Writes the entries of the tokens from `first` on, and the scales if the record IS_NEW."""
    at, hv, record = head
    DTYPE: tl.constexpr = Tiles.dtype.element_ty
    KEYS: tl.constexpr = tl.float16 if SOLVE.is_fp16() else DTYPE
    SUMS: tl.constexpr = Levels.dtype.element_ty
    BLOCKS: tl.constexpr = HEADS.padded_key_size // WIDTH
    # Few programs fit on an SM, so each wait for memory shows: all loads come first, and all stores last.
    k, q, raw_gates, g = (), (), (), ()
    for b in tl.static_range(BLOCKS):
        k += (load_tile(K, at, hv // (HEADS.HV // HEADS.H), WIDTH * b, HEADS.key_size, WIDTH),)
        q += (load_tile(Q, at, hv // (HEADS.HV // HEADS.H), WIDTH * b, HEADS.key_size, WIDTH),)
        raw_gates += (load_raw_gate(Gates(G, ALog, DtBias), at, hv, WIDTH * b, WIDTH, HEADS),)
    beta = load_beta(Beta, at, hv, ACT)
    for b in tl.static_range(BLOCKS):
        g += (activate_gate(raw_gates[b], ACT).to(SUMS),)
    k, k_norm = _normalise(k, KEYS, ACT)
    q, q_norm = _normalise(q, KEYS, ACT)
    if IS_NEW and Inverses is not None:
        tl.store(records.vector(Scales, record, records.BETA, HEADS), beta)
        tl.store(records.vector(Scales, record, records.K_NORM, HEADS), k_norm)
        tl.store(records.vector(Scales, record, records.Q_NORM, HEADS), q_norm)

    j, i = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    own = tl.zeros((CHUNK, CHUNK), tl.float32)
    for b in tl.static_range(BLOCKS):
        own = dot(k[b], q[b].T, own)
    p, inverse = tl.where(i == j, own, 0.0).to(SOLVE), (i == j).to(SOLVE)
    beta, raised_beta = beta.to(SOLVE)[:, None], with_gain(beta).to(SOLVE)[:, None]
    for level in tl.range(levels.LEVELS, num_stages=STAGES):
        spans = levels.spans(Levels, level)
        kk, kq = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        for b in tl.static_range(BLOCKS):
            to_anchor = tl.exp2(dot(spans, g[b])).to(SOLVE)
            k_decayed, q_decayed = (k[b] * to_anchor).to(KEYS), (q[b] * to_anchor).to(KEYS)
            kk, kq = dot(k_decayed, k_decayed.T, kk), dot(k_decayed, q_decayed.T, kq)
        m_level = levels.pairs(Levels, level).to(SOLVE)
        p += kq.to(SOLVE) * m_level
        inverse = _merge(inverse, kk.to(SOLVE) * m_level * -beta)

    to_end, from_start = levels.spans(Levels, levels.TO_END), levels.spans(Levels, levels.FROM_START)
    mixer, writers = (dot(inverse, p * raised_beta) * (scale / BETA_GAIN)).to(DTYPE), ()
    for b in tl.static_range(BLOCKS):
        raised = dot(inverse, k[b] * raised_beta * tl.exp2(dot(to_end, g[b])).to(SOLVE))
        writers += ((raised * (1 / BETA_GAIN)).to(DTYPE),)
    records.store_triangle(Mixers, record, mixer, first)
    if Inverses is not None:
        records.store_triangle(Inverses, record, inverse, first)
    o_key = tl.arange(0, WIDTH)
    p_tile = (
        Tiles
        + tl.cast(record, tl.int64) * (3 * CHUNK * HEADS.padded_key_size)
        + (j * HEADS.padded_key_size + o_key[None, :])
    )
    for b in tl.static_range(BLOCKS):
        tl.store(p_tile + (records.WRITE_KEYS * CHUNK * HEADS.padded_key_size + WIDTH * b), writers[b])
    for b in tl.static_range(BLOCKS):
        decay = tl.exp2(dot(from_start, g[b]))
        if IS_NEW:
            whole = tl.sum(tl.where(j == CHUNK - 1, decay, 0.0), 0)
            tl.store(records.decay_of(Scales, record, HEADS) + WIDTH * b + o_key, whole)
        tl.store(p_tile + (records.READ_KEYS * CHUNK * HEADS.padded_key_size + WIDTH * b), k[b] * decay, j >= first)
        tl.store(
            p_tile + (records.READ_QUERIES * CHUNK * HEADS.padded_key_size + WIDTH * b),
            q[b] * decay * scale,
            j >= first,
        )


@triton.jit(do_not_specialize=["n_tokens", "n_records"])
def prepare_kda(
    Q,
    K,
    G,
    ALog,
    DtBias,
    Beta,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    Levels,
    Irregular,
    n_records,
    Chunks,
    n_tokens,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    SOLVE: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Grid: one program for each record. From Q, K, G and Beta by token, it writes the whole workspace.

    Each level of `levels.py` finds the entries of A and P that the inverse's next merge needs. A product takes WIDTH
    channels at a time, and SOLVE is the type in which it inverts.
    Given Irregular, any number of programs take turns, and write only what `ordinary.py` leaves to them.
    """
    if Irregular is None:
        head = _head(Chunks, tl.program_id(0), n_tokens, HEADS)
        if head.at.left > 0:
            _kda_record(
                Q,
                K,
                G,
                ALog,
                DtBias,
                Beta,
                Mixers,
                Inverses,
                Scales,
                Tiles,
                Levels,
                head,
                0,
                scale,
                True,
                HEADS,
                ACT,
                SOLVE,
                WIDTH,
                STAGES,
            )
    else:
        end = ordinary.end_of_turns(Irregular, n_records)
        for record in tl.range(tl.program_id(0), end, tl.num_programs(0), disable_licm=True):
            head, count = _head(Chunks, record, n_tokens, HEADS), tl.load(Irregular + record)
            if count > 0:
                _kda_record(
                    Q,
                    K,
                    G,
                    ALog,
                    DtBias,
                    Beta,
                    Mixers,
                    Inverses,
                    Scales,
                    Tiles,
                    Levels,
                    head,
                    CHUNK - count,
                    scale,
                    False,
                    HEADS,
                    ACT,
                    SOLVE,
                    WIDTH,
                    STAGES,
                )
