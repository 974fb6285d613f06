"""Hopper, 64 query rows, where arithmetic is the limit: two partitions of warps keep the tensor cores busy in turn.

One warp group holds q's latent part in registers, and turns each tile into weights. These replace the tile's RoPE
part, which is used up by then. Two more warp groups, a tile behind, sum the values and refill the ring. They hold their
product back until the next tile's scores are under way, so that it runs during the softmax and does not delay them.

An FP8 cache goes through a ring of its own, from which those two groups widen a tile while the products run.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...device.hopper import fence_and_sync, named_barrier
from ...device.operands import MATRIX, VECTOR, in_every_warp, to_16_bits, to_float32, to_shared
from ..arguments import SIZES, Sizes
from . import fp8, schedule
from .gluon_kernel import columns, fetch, fill_ring, first_pages, look_up, new_ring, next_stage, rows
from .nvidia import accumulator, architecture, every_warp, relabel

_SCORES = gl.constexpr(accumulator(4, 1, 32))
_SUMS = gl.constexpr(accumulator(4, 2, 512))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, _SUMS.value))
_HEADROOM = gl.constexpr(4)  # so that the sums are seldom rescaled
_SCORING_REGISTERS = gl.constexpr(184)  # of 168 for each thread; the others then have 160
# Of the widened tiles, one is summed, one is scored, one waits for a fence, and one is written.
_WIDENED = gl.constexpr(4)
# Named barriers. Both partitions wait at _TURN, after which the newest weights and the next tile are there.
_TURN, _SCORED = gl.constexpr(8), gl.constexpr(9)


@gluon.jit
def _thread_sums(weights):
    """[64, 4]: each thread's part of its rows' sums."""
    return gl.sum(gl.sum(weights.reshape(64, 4, 4, 2), 3), 1)


@gluon.jit
def _weigh(tiles, shrinks, totals, buffers, piece, STATIC: gl.constexpr):
    latents, ropes = tiles
    KEYS: gl.constexpr = STATIC.keys
    LEFT: gl.constexpr = gl.DotOperandLayout(0, _SCORES, 2)
    CACHE: gl.constexpr = buffers.latent.base.dtype.element_ty
    FP8: gl.constexpr = CACHE.primitive_bitwidth == 8
    q_rope = schedule.load_query(buffers, piece, rows(64, LEFT), columns(64, LEFT), 512, 64, STATIC)
    q_latent = schedule.load_query(buffers, piece, rows(64, LEFT), columns(512, LEFT), 0, 512, STATIC)
    if FP8:  # These warps have no registers to spare for finding each row's largest value, so they wait for it.
        named_barrier("sync", _TURN)
    if FP8 and q_latent.dtype == gl.bfloat16:  # It is `fit_query`, with casts that keep two numbers in a register.
        up, factor = fp8.range_factors(totals.index(0).load(gl.SliceLayout(1, LEFT)))
        q_latent, q_rope = to_16_bits(to_float32(q_latent) * up, True), to_16_bits(to_float32(q_rope) * up, True)
    else:
        q_latent, q_rope, factor = fp8.fit_query(q_latent, q_rope, CACHE)
    held_rope = to_shared(q_rope)
    fence_and_sync()
    scale, zeros = schedule.score_scale(buffers) * factor, gl.zeros([64, KEYS], gl.float32, _SCORES)
    if scale.type.is_block():
        scale = gl.convert_layout(scale, _SCORES)
    limit, seen_by_all = schedule.key_limits(piece, rows(64, _SCORES), STATIC), schedule.key_limits(piece, 0, STATIC)
    peak, mass = gl.full([64], schedule.NO_PEAK, gl.float32, gl.SliceLayout(1, _SCORES)), _thread_sums(zeros)
    stage = 0
    if not FP8:
        named_barrier("sync", _TURN)
    for tile in tl.range(gl.cdiv(piece.end - piece.start, KEYS), disable_licm=True):
        latent, rope, start = latents.index(stage), ropes.index(stage), piece.start + tile * KEYS
        scores = warpgroup_mma(held_rope, rope.permute((1, 0)), zeros, use_acc=False, is_async=True)
        scores = warpgroup_mma(q_latent, latent.permute((1, 0)), scores, is_async=True)
        if tile > 0:
            named_barrier("arrive", _SCORED)
        scores = warpgroup_mma_wait(0, (scores,)) * scale
        if start + KEYS > seen_by_all:
            scores = schedule.masked(scores, start + columns(KEYS, _SCORES), limit)
        weights, shrink, peak = schedule.softmax_step(scores, peak, _HEADROOM)
        tl.debug_barrier()  # every warp is done with the RoPE part
        rope.permute((1, 0)).store(schedule.round_weights(weights, rope.dtype))
        shrinks.index(tile % 2).store(shrink)
        mass = mass * relabel(shrink[:, None], gl.constexpr(mass.type.layout)) + _thread_sums(weights)
        stage = next_stage(stage, latents)
        named_barrier("sync", _TURN)
    totals.index(0).store(peak)
    totals.index(1).store(gl.sum(mass, 1))
    named_barrier("sync", _TURN)


@gluon.jit
def _land(PENDING: gl.constexpr, ARCH: gl.constexpr):
    """Waits for a tile, and shows the tensor cores both it and the newest weights."""
    ARCH.wait(PENDING)
    fence_and_sync()


@gluon.jit
def _rescale(acc, shrink):
    bits = shrink.load(in_every_warp(8)).to(gl.int32, bitcast=True)
    if gl.min(bits, 0).to(gl.float32, bitcast=True) != 1:  # one instruction, for integers
        acc *= shrink.load(_BY_ROW)[:, None]
    return acc


@gluon.jit
def _read(ring, stage, HALF: gl.constexpr):
    """Half of an FP8 tile's latent part, and with the first its RoPE part. All at once would not fit the registers."""
    parts = (ring[0].index(stage).slice(256 * HALF, 256, 1).load(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0])),)
    if HALF == 0:
        parts += (ring[1].index(stage).load(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])),)
    return parts


