"""Hopper, 64 query rows and an FP8 cache: the partitions of `sm90_wide.py`, with the products of `sm90_fp8.py`.

So both products are transposed, each widens its tile into registers, and q stays in shared memory.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...device.hopper import named_barrier
from ...device.operands import MATRIX, VECTOR
from ..arguments import SIZES, Sizes
from . import fp8, schedule
from .gluon_kernel import columns, fetch, fill_ring, first_pages, load_both_parts, look_up, new_ring, next_stage, rows
from .nvidia import accumulator, every_warp, relabel
from .sm90_fp8 import as_keys, as_values, fp8_architecture, from_value_order, in_score_order
from .sm90_wide import HEADROOM, TURN, has_shrunk

_SCORES = gl.constexpr(accumulator(4, 1, 64))  # [keys, rows]
_SUMS = gl.constexpr(accumulator(8, 1, 64))  # [channels, rows]
_SCORING_REGISTERS = gl.constexpr(136)  # of 168 for each thread; the others then have 184
# The vectors that the partitions share, with an entry for each row. Each of two tiles in turn has its shrink.
_SHRINK, _SCALE, _PEAK, _MASS = map(gl.constexpr, (0, 2, 3, 4))


@gluon.jit
def _score(latent, rope, q_latent, q_rope):
    """[rows, keys]. One part is widened while the one before it is multiplied."""
    scores = gl.zeros([64, 64], gl.float32, _SCORES)
    scores = warpgroup_mma(as_keys(rope, _SCORES), q_rope.permute((1, 0)), scores, use_acc=False, is_async=True)
    for first in gl.static_range(0, 512, 64):
        keys, q = as_keys(latent.slice(first, 64, 1), _SCORES), q_latent.slice(first, 64, 1)
        scores = warpgroup_mma_wait(1, (warpgroup_mma(keys, q.permute((1, 0)), scores, is_async=True),))
    return warpgroup_mma_wait(0, (scores,)).permute(1, 0)


@gluon.jit
def _thread_sums(weights):
    """[64, 32]: each thread's part of its rows' sums."""
    return gl.sum(weights.reshape(64, 4, 2, 8), 2).reshape(64, 32)


@gluon.jit
def _weigh(ring, query, weights, vectors, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ARCH.scores)
    peak, seen_by_all = gl.full([64], schedule.NO_PEAK, gl.float32, BY_ROW), schedule.key_limits(piece, 0, STATIC)
    mass, stage = _thread_sums(gl.zeros([64, 64], gl.float32, ARCH.scores)), 0
    named_barrier("sync", TURN)
    for tile in tl.range(gl.cdiv(piece.end - piece.start, 64), disable_licm=True):
        scores = relabel(_score(ring[0].index(stage), ring[1].index(stage), query[0], query[1]), ARCH.scores)
        scores *= vectors.index(_SCALE).load(BY_ROW)[:, None]
        start = piece.start + tile * 64
        if start + 64 > seen_by_all:
            limit = schedule.key_limits(piece, rows(64, ARCH.scores), STATIC)
            scores = schedule.masked(scores, start + columns(64, ARCH.scores), limit)
        # A row's keys lie in all four warps, so one test for the whole tile costs far less than each row's peak.
        if gl.max(gl.max(scores - peak[:, None], 0), 0) > 0:
            _, shrink, peak = schedule.softmax_step(scores, peak, HEADROOM)
            mass *= relabel(shrink[:, None], gl.constexpr(mass.type.layout))
            vectors.index(_SHRINK + tile % 2).store(shrink)
        else:
            vectors.index(_SHRINK + tile % 2).store(gl.full([64], 1, gl.float32, gl.BlockedLayout([1], [32], [4], [0])))
        new = gl.exp2(scores - peak[:, None])
        weights.index(tile % 2).store(relabel(schedule.round_weights(new, gl.float16).permute(1, 0), _SCORES))
        mass, stage = mass + _thread_sums(new), next_stage(stage, STATIC)
        named_barrier("sync", TURN)
    vectors.index(_PEAK).store(peak)
    vectors.index(_MASS).store(gl.sum(mass, 1))
    named_barrier("sync", TURN)


@gluon.jit
def _place_query(query, vectors, buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    latent, rope = load_both_parts(buffers, piece, ARCH, STATIC)
    latent, rope, factor = fp8.fit_query(latent, rope, buffers.latent.base.dtype.element_ty)
    query[0].store(in_score_order(latent))
    query[1].store(in_score_order(rope))
    scale = gl.full([64, 1], 1, gl.float32, ARCH.query) * factor * schedule.score_scale(buffers)
    vectors.index(_SCALE).store(scale.reshape(64))
    fence_async_shared()


@gluon.jit
def _sum(ring, query, weights, vectors, buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    first = first_pages(buffers, piece, 2, ARCH, STATIC)
    is_bad = fill_ring(ring[0], ring[1], buffers, piece, first, ARCH, STATIC)
    _place_query(query, vectors, buffers, piece, ARCH, STATIC)
    ARCH.wait(1)
    named_barrier("sync", TURN)
    acc, stage, free, pages = gl.zeros([512, 64], gl.float32, _SUMS), 0, 2, first[2]
    for tile in tl.range(gl.cdiv(piece.end - piece.start, 64), disable_licm=True):
        refill = piece.start + (tile + 2) * 64
        ARCH.wait(0)
        named_barrier("sync", TURN)  # every warp is then done with the `free` stage too
        fence_async_shared()
        fetch(ring[0].index(free), ring[1].index(free), buffers, piece, refill, pages, ARCH, STATIC)
        is_bad |= schedule.is_outside(piece, pages[0])
        pages = look_up(buffers, piece, refill + 64, ARCH, STATIC)
        if has_shrunk(vectors.index(_SHRINK + tile % 2)):
            acc *= vectors.index(_SHRINK + tile % 2).load(gl.SliceLayout(0, _SUMS))[None, :]
        for key in gl.static_range(0, 64, 16):  # More keys at a time would not fit in the registers.
            values = as_values(ring[0].index(stage).slice(key, 16), _SUMS)
            acc = warpgroup_mma(values, weights.index(tile % 2).slice(key, 16), acc)
        free, stage = stage, next_stage(stage, STATIC)
    ARCH.wait(0)
    named_barrier("sync", TURN)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ARCH.acc)
    peak, mass = vectors.index(_PEAK).load(BY_ROW), vectors.index(_MASS).load(BY_ROW)
    acc, o_row, o_channel = relabel(from_value_order(acc), ARCH.acc), rows(64, ARCH.acc), columns(512, ARCH.acc)
    return (schedule.finish(buffers, piece, acc, peak, mass, is_bad, o_row, o_channel, gl.float16, STATIC),)


@gluon.jit
def _attend(buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    ring = new_ring(buffers, ARCH, STATIC)
    query = (
        gl.allocate_shared_memory(gl.float16, [64, 512], MATRIX),
        gl.allocate_shared_memory(gl.float16, [64, 64], MATRIX),
    )
    weights = gl.allocate_shared_memory(gl.float16, [2, 64, 64], MATRIX)
    vectors = gl.allocate_shared_memory(gl.float32, [5, 64], VECTOR)
    again = gl.warp_specialize(
        [
            (_sum, (ring, query, weights, vectors, buffers, piece, ARCH, STATIC)),
            (_weigh, (ring, query, weights, vectors, piece, ARCH, STATIC)),
        ],
        [4],
        [_SCORING_REGISTERS],
    )
    return again[0]


@gluon.jit(do_not_specialize=SIZES)
def attend_sm90_wide_fp8(
    buffers, sequences, tokens, capacity, table_stride, splits, pages, clears, STATIC: gl.constexpr
):
    """Grid: (programs, lanes, kv_heads), among which `schedule.run_pieces` deals out the work.

    The ring has three tiles of 64 keys: eight warps copy one and sum another, and four more weigh the third. Both
    partitions wait at TURN, after which the newest weights and the next tile are there.
    """
    sizes = Sizes(sequences, tokens, capacity, table_stride, splits, pages, clears)
    schedule.run_pieces(buffers, sizes, every_warp(), _attend, fp8_architecture(64, 8), STATIC)
