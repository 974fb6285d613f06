"""Hopper with an FP8 cache: each product widens its tile into registers, as the left operand of `wgmma`.

A thread reads neighbouring bytes, which are not the channels that `wgmma` expects in it. So both products take the
channels in an order of their own: for the scores q gets the same order, and the sums' layout undoes theirs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...device.hopper import fence_and_sync
from ...device.operands import to_shared
from .fp8 import upcast
from .nvidia import accumulator, architecture, relabel, transposed_accumulator


@gluon.jit
def _in_score_order(x):
    """Of 16 channels a thread has four in a row, and needs two in each half."""
    return x.reshape(x.shape[0], x.shape[1] // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@gluon.jit
def _place_query(q, ARCH: gl.constexpr):
    return to_shared(_in_score_order(q))


@gluon.jit
def _keys(tile, SCORES: gl.constexpr):
    wide = upcast(tile.load(gl.DotOperandLayout(0, SCORES, 4)), gl.float16)
    return relabel(_in_score_order(wide), gl.DotOperandLayout(0, SCORES, 2))


@gluon.jit
def _score(q_latent, latent, q_rope, rope, zeros):
    SCORES: gl.constexpr = accumulator(4, 1, zeros.shape[0])
    scores = relabel(zeros.permute(1, 0), SCORES)
    fence_and_sync()
    scores = warpgroup_mma(_keys(rope, SCORES), q_rope.permute((1, 0)), scores, use_acc=False, is_async=True)
    for first in gl.static_range(0, 512, 128):  # one part is widened while the one before it is multiplied
        keys, q = _keys(latent.slice(first, 128, 1), SCORES), q_latent.slice(first, 128, 1)
        scores = warpgroup_mma(keys, q.permute((1, 0)), scores, is_async=True)
    return relabel(warpgroup_mma_wait(0, (scores,)).permute(1, 0), gl.constexpr(zeros.type.layout))


@gluon.constexpr_function
def _by_value(rows, channels):
    """Each thread has 8 channels in a row of each 256, and `_in_value_order` makes it an accumulator's layout."""
    plain = transposed_accumulator(4, 1, channels, rows)
    channel = {0: 0, 8: 1, 64: 2, 128: 4, 1: 8, 2: 16, 4: 32, 16: 64, 32: 128, 256: 256}
    bases = [[[row, channel[m]] for row, m in part] for part in (plain.reg_bases, plain.lane_bases, plain.warp_bases)]
    return gl.DistributedLinearLayout(sorted(bases[0]), *bases[1:], [], [rows, channels])


@gluon.jit
def _in_value_order(x):
    return x.reshape(x.shape[0], 4, 8, 4, 2).permute(3, 1, 4, 2, 0).reshape(256, x.shape[0])


@gluon.jit
def _accumulate_half(weights, latent, acc):
    SUMS: gl.constexpr = accumulator(4, 1, acc.shape[0])
    values = _in_value_order(upcast(latent.load(_by_value(latent.shape[0], 256)), gl.float16))
    sums = relabel(_in_value_order(acc), SUMS)
    sums = warpgroup_mma(relabel(values, gl.DotOperandLayout(0, SUMS, 2)), weights.permute((1, 0)), sums)
    return sums.reshape(4, 4, 2, 8, acc.shape[0]).permute(4, 1, 3, 0, 2).reshape(acc.shape)


@gluon.jit
def _accumulate(weights, latent, acc):
    """A whole tile's values would not fit in the registers."""
    held = to_shared(weights)
    fence_and_sync()
    low, high = gl.split(acc.reshape(acc.shape[0], 2, 256).permute(0, 2, 1))
    low = _accumulate_half(held, latent.slice(0, 256, 1), low)
    high = _accumulate_half(held, latent.slice(256, 256, 1), high)
    return relabel(gl.join(low, high).permute(0, 2, 1).reshape(acc.shape), gl.constexpr(acc.type.layout))


@gluon.constexpr_function
def fp8_architecture(rows):
    """For four warps and tiles of 64 keys."""
    copy = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
    return architecture(
        4,
        latent_copy=copy,
        rope_copy=copy,
        latent_shared=gl.NVMMASharedLayout(128, 8),
        rope_shared=gl.NVMMASharedLayout(64, 8),
        scores=transposed_accumulator(4, 1, 64, rows),
        acc=_by_value(rows, 512),
        place_query=_place_query,
        score=_score,
        accumulate=_accumulate,
    )
