"""The fused kernel's scan: the steps of `gdn_walk.py`, in an order that needs fewer registers. It starts the copies."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from .....device.hopper import fence_and_sync, named_barrier, product
from .....device.operands import as_left_operand, rounded, to_float32
from .....runtime import compat
from ...common.places import CHUNK, later
from ...common.pool import leg_chunks, leg_row
from ...common.states import state_entries
from ...common.steps import headroom
from ...gluon.square import store_triangle, whole_rows
from ..copies import HEAD, matrix, store_chunk, store_rows
from .factors import describe, load_gates
from .shared import FREE, WRITTEN, stage_of, start_keys, start_values, wait_for_keys, wait_for_tiles

_STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))  # [values, keys]
_BY_TOKEN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))  # [values, tokens]
# Triton 3.9's ptxas copies x for each unfinished product that takes it, and there is no room for three copies.
_OVERLAPS = gl.constexpr(compat.triton_version() < (3, 9))


@gluon.jit
def _as_row(vectors, chunk):
    return stage_of(vectors, chunk).load(gl.SliceLayout(0, _BY_TOKEN))[None, :]


@gluon.jit
def _state(States, index, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    o_value, o_key = gl.arange(0, HEAD, gl.SliceLayout(1, _STATE)), gl.arange(0, HEAD, gl.SliceLayout(0, _STATE))
    return state_entries(States, index, o_value[:, None], o_key[None, :], V_FIRST, HEADS)


@gluon.jit
def _walk(s, first, end, tensors, gates, rooms, start, first_record, HEADS: gl.constexpr, ACT: gl.constexpr):
    """Through the chunks first:end."""
    Q, K, V, O, States, Errors, Mixers, Inverses = tensors
    keys, values, factors, triangles, results = rooms
    REPLAY: gl.constexpr = O is None
    DTYPE: gl.constexpr = keys.k.dtype
    SHRINK: gl.constexpr = headroom(DTYPE, REPLAY)
    hv = first_record % HEADS.HV
    raw = load_gates(gates, later(start, first + 1), hv)
    s *= 1 / SHRINK
    for chunk in tl.range(first, end, disable_licm=True):
        if chunk + 1 < gl.cdiv(start.left, CHUNK):
            describe(gates, raw, keys, factors, start, chunk + 1, first_record, HEADS, ACT)
        raw = load_gates(gates, later(start, chunk + 2), hv)
        k, record = wait_for_keys(keys, chunk)[1], first_record + chunk * HEADS.HV
        s_low = as_left_operand(rounded(s, DTYPE), _BY_TOKEN)
        if REPLAY:
            tma.store_wait(0)
            tl.debug_barrier()
            results.state.store(s_low)
            fence_and_sync()
            store_rows(States, record, results.state)
        x = product(s_low, k.permute((1, 0)), _BY_TOKEN, True)
        s *= stage_of(factors.decay, chunk).slice(0, 1).load(gl.SliceLayout(0, _STATE))[None, :]
        x = warpgroup_mma_wait(0, (x,))
        wait_for_tiles(values, chunk)
        named_barrier("sync", WRITTEN)
        v = to_float32(matrix(stage_of(values.v, chunk)).permute((1, 0)).load(_BY_TOKEN))
        x = as_left_operand(rounded(v * (1 / SHRINK) + x * _as_row(factors.minus_k_scale, chunk), DTYPE), _BY_TOKEN)
        if not REPLAY:
            tma.store_wait(0)
            tl.debug_barrier()
            q = wait_for_keys(keys, chunk)[0]  # A wait keeps ptxas from starting on o while x fills the registers.
            o = product(s_low, q.permute((1, 0)), _BY_TOKEN)
        if REPLAY:
            store_triangle(Inverses, 2 * record, triangles.inverse.load(whole_rows(8)))
            store_triangle(Inverses, 2 * record + 1, triangles.remainder.load(whole_rows(8)))
            store_triangle(Mixers, record, triangles.mixer.load(whole_rows(8)))
        # From here on, each product runs while the threads work on the result of the one before it.
        z = warpgroup_mma(
            x, triangles.inverse, product(x, triangles.remainder, _BY_TOKEN, _OVERLAPS), is_async=_OVERLAPS
        )
        if not REPLAY:
            o = warpgroup_mma(x, triangles.mixer, o * _as_row(factors.q_scale, chunk), is_async=True)
        if _OVERLAPS:
            z = warpgroup_mma_wait(0 if REPLAY else 1, (z,))
        if REPLAY:
            results.result.store(rounded(z, DTYPE))
        written = as_left_operand(rounded(z * _as_row(factors.tail_scale, chunk), DTYPE), _STATE)
        s = warpgroup_mma(written, k, s, is_async=True)
        if not REPLAY:
            o = warpgroup_mma_wait(1, (o,))
        tl.debug_barrier()  # Only racecheck needs this.
        named_barrier("arrive", FREE)
        if not REPLAY:
            matrix(results.result).permute((1, 0)).store(rounded(o * SHRINK, DTYPE))
        s = warpgroup_mma_wait(0, (s,))
        fence_and_sync()
        if REPLAY:
            store_rows(Errors, record, results.result)
        else:
            store_chunk(O, later(start, chunk), hv, results.result)
        start_keys(Q, K, keys, start, chunk + keys.k.shape[0], hv // (HEADS.HV // HEADS.H))
        start_values(V, values, start, chunk + values.v.shape[0], hv)
    return s * SHRINK


@gluon.jit
def scan_sequence(
    tensors,
    gates,
    ends,
    legs,
    rooms,
    start,
    first_record,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
    V_FIRST: gl.constexpr,
):
    """In a pool there are `legs`. The backward's replay has no O among its `tensors`."""
    Start, End, index, has_start, has_end = ends
    s, chunks = gl.zeros([HEAD, HEAD], gl.float32, _STATE), gl.cdiv(start.left, CHUNK)
    if chunks > 0:
        raw = load_gates(gates, start, first_record % HEADS.HV)
        describe(gates, raw, rooms[0], rooms[2], start, 0, first_record, HEADS, ACT)
    named_barrier("sync", WRITTEN)
    if has_start:  # Under a mask instead, the offsets would be kept for the end.
        p_start, m_start = _state(Start, index, V_FIRST, HEADS)
        s = gl.load(p_start, m_start, 0.0).to(gl.float32)
    named_barrier("arrive", FREE)
    if len(legs) == 0:
        s = _walk(s, 0, chunks, tensors, gates, rooms, start, first_record, HEADS, ACT)
        if has_end:
            p_state, m_state = _state(End, index, V_FIRST, HEADS)
            gl.store(p_state, s, m_state)
    else:
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, end = leg_chunks(legs, leg, chunks)
            s = _walk(s, first, end, tensors, gates, rooms, start, first_record, HEADS, ACT)
            target, writes = leg_row(End, legs, leg)
            if writes:
                p_state, m_state = _state(target, index, V_FIRST, HEADS)
                gl.store(p_state, s, m_state)
    tma.store_wait(0)
