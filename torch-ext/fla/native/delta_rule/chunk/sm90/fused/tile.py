"""The loads and products that take a state through one tile. A state is its two halves, each as [values, keys].

The products over the keys use `wgmma`. Those with T and W are so small that `mma.sync` ends them sooner.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from .....device.hopper import of_product, product
from .....device.mma_sync import accumulator
from .....device.operands import as_left_operand, rounded, to_float32
from ..copies import matrix
from .layouts import HALF, TILE, as_in_memory, from_memory
from .shared import half_of, has_tail_in_t, stage_of

# Where a key repeats with beta near 2, its writes alternate in sign and all but cancel. Their rounding errors can then
# outweigh the little that is left, and keep the state from settling. So such a tile also writes what the rounding took.
_STRONG = gl.constexpr(1.9)


@gluon.jit
def nearly_cancels(prepared, step, tile: gl.constexpr):
    EACH: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.max(stage_of(prepared.strength, step).slice(tile, 1).load(EACH), 0) > _STRONG


@gluon.jit
def remainder(x, DTYPE: gl.constexpr):
    """What rounding to DTYPE takes from `x`."""
    return x - to_float32(rounded(x, DTYPE))


@gluon.jit
def keys_of(ring, step, tile: gl.constexpr, ROWS: gl.constexpr):
    """Both halves of the tile's keys, and with 32 ROWS of its queries."""
    FIRST: gl.constexpr = ring.shape[1] // 4 * tile
    return half_of(ring, step, 0).slice(FIRST, ROWS), half_of(ring, step, 1).slice(FIRST, ROWS)


@gluon.jit
def start_reading(s_low, keys):
    LAYOUT: gl.constexpr = of_product(s_low[0].shape[0], keys[0].shape[0])
    read = product(as_left_operand(s_low[0], LAYOUT), keys[0].permute((1, 0)), LAYOUT, True)
    return warpgroup_mma(as_left_operand(s_low[1], LAYOUT), keys[1].permute((1, 0)), read, is_async=True)


@gluon.jit
def start_writing(s, written, keys):
    written = as_left_operand(written, of_product(written.shape[0], HALF))
    return warpgroup_mma(written, keys[0], s[0], is_async=True), warpgroup_mma(written, keys[1], s[1], is_async=True)


@gluon.jit
def load_decay(prepared, step, tile: gl.constexpr, HEADS: gl.constexpr):
    """For each half of the state."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    halves = ()
    if HEADS.per_channel:
        for half in gl.static_range(2):
            decay = half_of(prepared.decay, step, half).slice(HALF * tile, HALF)
            decay = decay.load(gl.SliceLayout(0, as_in_memory(ROWS)))
            halves += (from_memory(decay[None, :].broadcast_to([ROWS, HALF])),)
    else:
        decay = stage_of(prepared.decay, step).slice(TILE * tile, 1)
        decay = decay.load(gl.SliceLayout(0, of_product(ROWS, HALF)))[None, :]
        halves = decay, decay
    return halves


class _Operands(NamedTuple):
    """What a tile's small steps take from shared memory."""

    v: Any
    high: Any
    low: Any
    mixer: Any
    minus_k_scale: Any
    q_scale: Any
    tail_scale: Any


@gluon.jit
def _by_token(vectors, step, tile: gl.constexpr):
    row = stage_of(vectors, step).slice(TILE * tile, TILE)
    return row.load(gl.SliceLayout(0, accumulator(gl.num_warps())))[None, :]


@gluon.jit
def _triangle(ring, step, number: gl.constexpr, REVERSE: gl.constexpr):
    triangle = stage_of(ring, step).slice(TILE * number, TILE)
    return (triangle if REVERSE else triangle.permute((1, 0))).load(
        gl.DotOperandLayout(1, accumulator(gl.num_warps()), 2)
    )


@gluon.jit
def load_operands(prepared, values, step, tile: gl.constexpr, REVERSE: gl.constexpr):
    v = matrix(stage_of(values.v, step)).slice(TILE * tile, TILE)
    return _Operands(
        v.permute((1, 0)).load(accumulator(gl.num_warps())),
        _triangle(prepared.high, step, tile, REVERSE),
        _triangle(prepared.low, step, tile, REVERSE),
        _triangle(prepared.high, step, 4 + tile, REVERSE),
        _by_token(prepared.minus_k_scale, step, tile),
        _by_token(prepared.q_scale, step, tile),
        1.0 if has_tail_in_t(prepared.readers.shape[1], v.dtype) else _by_token(prepared.tail_scale, step, tile),
    )


@gluon.jit
def as_small(x):
    return gl.convert_layout(x, accumulator(gl.num_warps()), assert_trivial=True)


@gluon.jit
def times(x, triangle, acc=None):
    SMALL: gl.constexpr = accumulator(gl.num_warps())
    return mma_v2(as_left_operand(x, SMALL), triangle, gl.zeros(x.shape, gl.float32, SMALL) if acc is None else acc)
