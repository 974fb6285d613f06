"""Carrying a state, or its gradient, through the chunks of one segment.

A program holds some rows of the state as [V, K]. Then every left operand comes from registers and every right operand
straight from a loaded tile. A segment is (its first chunk's place, that chunk's slot, its chunks, value head, first
row). A tensor that is None is not written.
"""

import triton
import triton.language as tl

from . import workspace as ws
from .steps import dot
from .tokens import later, load_tile, store_tile


@triton.jit
def state_entries(States, index, o_value, o_key, V_FIRST: tl.constexpr, HEADS: tl.constexpr):
    """Their addresses in the caller's layout, and their mask."""
    o_state = o_value * HEADS.K + o_key if V_FIRST else o_value + o_key * HEADS.V
    return States + tl.cast(index, tl.int64) * (HEADS.K * HEADS.V) + o_state, (o_value < HEADS.V) & (o_key < HEADS.K)


@triton.jit
def state_tile(States, index, row, ROWS: tl.constexpr, V_FIRST: tl.constexpr, HEADS: tl.constexpr):
    """Some rows of a state, as [ROWS, BK]."""
    o_value, o_key = row + tl.arange(0, ROWS)[:, None], tl.arange(0, HEADS.BK)[None, :]
    return state_entries(States, index, o_value, o_key, V_FIRST, HEADS)


@triton.jit
def _columns(Scales, record, WHICH: tl.constexpr, HEADS: tl.constexpr):
    return tl.load(ws.vector(Scales, record, WHICH, HEADS))[None, :]


@triton.jit
def _reader(X, Tiles, at, hv, record, WHICH: tl.constexpr, HEADS: tl.constexpr):
    """The keys or queries that read the state."""
    if HEADS.per_channel:
        tile = ws.load_key_tile(Tiles, record, WHICH, HEADS)
    else:
        tile = load_tile(X, at, hv // (HEADS.HV // HEADS.H), 0, HEADS.K, HEADS.BK)
    return tile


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
):
    """States gets the state that enters each chunk, in the caller's layout.

    With Errors this is the backward's replay: it gets Z^T as [VP, 64] blocks, and States dense [VP, BK] blocks.
    Otherwise Inverses is the workspace's `writers`."""
    start, first_chunk, chunks, hv, row = segment
    BV: tl.constexpr = s.shape[0]
    DTYPE: tl.constexpr = Mixers.dtype.element_ty
    for chunk in tl.range(chunks, num_stages=STAGES):
        at, record = later(start, chunk), (first_chunk + chunk) * HEADS.HV + hv
        decay = ws.load_decay(Scales, record, HEADS)
        k = _reader(K, Tiles, at, hv, record, ws.READ_KEYS, HEADS)
        v = load_tile(V, at, hv, row, HEADS.V, BV)
        s_low = s.to(DTYPE)
        if States is not None:
            if Errors is not None:
                ws.store_block(States, record * HEADS.VP + row, s_low)
            else:
                p_state, m_state = state_tile(States, record, row, BV, V_FIRST, HEADS)
                tl.store(p_state, s_low, m_state)
        x = dot(s_low, k.T)
        if not HEADS.per_channel:
            x *= _columns(Scales, record, ws.K_SCALE, HEADS)
        x = (v.T - x).to(DTYPE)
        if O is not None:
            o = dot(s_low, _reader(Q, Tiles, at, hv, record, ws.READ_QUERIES, HEADS).T)
            if not HEADS.per_channel:
                o *= _columns(Scales, record, ws.Q_SCALE, HEADS)
            o = dot(x, ws.load_triangle(Mixers, record), o)
            store_tile(O, at, hv, row, HEADS.V, o.to(DTYPE).T)
        if Errors is not None or not HEADS.per_channel:
            z = dot(x, ws.load_triangle(Inverses, record))
            if Errors is not None:
                ws.store_block(Errors, record * HEADS.VP + row, z.to(DTYPE))
        if HEADS.per_channel:
            s = dot(x, ws.load_key_tile(Tiles, record, ws.WRITE_KEYS, HEADS), s * decay)
        else:
            if Errors is not None:
                z *= _columns(Scales, record, ws.TAIL_SCALE, HEADS)
            s = dot(z.to(DTYPE), k, s * decay)
    return s


@triton.jit
def walk_backward(
    ds, segment, Q, K, DO, Mixers, Inverses, Scales, Tiles, DV, States, HEADS: tl.constexpr, STAGES: tl.constexpr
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
        decay = ws.load_decay(Scales, record, HEADS)
        k = _reader(K, Tiles, at, hv, record, ws.READ_KEYS, HEADS)
        q = _reader(Q, Tiles, at, hv, record, ws.READ_QUERIES, HEADS)
        do = load_tile(DO, at, hv, row, HEADS.V, BV).T
        ds_low = ds.to(DTYPE)
        if States is not None:
            ws.store_block(States, record * HEADS.VP + row, ds_low)
        dv = dot(do, ws.load_triangle(Mixers, record).T)
        if HEADS.per_channel:
            dv = dot(ds_low, ws.load_key_tile(Tiles, record, ws.WRITE_KEYS, HEADS).T, dv)
        else:
            dz = dot(ds_low, k.T) * _columns(Scales, record, ws.TAIL_SCALE, HEADS)
            dv = dot(dz.to(DTYPE), ws.load_triangle(Inverses, record).T, dv)
            do = (do * _columns(Scales, record, ws.Q_SCALE, HEADS)).to(DTYPE)
        if DV is not None:
            store_tile(DV, at, hv, row, HEADS.V, dv.to(DTYPE).T)
        dv *= -1.0 if HEADS.per_channel else -_columns(Scales, record, ws.K_SCALE, HEADS)
        ds = dot(dv.to(DTYPE), k, dot(do, q, ds * decay))
    return ds


@triton.jit
def walk_map(m, segment, K, V, Writers, Scales, Tiles, HEADS: tl.constexpr, STAGES: tl.constexpr):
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
        decay = ws.load_decay(Scales, record, HEADS)
        k = _reader(K, Tiles, at, hv, record, ws.READ_KEYS, HEADS)
        v = load_tile(V, at, hv, column, HEADS.V, BV)
        if HEADS.per_channel:
            u = dot(m.to(k.dtype), ws.load_key_tile(Tiles, record, ws.WRITE_KEYS, HEADS).T)
            reading = -u
        else:
            u = dot(dot(m.to(k.dtype), k.T).to(k.dtype), ws.load_triangle(Writers, record).T)
            reading = u * -_columns(Scales, record, ws.K_SCALE, HEADS)
        m = dot(reading.to(k.dtype), k, m * decay)
        c = dot(u.to(k.dtype), v, c)
    return m, c
