"""The fused kernel's preparation. One warp group finds a chunk's T and W in float16, as `prepare_warp.py` does.

Tokens that are not ordinary (see `ordinary.py`) are then done again, with each operand in two bfloat16 terms.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .....device.hopper import fence_and_sync, named_barrier, product
from .....device.operands import (
    as_left_operand,
    in_every_warp,
    mask_columns,
    quarters,
    rounded,
    to_16_bits,
    to_float32,
    to_shared,
)
from ...common.places import CHUNK
from ...common.steps import BETA_GAIN
from ...gluon import square
from ...gluon.square import COLUMNS, ROWS, SQUARE
from .shared import FREE, WRITTEN, stage_of, wait_for_keys


@gluon.jit
def _terms(x, DTYPE: gl.constexpr = gl.bfloat16):
    """`x` in 16 bits, and what the rounding took from it."""
    high = rounded(x, DTYPE)
    return high, rounded(x - to_float32(high), DTYPE)


@gluon.jit
def _tile_product(x, y, acc):
    """acc + x y^T."""
    if x.dtype == gl.float32:
        x_high, x_low = _terms(x)
        y_high, y_low = _terms(y)
        acc = square.times_transpose(x_high, y_low, square.times_transpose(x_low, y_high, acc))
        acc = square.times_transpose(x_high, y_high, acc)
    else:
        acc = square.times_transpose(x, y, acc)
    return acc


@gluon.jit
def _invert_tiles(a):
    """(I - a)^-1 above the diagonal, by merging blocks of 1, 2, 4 and then 8 tokens."""
    j, i = square.in_a_tile()
    zeros = gl.full([4, 16, 16], 0, a.dtype, square.TILES)
    a, eye = gl.where(i > j, a, zeros), gl.where(i == j, 1.0, zeros)
    inverse = gl.where(i == j ^ 1, a, eye)
    transposed = _tile_product(eye, inverse, zeros)
    for level in gl.static_range(1, 4):
        corner = gl.where((j >> level == (i >> level) + 1) & ((j >> level) % 2 == 1), 1.0, zeros)
        joined = _tile_product(transposed, a, zeros) * corner
        inverse, transposed = _tile_product(inverse, joined, inverse), _tile_product(joined, inverse, transposed)
    return inverse


@gluon.jit
def _decay(factors, chunk):
    """From each writer to each reader. The limit keeps it finite where it meets the zeros below the diagonal."""
    gates = stage_of(factors.gate, chunk)
    return gl.exp2(gl.minimum(gates.load(COLUMNS)[None, :] - gates.load(ROWS)[:, None], 64.0))


@gluon.jit
def _quickly(q, k, factors, chunk, triangles, scale):
    DTYPE: gl.constexpr = k.dtype
    kk, kq = product(k, k.permute((1, 0)), SQUARE, True), product(k, q.permute((1, 0)), SQUARE, True)
    writer, k_norms = gl.arange(0, CHUNK, ROWS), stage_of(factors.k_norm, chunk)
    writing = (k_norms.load(ROWS) * stage_of(factors.beta, chunk).load(ROWS))[:, None]
    reading = k_norms.load(COLUMNS)[None, :]
    a = to_16_bits(warpgroup_mma_wait(1, (kk,)) * -writing * reading, HALF=True)
    reading = stage_of(factors.q_norm, chunk).load(COLUMNS)[None, :]
    p = to_16_bits(warpgroup_mma_wait(0, (kq,)) * (writing * BETA_GAIN) * reading, HALF=True)
    diagonal = square.on_the_diagonal(_invert_tiles(square.diagonal_tiles(a)))
    held, p = to_shared(diagonal), to_shared(mask_columns(p, "ge", writer))
    fence_and_sync()
    steps = product(as_left_operand(square.right_of_the_diagonal(a), SQUARE), held, SQUARE, True)
    inverse = to_float32(diagonal)
    steps = to_shared(to_16_bits(warpgroup_mma_wait(0, (steps,)), HALF=True))
    fence_and_sync()
    inverse = square.substitute(inverse, steps)
    mixer = product(as_left_operand(to_16_bits(inverse, HALF=True), SQUARE), p, SQUARE, True)
    decay = _decay(factors, chunk)
    high, low = _terms(inverse * decay, DTYPE)

    named_barrier("sync", FREE)
    triangles.inverse.store(high)
    triangles.remainder.store(low)
    triangles.mixer.store(rounded(warpgroup_mma_wait(0, (mixer,)) * decay * (scale / BETA_GAIN), DTYPE))


@gluon.jit
def _share(terms):
    """Both as right operands."""
    shared = to_shared(terms[0]), to_shared(terms[1])
    fence_and_sync()
    return shared


@gluon.jit
def _add_product(acc, x, y):
    """Each operand is a high and a low term."""
    high, low = as_left_operand(x[0], SQUARE), as_left_operand(x[1], SQUARE)
    return warpgroup_mma(high, y[0], warpgroup_mma(high, y[1], warpgroup_mma(low, y[0], acc)))


@gluon.jit
def _from_column(terms, first):
    return mask_columns(terms[0], "ge", first), mask_columns(terms[1], "ge", first)


@gluon.jit
def _replace_from(first, triangle, new):
    triangle.store(mask_columns(triangle.load(SQUARE), "lt", first) + mask_columns(new, "ge", first))


@gluon.jit
def _decayed_gram(k, readers, factors, chunk):
    gram = product(k, readers.permute((1, 0)), SQUARE)
    return gram * stage_of(factors.beta, chunk).load(ROWS)[:, None] * _decay(factors, chunk)


@gluon.jit
def _exactly(keys, factors, chunk, triangles, scale, irregular):
    """The same steps for the chunk's last tokens. The decay comes first, as these keys may need it to stay in range."""
    # The compiler cannot see that this is 0. Otherwise the quick path would keep, and spill, what both of them compute.
    nothing = irregular >> 7
    q, k = wait_for_keys(keys, chunk + nothing)
    writer, zeros = gl.arange(0, CHUNK, ROWS) + nothing, gl.zeros([CHUNK, CHUNK], gl.float32, SQUARE)
    a = -_decayed_gram(k, k, factors, chunk)
    high, low = _terms(_invert_tiles(square.diagonal_tiles(a)))
    held = _share((square.on_the_diagonal(high), square.on_the_diagonal(low)))
    steps = _add_product(zeros, _terms(square.right_of_the_diagonal(a)), held)
    steps = _share(_terms(steps))
    inverse = to_float32(square.on_the_diagonal(high)) + to_float32(square.on_the_diagonal(low))
    for n in gl.static_range(3):
        inverse = _add_product(
            inverse, _terms(quarters(inverse)[n]), (steps[0].slice(16 * n, 16), steps[1].slice(16 * n, 16))
        )
    first, stored = 0 * writer + CHUNK - irregular, _terms(inverse, k.dtype)
    _replace_from(first, triangles.inverse, stored[0])
    _replace_from(first, triangles.remainder, stored[1])
    inverse = _terms(inverse)
    p = _share(_from_column(_terms(_decayed_gram(k, q, factors, chunk)), writer))
    _replace_from(first, triangles.mixer, rounded(_add_product(zeros, inverse, p) * scale, k.dtype))


@gluon.jit
def prepare(keys, factors, triangles, chunks, scale, ACT: gl.constexpr):
    named_barrier("sync", WRITTEN)
    for chunk in tl.range(chunks, disable_licm=True):
        q, k = wait_for_keys(keys, chunk)
        _quickly(q, k, factors, chunk, triangles, scale)
        if not ACT.l2norm:
            irregular = gl.max(stage_of(factors.irregular, chunk).load(in_every_warp(4)), 0)
            if irregular > 0:
                _exactly(keys, factors, chunk, triangles, scale, irregular)
        fence_and_sync()
        named_barrier("sync", WRITTEN)
    named_barrier("sync", FREE)