@gluon.jit
def _widen(parts, tiles, stage, HALF: gl.constexpr):
    tiles[0].index(stage).slice(256 * HALF, 256, 1).store(fp8.upcast(parts[0], gl.float16))
    if HALF == 0:
        tiles[1].index(stage).store(fp8.upcast(parts[1], gl.float16))


@gluon.jit
def _widen_first(ring, tiles, stage):
    _widen(_read(ring, stage, 0), tiles, stage, 0)
    _widen(_read(ring, stage, 1), tiles, stage, 1)


@gluon.jit
def _sum(ring, tiles, shrinks, totals, buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    """The cache is copied to `ring`, and the products read `tiles`. In 16 bits those are the same."""
    KEYS: gl.constexpr = STATIC.keys
    FP8: gl.constexpr = ring[0].dtype.primitive_bitwidth == 8
    AHEAD: gl.constexpr = STATIC.stages if FP8 else STATIC.stages - 1  # An FP8 tile's stage is free once it is widened.
    latents, ropes = tiles
    first = first_pages(buffers, piece, AHEAD, ARCH, STATIC)
    is_bad = fill_ring(ring[0], ring[1], buffers, piece, first, ARCH, STATIC)
    count = gl.cdiv(piece.end - piece.start, KEYS)
    if FP8:
        o_row = rows(64, ARCH.query)
        q_latent = schedule.load_query(buffers, piece, o_row, columns(512, ARCH.query), 0, 512, STATIC)
        q_rope = schedule.load_query(buffers, piece, o_row, columns(64, ARCH.query), 512, 64, STATIC)
        totals.index(0).store(fp8.largest_of(q_latent, q_rope))
        ARCH.wait(AHEAD - 1)
        _widen_first(ring, tiles, 0)
        fence_and_sync()
    else:
        _land(AHEAD - 1, ARCH)
    named_barrier("sync", _TURN)
    if FP8:
        ARCH.wait(1)
        for early in tl.range(1, _WIDENED - 1, loop_unroll_factor=1):
            _widen_first(ring, tiles, early)
        fence_and_sync()
    else:
        _land(AHEAD - 2, ARCH)
    acc, stage, free, pages = gl.zeros([64, 512], gl.float32, _SUMS), 0, STATIC.stages - 1, first[AHEAD]
    for tile in tl.range(count, disable_licm=True):
        refill, into = piece.start + (tile + AHEAD) * KEYS, stage if FP8 else free
        named_barrier("sync", _TURN)  # every warp is then done with the `free` stage too
        _land(0 if FP8 else AHEAD - 3, ARCH)
        next_pages = look_up(buffers, piece, refill + KEYS, ARCH, STATIC)
        if FP8:  # Each read starts long before its use, as the products keep shared memory busy.
            parts = _read(ring, free, 0)
        # In between, this keeps ptxas from moving the lookup behind the copy, where it would wait for it.
        acc = _rescale(acc, shrinks.index(tile % 2))
        fetch(ring[0].index(into), ring[1].index(into), buffers, piece, refill, pages, ARCH, STATIC)
        is_bad |= schedule.is_outside(piece, pages[0])
        if FP8:
            _widen(parts, tiles, free, 0)
            parts = _read(ring, free, 1)
        if tile + 1 < count:
            named_barrier("sync", _SCORED)
        acc = warpgroup_mma(ropes.index(stage).permute((1, 0)), latents.index(stage), acc, is_async=FP8)
        if FP8:
            _widen(parts, tiles, free, 1)
            acc = warpgroup_mma_wait(0, (acc,))
        free, stage, pages = stage, next_stage(stage, latents), next_pages
    ARCH.wait(0)
    named_barrier("sync", _TURN)
    peak, mass = totals.index(0).load(_BY_ROW), totals.index(1).load(_BY_ROW)
    o_row, o_channel = rows(64, _SUMS), columns(512, _SUMS)
    return (schedule.finish(buffers, piece, acc, peak, mass, is_bad, o_row, o_channel, latents.dtype, STATIC),)


@gluon.jit
def _attend(buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    ring = new_ring(buffers, ARCH, STATIC)
    tiles = ring
    if ring[0].dtype.primitive_bitwidth == 8:
        latents = gl.allocate_shared_memory(gl.float16, [_WIDENED, STATIC.keys, 512], MATRIX)
        tiles = latents, gl.allocate_shared_memory(gl.float16, [_WIDENED, STATIC.keys, 64], MATRIX)
    shrinks = gl.allocate_shared_memory(gl.float32, [2, 64], VECTOR)
    totals = gl.allocate_shared_memory(gl.float32, [2, 64], VECTOR)
    again = gl.warp_specialize(
        [
            (_sum, (ring, tiles, shrinks, totals, buffers, piece, ARCH, STATIC)),
            (_weigh, (tiles, shrinks, totals, buffers, piece, STATIC)),
        ],
        [4],
        [_SCORING_REGISTERS],
    )
    return again[0]


@gluon.constexpr_function
def _architecture(bits):
    fields = {}
    if bits == 8:
        copy, plain = gl.BlockedLayout([1, 16], [4, 8], [8, 1], [1, 0]), gl.SwizzledSharedLayout(16, 1, 1, [1, 0])
        fields = {"latent_copy": copy, "rope_copy": copy, "latent_shared": plain, "rope_shared": plain}
    return architecture(8, scores=_SCORES, acc=_SUMS, score=None, accumulate=None, **fields)


@gluon.jit(do_not_specialize=SIZES)
def attend_sm90_wide(buffers, sequences, tokens, capacity, table_stride, splits, pages, clears, STATIC: gl.constexpr):
    """Grid: (programs, lanes, kv_heads), among which `schedule.run_pieces` deals out the work.

    `arguments.py` gives the shape of each of the `buffers`. Eight warps copy and sum, and four more find the weights.

    | barrier | arrives | waits | means |
    | --- | --- | --- | --- |
    | _TURN | both | both | the newest weights and the next tile are there |
    | _SCORED | the four | the eight | the next tile's scores have been started, ahead of this tile's sums |
    """
    sizes = Sizes(sequences, tokens, capacity, table_stride, splits, pages, clears)
    ARCH: gl.constexpr = _architecture(buffers.latent.base.dtype.element_ty.primitive_bitwidth)
    schedule.run_pieces(buffers, sizes, every_warp(), _attend, ARCH, STATIC)
