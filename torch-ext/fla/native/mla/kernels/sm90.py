"""Hopper, up to 32 query rows. `wgmma` reads a cache of 16 bits where it was copied to."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...device.hopper import fence_and_sync
from ...device.operands import to_shared
from ..arguments import SIZES, Sizes
from . import schedule
from .gluon_kernel import attend_piece
from .nvidia import accumulator, architecture, every_warp, relabel, transposed_accumulator
from .sm90_fp8 import fp8_architecture


@gluon.jit
def _score(q_latent, latent, q_rope, rope, zeros):
    scores = relabel(zeros.permute(1, 0), accumulator(4, gl.num_warps() // 4, zeros.shape[0]))
    fence_and_sync()
    scores = warpgroup_mma(rope, q_rope.permute((1, 0)), scores, use_acc=False, is_async=True)
    scores = warpgroup_mma(latent, q_latent.permute((1, 0)), scores, is_async=True)
    return relabel(warpgroup_mma_wait(0, (scores,)).permute(1, 0), gl.constexpr(zeros.type.layout))


@gluon.jit
def _accumulate(weights, latent, acc):
    held = to_shared(weights)
    fence_and_sync()
    sums = relabel(acc.permute(1, 0), accumulator(gl.num_warps(), 1, acc.shape[0]))
    sums = warpgroup_mma(latent.permute((1, 0)), held.permute((1, 0)), sums)
    return relabel(sums.permute(1, 0), gl.constexpr(acc.type.layout))


@gluon.constexpr_function
def _architecture(rows, keys, warps):
    scores, acc = transposed_accumulator(4, warps // 4, keys, rows), transposed_accumulator(warps, 1, 512, rows)
    return architecture(warps, scores=scores, acc=acc, score=_score, accumulate=_accumulate)


@gluon.jit(do_not_specialize=SIZES)
def attend_sm90(buffers, sequences, tokens, capacity, table_stride, splits, pages, clears, STATIC: gl.constexpr):
    """Grid: (programs, lanes, kv_heads), among which `schedule.run_pieces` deals out the work.

    `arguments.py` gives the shape of each of the `buffers`. A barrier of all threads frees each stage of the ring.
    """
    FP8: gl.constexpr = buffers.latent.base.dtype.element_ty.primitive_bitwidth == 8
    ROWS: gl.constexpr = STATIC.rows
    ARCH: gl.constexpr = fp8_architecture(ROWS) if FP8 else _architecture(ROWS, STATIC.keys, gl.num_warps())
    sizes = Sizes(sequences, tokens, capacity, table_stride, splits, pages, clears)
    schedule.run_pieces(buffers, sizes, every_warp(), attend_piece, ARCH, STATIC)
