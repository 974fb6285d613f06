"""The fused kernel's feeding warp, which starts every copy. A copy needs a fence, at which other warps would stall."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .....device.hopper import fence_and_sync, tma_store
from .....device.operands import in_every_warp
from ...common import records
from ...common.places import CHUNK, chunk_at
from ..copies import HEAD, load_chunk, store_chunk
from .layouts import HALF
from .shared import finish, half_of, hand_back_raw, meet, stage_of


@gluon.jit
def _start_raw(Q, K, G, raw, segment, step, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    GATE_BYTES: gl.constexpr = (4 if raw.g.dtype == gl.float32 else 2) if HEADS.per_channel else 0
    at, barrier = chunk_at(segment, step, REVERSE, HEADS)[0], stage_of(raw.barriers, step)
    h = segment.hv // (HEADS.HV // HEADS.H)
    mbarrier.expect(barrier, CHUNK * HEAD * ((2 if Q is None else 4) + GATE_BYTES), pred=at.left > 0)
    for half in gl.static_range(2):
        load_chunk(K, at, h, barrier, half_of(raw.k, step, half), HALF * half)
        if Q is not None:
            load_chunk(Q, at, h, barrier, half_of(raw.q, step, half), HALF * half)
        if HEADS.per_channel:
            load_chunk(G, at, segment.hv, barrier, half_of(raw.g, step, half), HALF * half)


@gluon.jit
def _start_values(V, values, segment, step, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    at, barrier = chunk_at(segment, step, REVERSE, HEADS)[0], stage_of(values.barriers, step)
    mbarrier.expect(barrier, 2 * CHUNK * V.block_shape[-1], pred=at.left > 0)
    load_chunk(V, at, segment.hv, barrier, stage_of(values.v, step), segment.row)


@gluon.jit
def _store_results(O, Errors, values, segment, step, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    at, record = chunk_at(segment, step, REVERSE, HEADS)
    fence_and_sync()
    if Errors is None:
        store_chunk(O, at, segment.hv, stage_of(values.results, step), segment.row)
    else:
        tma_store(Errors, [record, segment.row, 0], stage_of(values.results, step))


@gluon.jit
def _store_decay(Scales, prepared, segment, step, HEADS: gl.constexpr):
    """KDA's over the whole chunk, for the gradients' kernel. The preparing warps have no time or registers for it."""
    EACH: gl.constexpr = in_every_warp(1)
    p_decay = records.decay_of(Scales, chunk_at(segment, step, True, HEADS)[1], HEADS) + gl.arange(0, HALF, EACH)
    for half in gl.static_range(2):
        decay = 1.0
        for tile in gl.static_range(4):
            decay *= half_of(prepared.decay, step, half).slice(HALF * tile, HALF).load(EACH)
        gl.store(p_decay + HALF * half, decay)


@gluon.jit
def feed(tensors, Scales, raw, prepared, values, segment, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    Q, K, V, G, O, Errors = tensors
    for step in range(raw.barriers.shape[0]):
        _start_raw(Q, K, G, raw, segment, step, REVERSE, HEADS)
    for step in range(values.v.shape[0]):
        _start_values(V, values, segment, step, REVERSE, HEADS)
    for step in tl.range(segment.chunks + 1, disable_licm=True):
        if step < segment.chunks:
            hand_back_raw("sync")
            fence_and_sync()  # A barrier alone would let TMA overtake the other warps' last loads of q, k or v.
            _start_raw(Q, K, G, raw, segment, step + raw.barriers.shape[0], REVERSE, HEADS)
        if step >= 2:  # Into the stage whose results left at the last meeting.
            tma.store_wait(0)
            tl.debug_barrier()
            _start_values(V, values, segment, step - 2 + values.v.shape[0], REVERSE, HEADS)
        if step < segment.chunks:
            meet(values)
        else:
            finish(values)
        if (O is not None or Errors is not None) and step > 0:
            _store_results(O, Errors, values, segment, step - 1, REVERSE, HEADS)
        if Scales is not None and HEADS.per_channel:
            if (step < segment.chunks) & (segment.row == 0):
                _store_decay(Scales, prepared, segment, step, HEADS)
    tma.store_wait(0)
