"""The fused kernel's scan: the steps of `gdn_walk.py`, in an order that needs fewer registers."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .....device.hopper import fence_and_sync, named_barrier, product
from .....device.operands import as_left_operand, rounded, to_float32
from ...common.pool import leg_chunks, leg_row
from ...common.states import state_entries
from ...common.steps import headroom
from ...gluon.square import store_triangle, whole_rows
from ..copies import HEAD, matrix
from .shared import DONE, FILLED, FREE, READY, WRITTEN, stage_of, wait_for_keys, wait_for_tiles

_STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))  # [values, keys]
_BY_TOKEN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))  # [values, tokens]


@gluon.jit
def _as_row(vectors, chunk):
    return stage_of(vectors, chunk).load(gl.SliceLayout(0, _BY_TOKEN))[None, :]


@gluon.jit
def _state(States, index, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    o_value, o_key = gl.arange(0, HEAD, gl.SliceLayout(1, _STATE)), gl.arange(0, HEAD, gl.SliceLayout(0, _STATE))
    return state_entries(States, index, o_value[:, None], o_key[None, :], V_FIRST, HEADS)


@gluon.jit
def _walk(s, first, end, work, keys, values, factors, triangles, results, first_record, HEADS: gl.constexpr):
    """Through the chunks first:end."""
    Mixers, Inverses = work
    REPLAY: gl.constexpr = Mixers is not None
    DTYPE: gl.constexpr = keys.k.dtype
    SHRINK: gl.constexpr = headroom(DTYPE, REPLAY)
    s *= 1 / SHRINK
    for chunk in tl.range(first, end, disable_licm=True):
        s_low = as_left_operand(rounded(s, DTYPE), _BY_TOKEN)
        q, k = wait_for_keys(keys, chunk)
        x = product(s_low, k.permute((1, 0)), _BY_TOKEN, True)
        s *= stage_of(factors.decay, chunk).slice(0, 1).load(gl.SliceLayout(0, _STATE))[None, :]
        x = warpgroup_mma_wait(0, (x,))
        wait_for_tiles(values, chunk)
        v = matrix(stage_of(values.v, chunk)).permute((1, 0)).load(_BY_TOKEN)
        x = as_left_operand(
            rounded(to_float32(v) * (1 / SHRINK) - x * _as_row(factors.k_scale, chunk), DTYPE), _BY_TOKEN
        )
        if not REPLAY:
            wait_for_tiles(keys, chunk)  # A wait keeps ptxas from starting on o while x fills the registers.
            o = product(s_low, q.permute((1, 0)), _BY_TOKEN)
        named_barrier("sync", WRITTEN)
        # These two wait, as ptxas 13 copies x for each unfinished product, and there is no room for three copies.
        z = warpgroup_mma(x, triangles.inverse, product(x, triangles.remainder, _BY_TOKEN))
        # From here on, each product runs while the threads work on the result of the one before it.
        if not REPLAY:
            o = warpgroup_mma(x, triangles.mixer, o * _as_row(factors.q_scale, chunk), is_async=True)
        written = as_left_operand(rounded(z * _as_row(factors.tail_scale, chunk), DTYPE), _STATE)
        if REPLAY:
            z = rounded(z, DTYPE)
        s = warpgroup_mma(written, k, s, is_async=True)
        if REPLAY:
            record = first_record + chunk * HEADS.HV
            store_triangle(Inverses, 2 * record, triangles.inverse.load(whole_rows(8)))
            store_triangle(Inverses, 2 * record + 1, triangles.remainder.load(whole_rows(8)))
            store_triangle(Mixers, record, triangles.mixer.load(whole_rows(8)))
        else:
            o = warpgroup_mma_wait(1, (o,))
        named_barrier("arrive", FREE)
        named_barrier("sync", READY)
        if REPLAY:
            results.state.store(s_low)
            results.result.store(z)
        else:
            matrix(results.result).permute((1, 0)).store(rounded(o * SHRINK, DTYPE))
        s = warpgroup_mma_wait(0, (s,))
        fence_and_sync()
        named_barrier("arrive", DONE)
    return s * SHRINK


@gluon.jit
def scan_sequence(
    ends,
    legs,
    work,
    keys,
    values,
    factors,
    triangles,
    results,
    chunks,
    first_record,
    HEADS: gl.constexpr,
    V_FIRST: gl.constexpr,
):
    """In a pool there are `legs`. Only the backward's replay has Mixers and Inverses in `work`."""
    Start, End, index, has_start, has_end = ends
    s = gl.zeros([HEAD, HEAD], gl.float32, _STATE)
    if has_start:  # Under a mask instead, the offsets would be kept for the end.
        p_start, m_start = _state(Start, index, V_FIRST, HEADS)
        s = gl.load(p_start, m_start, 0.0).to(gl.float32)
    named_barrier("arrive", FREE)
    named_barrier("sync", FILLED)
    if len(legs) == 0:
        s = _walk(s, 0, chunks, work, keys, values, factors, triangles, results, first_record, HEADS)
        if has_end:
            p_state, m_state = _state(End, index, V_FIRST, HEADS)
            gl.store(p_state, s, m_state)
    else:
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, end = leg_chunks(legs, leg, chunks)
            s = _walk(s, first, end, work, keys, values, factors, triangles, results, first_record, HEADS)
            target, writes = leg_row(End, legs, leg)
            if writes:
                p_state, m_state = _state(target, index, V_FIRST, HEADS)
                gl.store(p_state, s, m_state)
