"""The cards with `mma.sync`, up to 32 query rows.

The query stays in registers, as 99 KiB hold only two tiles of the cache. To fit there it is divided among the warps by
quarters of its channels, so each warp finds a part of 16 rows' scores, and the four parts are then added up.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...device.mma_sync import accumulator
from ...device.operands import doublings
from ..arguments import SIZES, Sizes
from . import schedule
from .gluon_kernel import attend_piece
from .nvidia import architecture, every_warp, relabel


@gluon.constexpr_function
def _by_quarter(warps):
    """Of [4, rows, keys]."""
    return gl.NVMMADistributedLayout([2, 0], [4, warps // 4, 1], [1, 16, 8])


@gluon.constexpr_function
def _by_row(warps):
    """Of the same. A thread has all four parts of its scores, and a warp whole rows."""
    return gl.BlockedLayout([4, 1, 4], [1, 4, 8], [1, warps, 1], [2, 1, 0])


@gluon.constexpr_function
def _as_right_operand(warps, keys, channels):
    """Of a tile of the cache, before it is cut into quarters and transposed."""
    registers = [[0, 1]] + [[0, i] for i in doublings(8, channels // 4)] + [[i, 0] for i in doublings(8, keys)]
    by_warp = [[0, 0]] * (warps // 8) + [[0, channels // 4], [0, channels // 2]]
    return gl.DistributedLinearLayout(
        registers, [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], by_warp, [], [keys, channels]
    )


@gluon.jit
def _place_query(q, ARCH: gl.constexpr):
    quarters = q.reshape([q.shape[0], 4, q.shape[1] // 4]).permute((1, 0, 2))
    return gl.convert_layout(quarters, gl.DotOperandLayout(0, _by_quarter(gl.num_warps()), 2))


@gluon.jit
def _add_scores(q, tile, parts):
    keys = tile.load(_as_right_operand(gl.num_warps(), tile.shape[0], tile.shape[1]))
    keys = keys.reshape([keys.shape[0], 4, keys.shape[1] // 4]).permute((1, 2, 0))
    return mma_v2(q, relabel(keys, gl.DotOperandLayout(1, _by_quarter(gl.num_warps()), 2)), parts)


@gluon.jit
def _score(q_latent, latent, q_rope, rope, zeros):
    parts = gl.full([4, zeros.shape[0], zeros.shape[1]], 0, gl.float32, _by_quarter(gl.num_warps()))
    parts = _add_scores(q_latent, latent, _add_scores(q_rope, rope, parts))
    return gl.sum(gl.convert_layout(parts, _by_row(gl.num_warps())), 0)


@gluon.jit
def _accumulate(weights, latent, acc):
    LAYOUT: gl.constexpr = accumulator(1, gl.num_warps())
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, LAYOUT, 2))
    return mma_v2(left, latent.load(gl.DotOperandLayout(1, LAYOUT, 2)), acc)


@gluon.constexpr_function
def _architecture(warps):
    layouts = {"scores": gl.SliceLayout(0, _by_row(warps)), "acc": accumulator(1, warps)}
    return architecture(warps, **layouts, place_query=_place_query, score=_score, accumulate=_accumulate)


@gluon.jit(do_not_specialize=SIZES)
def attend_sm80(buffers, sequences, tokens, capacity, table_stride, splits, pages, clears, STATIC: gl.constexpr):
    """Grid: (programs, lanes, kv_heads), among which `schedule.run_pieces` deals out the work. A program has four warps
    for each 16 rows.

    `arguments.py` gives the shape of each of the `buffers`. A barrier of all threads frees each stage of the ring.
    """
    sizes = Sizes(sequences, tokens, capacity, table_stride, splits, pages, clears)
    schedule.run_pieces(buffers, sizes, every_warp(), attend_piece, _architecture(gl.num_warps()), STATIC)
