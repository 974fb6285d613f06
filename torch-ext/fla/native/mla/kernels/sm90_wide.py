"""Hopper, 64 query rows, where arithmetic is the limit: two partitions of warps keep the tensor cores busy in turn.

One warp group holds q's latent part in registers, and turns each tile into weights. These replace the tile's RoPE
part, which is used up by then. Two more warp groups, a tile behind, sum the values and refill the ring. They hold their
product back until the next tile's scores are under way, so that it runs during the softmax and does not delay them.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...device.hopper import fence_and_sync, named_barrier
from ...device.operands import VECTOR, in_every_warp, to_shared
from ..arguments import SIZES, Sizes
from . import schedule
from .gluon_kernel import columns, fetch, fill_ring, first_pages, look_up, new_ring, next_stage, rows
from .nvidia import accumulator, architecture, every_warp, relabel

_SCORES = gl.constexpr(accumulator(4, 1, 32))
_SUMS = gl.constexpr(accumulator(4, 2, 512))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, _SUMS.value))
HEADROOM = gl.constexpr(4)  # so that the sums are seldom rescaled
_SCORING_REGISTERS = gl.constexpr(184)  # of 168 for each thread; the others then have 160
# Named barriers. Both partitions wait at TURN, after which the newest weights and the next tile are there.
TURN, _SCORED = gl.constexpr(8), gl.constexpr(9)


@gluon.jit
def _thread_sums(weights):
    """[64, 4]: each thread's part of its rows' sums."""
    return gl.sum(gl.sum(weights.reshape(64, 4, 4, 2), 3), 1)


@gluon.jit
def _weigh(latents, ropes, shrinks, totals, buffers, piece, STATIC: gl.constexpr):
    KEYS: gl.constexpr = STATIC.keys
    LEFT: gl.constexpr = gl.DotOperandLayout(0, _SCORES, 2)
    q_rope = schedule.load_query(buffers, piece, rows(64, LEFT), columns(64, LEFT), 512, 64, STATIC)
    q_latent = schedule.load_query(buffers, piece, rows(64, LEFT), columns(512, LEFT), 0, 512, STATIC)
    held_rope = to_shared(q_rope)
    fence_and_sync()
    scale, zeros = schedule.score_scale(buffers), gl.zeros([64, KEYS], gl.float32, _SCORES)
    limit, seen_by_all = schedule.key_limits(piece, rows(64, _SCORES), STATIC), schedule.key_limits(piece, 0, STATIC)
    peak, mass = gl.full([64], schedule.NO_PEAK, gl.float32, gl.SliceLayout(1, _SCORES)), _thread_sums(zeros)
    stage = 0
    named_barrier("sync", TURN)
    for tile in tl.range(gl.cdiv(piece.end - piece.start, KEYS), disable_licm=True):
        latent, rope, start = latents.index(stage), ropes.index(stage), piece.start + tile * KEYS
        scores = warpgroup_mma(held_rope, rope.permute((1, 0)), zeros, use_acc=False, is_async=True)
        scores = warpgroup_mma(q_latent, latent.permute((1, 0)), scores, is_async=True)
        if tile > 0:
            named_barrier("arrive", _SCORED)
        scores = warpgroup_mma_wait(0, (scores,)) * scale
        if start + KEYS > seen_by_all:
            scores = schedule.masked(scores, start + columns(KEYS, _SCORES), limit)
        weights, shrink, peak = schedule.softmax_step(scores, peak, HEADROOM)
        tl.debug_barrier()  # every warp is done with the RoPE part
        rope.permute((1, 0)).store(schedule.round_weights(weights, rope.dtype))
        shrinks.index(tile % 2).store(shrink)
        mass = mass * relabel(shrink[:, None], gl.constexpr(mass.type.layout)) + _thread_sums(weights)
        stage = next_stage(stage, STATIC)
        named_barrier("sync", TURN)
    totals.index(0).store(peak)
    totals.index(1).store(gl.sum(mass, 1))
    named_barrier("sync", TURN)


@gluon.jit
def _land(PENDING: gl.constexpr, ARCH: gl.constexpr):
    """Waits for a tile, and shows the tensor cores both it and the newest weights."""
    ARCH.wait(PENDING)
    fence_and_sync()


@gluon.jit
def has_shrunk(shrink):
    bits = shrink.load(in_every_warp(8)).to(gl.int32, bitcast=True)
    return gl.min(bits, 0).to(gl.float32, bitcast=True) != 1  # one instruction, for integers


@gluon.jit
def _sum(latents, ropes, shrinks, totals, buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    KEYS: gl.constexpr = STATIC.keys
    AHEAD: gl.constexpr = STATIC.stages - 1
    first = first_pages(buffers, piece, AHEAD, ARCH, STATIC)
    is_bad = fill_ring(latents, ropes, buffers, piece, first, ARCH, STATIC)
    tiles = gl.cdiv(piece.end - piece.start, KEYS)
    _land(AHEAD - 1, ARCH)
    named_barrier("sync", TURN)
    _land(AHEAD - 2, ARCH)
    acc, stage, free, pages = gl.zeros([64, 512], gl.float32, _SUMS), 0, AHEAD, first[AHEAD]
    for tile in tl.range(tiles, disable_licm=True):
        refill = piece.start + (tile + AHEAD) * KEYS
        named_barrier("sync", TURN)  # every warp is then done with the `free` stage too
        _land(AHEAD - 3, ARCH)
        next_pages = look_up(buffers, piece, refill + KEYS, ARCH, STATIC)
        # In between, this keeps ptxas from moving the lookup behind the copy, where it would wait for it.
        if has_shrunk(shrinks.index(tile % 2)):
            acc *= shrinks.index(tile % 2).load(_BY_ROW)[:, None]
        fetch(latents.index(free), ropes.index(free), buffers, piece, refill, pages, ARCH, STATIC)
        is_bad |= schedule.is_outside(piece, pages[0])
        if tile + 1 < tiles:
            named_barrier("sync", _SCORED)
        acc = warpgroup_mma(ropes.index(stage).permute((1, 0)), latents.index(stage), acc)
        free, stage, pages = stage, next_stage(stage, STATIC), next_pages
    ARCH.wait(0)
    named_barrier("sync", TURN)
    peak, mass = totals.index(0).load(_BY_ROW), totals.index(1).load(_BY_ROW)
    o_row, o_channel = rows(64, _SUMS), columns(512, _SUMS)
    return (schedule.finish(buffers, piece, acc, peak, mass, is_bad, o_row, o_channel, latents.dtype, STATIC),)


@gluon.jit
def _attend(buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    latents, ropes = new_ring(buffers, ARCH, STATIC)
    shrinks = gl.allocate_shared_memory(gl.float32, [2, 64], VECTOR)
    totals = gl.allocate_shared_memory(gl.float32, [2, 64], VECTOR)
    again = gl.warp_specialize(
        [
            (_sum, (latents, ropes, shrinks, totals, buffers, piece, ARCH, STATIC)),
            (_weigh, (latents, ropes, shrinks, totals, buffers, piece, STATIC)),
        ],
        [4],
        [_SCORING_REGISTERS],
    )
    return again[0]


@gluon.constexpr_function
def _architecture():
    return architecture(8, scores=_SCORES, acc=_SUMS, score=None, accumulate=None)


@gluon.jit(do_not_specialize=SIZES)
def attend_sm90_wide(buffers, sequences, tokens, capacity, table_stride, splits, pages, clears, STATIC: gl.constexpr):
    """Grid: (programs, lanes, kv_heads), among which `schedule.run_pieces` deals out the work.

    `arguments.py` gives the shape of each of the `buffers`. Eight warps copy and sum, and four more find the weights.

    | barrier | arrives | waits | means |
    | --- | --- | --- | --- |
    | TURN | both | both | the newest weights and the next tile are there |
    | _SCORED | the four | the eight | the next tile's scores have been started, ahead of this tile's sums |
    """
    sizes = Sizes(sequences, tokens, capacity, table_stride, splits, pages, clears)
    schedule.run_pieces(buffers, sizes, every_warp(), _attend, _architecture(), STATIC)
