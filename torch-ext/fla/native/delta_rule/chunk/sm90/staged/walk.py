"""The walks of `portable/walk.py`, with its arithmetic, for `wgmma`. A warp group holds 64 rows of the state.

Each step is a chain of products that wait for each other, so whatever is not on that chain (the output, the decay) is
done while one of them runs. A load from shared memory waits for every product before it, and so is made early.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .....device.hopper import of_product, product
from .....device.operands import as_left_operand, rounded, to_float32
from .....device.ordering import keep_order
from ...common import records
from ...common.places import CHUNK
from ...common.steps import headroom
from ..copies import HEAD, matrix
from . import feeding


@gluon.jit
def _transposed(tiles, stage):
    return matrix(tiles.index(stage)).permute((1, 0))


@gluon.jit
def _add_to_state(s, by_token, tiles, stage):
    by_token = as_left_operand(by_token, of_product(16 * gl.num_warps(), HEAD))
    return warpgroup_mma(by_token, matrix(tiles.index(stage)), s, is_async=True)


@gluon.jit
def _gdn_forward(s, s_low, ring, stage, REPLAY: gl.constexpr):
    """Starts the state's last product. Returns it, and the chunk's outputs or in the replay its errors."""
    BY_TOKEN: gl.constexpr = of_product(16 * gl.num_warps(), CHUNK)
    DTYPE: gl.constexpr = ring.k.dtype
    q_scale = feeding.by_token(ring, stage, records.Q_SCALE, BY_TOKEN)
    decay = feeding.decay(ring, stage, False)
    keep_order()
    x = product(s_low, _transposed(ring.k, stage), BY_TOKEN, True)
    v, k_scale = _transposed(ring.v, stage).load(BY_TOKEN), feeding.by_token(ring, stage, records.K_SCALE, BY_TOKEN)
    if not REPLAY:
        o = product(s_low, _transposed(ring.q, stage), BY_TOKEN, True)
    keep_order()
    x = warpgroup_mma_wait(0 if REPLAY else 1, (x,))
    x = as_left_operand(rounded(to_float32(v) * (1 / headroom(DTYPE, REPLAY)) - x * k_scale, DTYPE), BY_TOKEN)
    keep_order()  # Any earlier, Triton 3.9 would spill the next load.
    tail = feeding.by_token(ring, stage, records.TAIL_SCALE, BY_TOKEN)
    keep_order()
    z = product(x, ring.remainders.index(stage), BY_TOKEN, True)
    z = warpgroup_mma(x, ring.inverses.index(stage), z, is_async=True)
    keep_order()
    if not REPLAY:
        o = warpgroup_mma(x, ring.mixers.index(stage), warpgroup_mma_wait(2, (o,)) * q_scale, is_async=True)
        keep_order()
    s *= decay
    keep_order()
    z = warpgroup_mma_wait(0 if REPLAY else 1, (z,))
    s = _add_to_state(s, rounded(z * tail, DTYPE), ring.k, stage)
    return s, z if REPLAY else warpgroup_mma_wait(1, (o,))


@gluon.jit
def _kda_forward(s, s_low, ring, stage, REPLAY: gl.constexpr):
    BY_TOKEN: gl.constexpr = of_product(16 * gl.num_warps(), CHUNK)
    DTYPE: gl.constexpr = ring.k.dtype
    decay = feeding.decay(ring, stage, True)
    keep_order()
    x = product(s_low, _transposed(ring.k, stage), BY_TOKEN, True)
    v = _transposed(ring.v, stage).load(BY_TOKEN)
    keep_order()
    s *= decay
    keep_order()
    x = warpgroup_mma_wait(0, (x,))
    if not REPLAY:
        o = product(s_low, _transposed(ring.q, stage), BY_TOKEN, True)
        keep_order()
    x = as_left_operand(rounded(to_float32(v) * (1 / headroom(DTYPE, REPLAY)) - x, DTYPE), BY_TOKEN)
    if REPLAY:
        result = product(x, ring.inverses.index(stage), BY_TOKEN, True)
    else:
        result = warpgroup_mma(x, ring.mixers.index(stage), o, is_async=True)
    s = _add_to_state(s, x, ring.writers, stage)
    return s, warpgroup_mma_wait(1, (result,))


@gluon.jit
def walk_forward(s, ring, first, end, REPLAY: gl.constexpr, HEADS: gl.constexpr, GAIN: gl.constexpr):
    DTYPE: gl.constexpr = ring.k.dtype
    SHRINK: gl.constexpr = headroom(DTYPE, REPLAY)
    s *= 1 / SHRINK
    for step in tl.range(first, end, disable_licm=True):
        stage = feeding.wait_for_tiles(ring, step)
        s_low = as_left_operand(rounded(s, DTYPE), of_product(16 * gl.num_warps(), CHUNK))
        if HEADS.per_channel:
            s, result = _kda_forward(s, s_low, ring, stage, REPLAY)
        else:
            s, result = _gdn_forward(s, s_low, ring, stage, REPLAY)
        result = rounded(result * (SHRINK / GAIN), DTYPE)
        feeding.claim_results(ring)
        if REPLAY:
            ring.state.store(s_low)
            ring.result.store(result)
        else:
            matrix(ring.result).permute((1, 0)).store(result)
        s = warpgroup_mma_wait(0, (s,))
        feeding.release(ring)
    return s * SHRINK


@gluon.jit
def _gdn_backward(ds, ds_low, ring, stage):
    """Starts the last product of the state's gradient. Returns it, and the values' gradient."""
    BY_TOKEN: gl.constexpr = of_product(16 * gl.num_warps(), CHUNK)
    DTYPE: gl.constexpr = ring.k.dtype
    q_scale = feeding.by_token(ring, stage, records.Q_SCALE, BY_TOKEN)
    k_scale, decay = feeding.by_token(ring, stage, records.K_SCALE, BY_TOKEN), feeding.decay(ring, stage, False)
    keep_order()
    dz = product(ds_low, _transposed(ring.k, stage), BY_TOKEN, True)
    do, tail = _transposed(ring.v, stage).load(BY_TOKEN), feeding.by_token(ring, stage, records.TAIL_SCALE, BY_TOKEN)
    dv = product(as_left_operand(do, BY_TOKEN), ring.mixers.index(stage).permute((1, 0)), BY_TOKEN, True)
    dz = as_left_operand(rounded(warpgroup_mma_wait(1, (dz,)) * tail, DTYPE), BY_TOKEN)
    dv = warpgroup_mma(dz, ring.remainders.index(stage).permute((1, 0)), dv, is_async=True)
    dv = warpgroup_mma(dz, ring.inverses.index(stage).permute((1, 0)), dv, is_async=True)
    keep_order()
    ds = _add_to_state(ds * decay, rounded(to_float32(do) * q_scale, DTYPE), ring.q, stage)
    dv = warpgroup_mma_wait(1, (dv,))
    return _add_to_state(ds, rounded(dv * k_scale * -1.0, DTYPE), ring.k, stage), dv


@gluon.jit
def _kda_backward(ds, ds_low, ring, stage):
    BY_TOKEN: gl.constexpr = of_product(16 * gl.num_warps(), CHUNK)
    do, decay = _transposed(ring.v, stage).load(BY_TOKEN), feeding.decay(ring, stage, True)
    keep_order()
    dv = product(ds_low, _transposed(ring.writers, stage), BY_TOKEN, True)
    dv = warpgroup_mma(as_left_operand(do, BY_TOKEN), ring.mixers.index(stage).permute((1, 0)), dv, is_async=True)
    keep_order()
    ds = _add_to_state(ds * decay, do, ring.q, stage)
    dv = warpgroup_mma_wait(1, (dv,))
    return _add_to_state(ds, rounded(dv * -1.0, do.dtype), ring.k, stage), dv


@gluon.jit
def walk_backward(ds, ring, chunks, HEADS: gl.constexpr):
    DTYPE: gl.constexpr = ring.k.dtype
    for step in tl.range(chunks, disable_licm=True):
        stage = feeding.wait_for_tiles(ring, step)
        ds_low = as_left_operand(rounded(ds, DTYPE), of_product(16 * gl.num_warps(), CHUNK))
        if HEADS.per_channel:
            ds, dv = _kda_backward(ds, ds_low, ring, stage)
        else:
            ds, dv = _gdn_backward(ds, ds_low, ring, stage)
        feeding.claim_results(ring)
        ring.state.store(ds_low)
        matrix(ring.result).permute((1, 0)).store(rounded(dv, DTYPE))
        ds = warpgroup_mma_wait(0, (ds,))
        feeding.release(ring)
    return ds
