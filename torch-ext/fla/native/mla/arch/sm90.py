"""Hopper: `cp.async` into swizzled tiles, which `wgmma` reads in place.

A `wgmma` has 64 rows. With fewer query rows than that, both products are taken transposed, so that keys and channels
fill them; the layouts that the shared logic sees are then the transposes of the accumulators', which costs nothing.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .. import schedule
from ..arguments import SIZES
from ..gluon_kernel import Architecture, attend_piece

_async_load = getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))


@gluon.jit
def _copy(tile, pointers):
    _async_load(tile, pointers, cache_modifier=".cg")


@gluon.jit
def _commit():
    hopper.async_copy.commit_group()


@gluon.jit
def _wait(PENDING: gl.constexpr):
    hopper.async_copy.wait_group(PENDING)


@gluon.jit
def _hold(x, ARCH: gl.constexpr):
    return gl.allocate_shared_memory(x.dtype, x.shape, SHARED, x)


@gluon.jit
def _publish():
    """Let `wgmma` see what the threads have written to shared memory."""
    hopper.fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def _score(a_latent, b_latent, a_rope, b_rope, zeros):
    _publish()
    scores = hopper.warpgroup_mma(a_rope, b_rope.permute((1, 0)), zeros, use_acc=False, is_async=True)
    scores = hopper.warpgroup_mma(a_latent, b_latent.permute((1, 0)), scores, is_async=True)
    return hopper.warpgroup_mma_wait(0, (scores,))


@gluon.jit
def _accumulate(weights, latent, acc):
    return hopper.warpgroup_mma(gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2)), latent, acc)


@gluon.jit
def _transpose(x, LAYOUT: gl.constexpr):
    return gl.convert_layout(x.permute(1, 0), LAYOUT, assert_trivial=True)


@gluon.jit
def _score_transposed(q_latent, latent, q_rope, rope, zeros):
    LAYOUT: gl.constexpr = _accumulator(4, gl.num_warps() // 4, zeros.shape[0])
    return _transpose(
        _score(latent, q_latent, rope, q_rope, _transpose(zeros, LAYOUT)), gl.constexpr(zeros.type.layout)
    )


@gluon.jit
def _accumulate_transposed(weights, latent, acc):
    LAYOUT: gl.constexpr = _accumulator(gl.num_warps(), 1, acc.shape[0])
    held = _hold(weights, None)
    _publish()
    sums = hopper.warpgroup_mma(latent.permute((1, 0)), held.permute((1, 0)), _transpose(acc, LAYOUT))
    return _transpose(sums, gl.constexpr(acc.type.layout))


@gluon.constexpr_function
def _accumulator(warps_down, warps_across, columns):
    return gl.NVMMADistributedLayout([3, 0], [warps_down, warps_across], [16, columns // warps_across, 16])


@gluon.constexpr_function
def _doublings(start, stop):
    return [start << i for i in range((stop // start).bit_length() - 1)]


@gluon.constexpr_function
def _transposed_accumulator(warps_down, warps_across, rows, columns):
    """`_accumulator` of [rows, columns], written out as bases with the two dimensions swapped."""
    height, width = 16 * warps_down, columns // warps_across
    registers = [[1, 0], [0, 8]] + [[i, 0] for i in _doublings(8, width)] + [[0, i] for i in _doublings(height, rows)]
    lanes = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    warps = [[0, i] for i in _doublings(16, height)] + [[i, 0] for i in _doublings(width, columns)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [columns, rows])


@gluon.constexpr_function
def _architecture(rows, keys, warps):
    # A warp copies 128 bytes of four keys at a time, so that each thread looks up few pages.
    copy = gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])
    wide = rows == 64
    return Architecture(
        latent_copy=copy,
        rope_copy=copy,
        latent_shared=SHARED,
        rope_shared=SHARED,
        scores=_accumulator(4, warps // 4, keys) if wide else _transposed_accumulator(4, warps // 4, keys, rows),
        acc=_accumulator(4, warps // 4, 512) if wide else _transposed_accumulator(warps, 1, 512, rows),
        copies_past_end=False,
        copy=_copy,
        commit=_commit,
        wait=_wait,
        hold=_hold,
        score=_score if wide else _score_transposed,
        accumulate=_accumulate if wide else _accumulate_transposed,
    )


@gluon.jit(do_not_specialize=SIZES)
def attend_sm90(buffers, sequences, tokens, capacity, table_stride, splits, STATIC: gl.constexpr):
    ARCH: gl.constexpr = _architecture(STATIC.rows, STATIC.keys, gl.num_warps())
    # Every warp holds all of the offsets, so that their sums need no barrier.
    o_sequence = gl.arange(0, 128, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    schedule.run_pieces(
        buffers, sequences, tokens, capacity, table_stride, splits, o_sequence, attend_piece, ARCH, STATIC
    )
