"""MLA decode in plain Triton, for any shape, type and stride.

    scores = scale (q_latent latentᵀ + q_rope ropeᵀ)        out = softmax(scores) latent

The value is part of the key, so each tile of the cache is read once and used twice.
"""

import triton
import triton.language as tl

from . import schedule
from .arguments import SIZES


@triton.jit
def _widen(x, DTYPE: tl.constexpr):
    """FP8 is widened, exactly: weights rounded to it would cost more accuracy than the cache's own rounding does.

    uint8 stands for e4m3fn and int8 for e4m3fnuz. Their bits, moved into a float16, lack only the exponent's bias.
    """
    if x.dtype.is_int():
        bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        if x.dtype == tl.uint8:
            x = tl.where(bits & 0x7F == 0x7F, float("nan"), half * 256)
        else:
            x = tl.where(bits == 0x80, float("nan"), half * 128)
    return x.to(DTYPE)


@triton.jit
def _load_keys(part, piece, key, page, o_channel, SIZE: tl.constexpr, STATIC: tl.constexpr):
    pointers = schedule.cache_pointers(part, piece, key, page, o_channel, STATIC)
    if SIZE == o_channel.shape[0]:  # noqa: SIM300
        tile = tl.load(pointers, cache_modifier=".cg")
    else:
        tile = tl.load(pointers, (o_channel < SIZE)[None, :], 0.0)
    return tile


@triton.jit
def _attend(buffers, piece, ARCH: tl.constexpr, STATIC: tl.constexpr):
    ROWS: tl.constexpr = STATIC.rows
    KEYS: tl.constexpr = STATIC.keys
    WIDTH: tl.constexpr = STATIC.latent_width
    o_row, o_key = tl.arange(0, ROWS), tl.arange(0, KEYS)
    o_latent, o_rope = tl.arange(0, WIDTH), tl.arange(0, STATIC.rope_width)
    q_latent = schedule.load_query(buffers, piece, o_row, o_latent, 0, STATIC.latent, STATIC)
    DTYPE: tl.constexpr = tl.float16 if q_latent.dtype.primitive_bitwidth == 8 else q_latent.dtype
    q_latent = _widen(q_latent, DTYPE)
    if STATIC.rope:
        q_rope = _widen(schedule.load_query(buffers, piece, o_row, o_rope, STATIC.latent, STATIC.rope, STATIC), DTYPE)
    scale, limit = schedule.score_scale(buffers), schedule.key_limits(piece, o_row, STATIC)
    peak = tl.full((ROWS,), schedule.NO_PEAK, tl.float32)
    mass = tl.zeros((ROWS, KEYS), tl.float32)
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    # Pages are looked up one tile ahead: inside the pipeline the lookup would take half of its stages.
    next_page = schedule.look_up(buffers, piece, piece.start + o_key, STATIC)
    schedule.leave_record(buffers, piece)
    for start in tl.range(piece.start, piece.end, KEYS, num_stages=STATIC.stages):
        key = start + o_key
        page, next_page = next_page, schedule.look_up(buffers, piece, key + KEYS, STATIC)
        latent = _widen(_load_keys(buffers.latent, piece, key, page, o_latent, STATIC.latent, STATIC), DTYPE)
        scores = tl.zeros_like(mass)
        if STATIC.rope:
            rope = _widen(_load_keys(buffers.rope, piece, key, page, o_rope, STATIC.rope, STATIC), DTYPE)
            scores = tl.dot(q_rope, rope.T, input_precision="ieee")
        scores = tl.dot(q_latent, latent.T, scores, input_precision="ieee")
        weights, shrink, peak, mass = schedule.softmax_step(scores * scale, key, limit, peak, mass)
        acc = tl.dot(weights.to(DTYPE), latent, acc * shrink[:, None], input_precision="ieee")
    schedule.finish(buffers, piece, acc, peak, tl.sum(mass, 1), o_row, o_latent, STATIC)


@triton.jit(do_not_specialize=SIZES)
def attend(buffers, sequences, tokens, capacity, table_stride, splits, STATIC: tl.constexpr):
    o_sequence = tl.arange(0, 128)
    schedule.run_pieces(buffers, sequences, tokens, capacity, table_stride, splits, o_sequence, _attend, None, STATIC)
