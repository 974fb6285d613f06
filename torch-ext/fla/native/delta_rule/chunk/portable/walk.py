"""Carrying a state, or its gradient, through the chunks of one segment.

A program holds some rows of the state as [V, K]. Then every left operand comes from registers and every right operand
straight from a loaded tile. A tensor that is None is not written.
"""

import triton
import triton.language as tl

from ..common import records
from ..common.places import CHUNK, later
from ..common.states import state_tile
from ..common.steps import dot, headroom, two_terms
from ..common.tokens import load_tile, store_tile


@triton.jit
def _columns(Scales, record, WHICH: tl.constexpr, HEADS: tl.constexpr):
    return tl.load(records.vector(Scales, record, WHICH, HEADS))[None, :]


@triton.jit
def _reader(X, Tiles, at, hv, record, WHICH: tl.constexpr, HEADS: tl.constexpr):
    """The keys or queries that read the state."""
    if HEADS.per_channel:
        tile = records.load_key_tile(Tiles, record, WHICH, HEADS)
    else:
        tile = load_tile(X, at, hv // (HEADS.HV // HEADS.H), 0, HEADS.key_size, HEADS.padded_key_size)
    return tile


@triton.jit
def _times_inverse(x, Inverses, record, acc, REVERSE: tl.constexpr, HEADS: tl.constexpr):
    """acc + x T^T, or in reverse acc + x T."""
    if HEADS.per_channel or x.dtype.is_fp32():
        inverse = records.load_triangle(Inverses, record)
        acc = dot(x, inverse.T if REVERSE else inverse, acc)
    elif REVERSE or x.shape[0] < CHUNK:
        high, low = records.load_triangle(Inverses, 2 * record), records.load_triangle(Inverses, 2 * record + 1)
        acc = dot(x, high.T if REVERSE else high, dot(x, low.T if REVERSE else low, acc))
    else:  # One wgmma spares a wait. In reverse, Triton would not pipeline its load.
        acc = dot(
            tl.join(x, x).permute(0, 2, 1).reshape(x.shape[0], 128), records.load_both_terms(Inverses, record), acc
        )
    return acc


@triton.jit
def walk_forward(
    s,
    segment,
    Q,
    K,
    V,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    O,
    States,
    Errors,
    HEADS: tl.constexpr,
    STAGES: tl.constexpr,
    V_FIRST: tl.constexpr,
    GAIN: tl.constexpr,
):
    """States gets the state that enters each chunk, in the caller's layout.

    With Errors this is the backward's replay: it gets Z^T as [VP, 64] blocks, and States dense [VP, BK] blocks."""
    start, first_chunk, chunks, hv, row = segment
    BV: tl.constexpr = s.shape[0]
    DTYPE: tl.constexpr = Mixers.dtype.element_ty
    SHRINK: tl.constexpr = headroom(DTYPE, Errors is not None)
    s *= 1 / SHRINK
    for chunk in tl.range(chunks, num_stages=STAGES):
        at, record = later(start, chunk), (first_chunk + chunk) * HEADS.HV + hv
        decay = records.load_decay(Scales, record, HEADS)
        k = _reader(K, Tiles, at, hv, record, records.READ_KEYS, HEADS)
        v = load_tile(V, at, hv, row, HEADS.value_size, BV)
        s_low = s.to(DTYPE)
        if States is not None:
            if Errors is not None:
                records.store_block(States, record * HEADS.padded_value_size + row, s_low)
            else:
                p_state, m_state = state_tile(States, record, row, BV, V_FIRST, HEADS)
                tl.store(p_state, s * SHRINK, m_state)
        x = dot(s_low, k.T)
        if not HEADS.per_channel:
            x *= _columns(Scales, record, records.K_SCALE, HEADS)
        x = (v.T.to(tl.float32) * (1 / SHRINK) - x).to(DTYPE)
        if O is not None:
            o = dot(s_low, _reader(Q, Tiles, at, hv, record, records.READ_QUERIES, HEADS).T)
            if not HEADS.per_channel:
                o *= _columns(Scales, record, records.Q_SCALE, HEADS)
            o = dot(x, records.load_triangle(Mixers, record), o)
            store_tile(O, at, hv, row, HEADS.value_size, (o * (SHRINK / GAIN)).to(DTYPE).T)
        if Errors is not None or not HEADS.per_channel:
            z = _times_inverse(x, Inverses, record, None, False, HEADS)
            if Errors is not None:
                records.store_block(Errors, record * HEADS.padded_value_size + row, z.to(DTYPE))
        if HEADS.per_channel:
            s = dot(x, records.load_key_tile(Tiles, record, records.WRITE_KEYS, HEADS), s * decay)
        else:
            z *= _columns(Scales, record, records.TAIL_SCALE, HEADS)
            s = dot(z.to(DTYPE), k, s * decay)
    return s * SHRINK


@triton.jit
def walk_backward(
    ds,
    segment,
    Q,
    K,
    DO,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    DV,
    States,
    HEADS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """From the last chunk to the first, with dS the gradient of the state that leaves a chunk:

        dV = W^T dO + T^T beta (k exp(G_last - G)) dS
        dS <- exp(G_last) dS + (q exp(G))^T dO - (k exp(G))^T dV

    States gets each chunk's dS, as [VP, BK] blocks.
    """
    start, first_chunk, chunks, hv, row = segment
    BV: tl.constexpr = ds.shape[0]
    DTYPE: tl.constexpr = Mixers.dtype.element_ty
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        at, record = later(start, chunk), (first_chunk + chunk) * HEADS.HV + hv
        decay = records.load_decay(Scales, record, HEADS)
        k = _reader(K, Tiles, at, hv, record, records.READ_KEYS, HEADS)
        q = _reader(Q, Tiles, at, hv, record, records.READ_QUERIES, HEADS)
        do = load_tile(DO, at, hv, row, HEADS.value_size, BV).T
        ds_low = ds.to(DTYPE)
        if States is not None:
            records.store_block(States, record * HEADS.padded_value_size + row, ds_low)
        dv = dot(do, records.load_triangle(Mixers, record).T)
        if HEADS.per_channel:
            dv = dot(ds_low, records.load_key_tile(Tiles, record, records.WRITE_KEYS, HEADS).T, dv)
        else:
            dz = dot(ds_low, k.T) * _columns(Scales, record, records.TAIL_SCALE, HEADS)
            dv = _times_inverse(dz.to(DTYPE), Inverses, record, dv, True, HEADS)
            do = (do * _columns(Scales, record, records.Q_SCALE, HEADS)).to(DTYPE)
        if DV is not None:
            store_tile(DV, at, hv, row, HEADS.value_size, dv.to(DTYPE).T)
        dv *= -1.0 if HEADS.per_channel else -_columns(Scales, record, records.K_SCALE, HEADS)
        ds = dot(dv.to(DTYPE), k, dot(do, q, ds * decay))
    return ds


@triton.jit
def walk_map(m, segment, K, V, Inverses, Scales, Tiles, HEADS: tl.constexpr, STAGES: tl.constexpr):
    """From some rows of I, those of the segment's M, and as many columns of those of its C.

    It goes from the last chunk to the first, with M the map of all later chunks, so that C is only a sum:

        U = M (k exp(G_last - G))^T beta T        C <- C + U V        M <- M exp(G_last) - U (k exp(G))
    """
    start, first_chunk, chunks, hv, column = segment
    BV: tl.constexpr = m.shape[0]
    c = tl.zeros((BV, BV), tl.float32)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        at, record = later(start, chunk), (first_chunk + chunk) * HEADS.HV + hv
        decay = records.load_decay(Scales, record, HEADS)
        k = _reader(K, Tiles, at, hv, record, records.READ_KEYS, HEADS)
        v = load_tile(V, at, hv, column, HEADS.value_size, BV)
        if HEADS.per_channel:
            u = dot(m.to(k.dtype), records.load_key_tile(Tiles, record, records.WRITE_KEYS, HEADS).T)
            m = dot((-u).to(k.dtype), k, m * decay)
        else:
            u = dot(m.to(k.dtype), k.T) * _columns(Scales, record, records.TAIL_SCALE, HEADS)
            u = _times_inverse(u.to(k.dtype), Inverses, record, None, True, HEADS).to(k.dtype)
            reading = u * -_columns(Scales, record, records.K_SCALE, HEADS)
            if k.dtype.is_fp32():
                m = dot(reading, k, m * decay)
            else:
                # C and M must have the same U. A difference would lie across the keys, where nothing corrects it, and
                # add up over the segments.
                high, low = two_terms(reading, k.dtype)
                m = dot(high, k, dot(low, k, m * decay))
        c = dot(u.to(k.dtype), v, c)
    return m, c
