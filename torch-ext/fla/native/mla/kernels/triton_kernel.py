"""MLA decode in plain Triton, for any shape, type and stride.

    scores = scale (q_latent latentᵀ + q_rope ropeᵀ)        out = softmax(scores) latent

The value is part of the key, so each tile of the cache is read once and used twice.
"""

import triton
import triton.language as tl

from ..arguments import SIZES, Sizes
from . import fp8, schedule


@triton.jit
def _load_keys(part, piece, key, page, o_channel, SIZE: tl.constexpr, STATIC: tl.constexpr):
    pointers = schedule.cache_pointers(part, piece, key, page, o_channel, STATIC)
    if SIZE == o_channel.shape[0]:  # noqa: SIM300
        tile = tl.load(pointers, cache_modifier=".cg")
    else:
        tile = tl.load(pointers, (o_channel < SIZE)[None, :], 0.0)
    return tile


@triton.jit
def _add_scores_by_block(scores, buffers, piece, key, page, factor, DTYPE: tl.constexpr, STATIC: tl.constexpr):
    """Those of the latent part. `factor` is that of `fit_query`, a power of two."""
    BLOCK: tl.constexpr = min(64, STATIC.latent_width)
    for first in tl.range(0, STATIC.latent_width, BLOCK, disable_licm=True):
        o_channel = first + tl.arange(0, BLOCK)
        q = schedule.load_query(buffers, piece, tl.arange(0, STATIC.rows), o_channel, 0, STATIC.latent, STATIC)
        p_keys = schedule.cache_pointers(buffers.latent, piece, key, page, o_channel, STATIC)
        keys = fp8.upcast(tl.load(p_keys, (o_channel < STATIC.latent)[None, :], 0.0), DTYPE)
        scores = tl.dot((fp8.upcast(q, tl.float32) / factor).to(DTYPE), keys.T, scores, input_precision="ieee")
    return scores


@triton.jit
def _attend(buffers, piece, ARCH: tl.constexpr, STATIC: tl.constexpr):
    ROWS: tl.constexpr = STATIC.rows
    KEYS: tl.constexpr = STATIC.keys
    WIDTH: tl.constexpr = STATIC.latent_width
    o_row, o_key = tl.arange(0, ROWS), tl.arange(0, KEYS)
    o_latent, o_rope = tl.arange(0, WIDTH), tl.arange(0, STATIC.rope_width)
    q_latent = schedule.load_query(buffers, piece, o_row, o_latent, 0, STATIC.latent, STATIC)
    q_rope = schedule.load_query(buffers, piece, o_row, o_rope, STATIC.latent, STATIC.rope, STATIC)
    q_latent, q_rope, factor = fp8.fit_query(q_latent, q_rope, buffers.latent.base.dtype.element_ty)
    DTYPE: tl.constexpr = q_latent.dtype
    scale, limit = schedule.score_scale(buffers) * factor, schedule.key_limits(piece, o_row, STATIC)
    peak = tl.full((ROWS,), schedule.NO_PEAK, tl.float32)
    mass = tl.zeros((ROWS, KEYS), tl.float32)
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    # Pages are looked up one tile ahead: inside the pipeline the lookup would take half of its stages.
    next_page = schedule.look_up(buffers, piece, piece.start + o_key, STATIC)
    is_bad = schedule.is_outside(piece, next_page)
    schedule.leave_record(buffers, piece)
    for start in tl.range(piece.start, piece.end, KEYS, num_stages=STATIC.stages):
        key = start + o_key
        page, next_page = next_page, schedule.look_up(buffers, piece, key + KEYS, STATIC)
        is_bad |= schedule.is_outside(piece, page)
        latent = fp8.upcast(_load_keys(buffers.latent, piece, key, page, o_latent, STATIC.latent, STATIC), DTYPE)
        scores = tl.zeros_like(mass)
        if STATIC.rope:
            rope = fp8.upcast(_load_keys(buffers.rope, piece, key, page, o_rope, STATIC.rope, STATIC), DTYPE)
            scores = tl.dot(q_rope, rope.T, input_precision="ieee")
        if STATIC.rereads_query:
            scores = _add_scores_by_block(scores, buffers, piece, key, page, factor, DTYPE, STATIC)
        else:
            scores = tl.dot(q_latent, latent.T, scores, input_precision="ieee")
        weights, shrink, peak = schedule.softmax_step(schedule.masked(scores * scale, key, limit), peak)
        mass = mass * shrink[:, None] + weights  # summed across warps only at the end
        acc = tl.dot(schedule.round_weights(weights, DTYPE), latent, acc * shrink[:, None], input_precision="ieee")
    return schedule.finish(buffers, piece, acc, peak, tl.sum(mass, 1), is_bad, o_row, o_latent, DTYPE, STATIC)


@triton.jit(do_not_specialize=SIZES)
def attend(buffers, sequences, tokens, capacity, table_stride, splits, pages, clears, STATIC: tl.constexpr):
    """Grid: (programs, lanes, kv_heads), among which `schedule.run_pieces` deals out the work.

    `arguments.py` gives the shape of each of the `buffers`.
    """
    o_sequence = tl.arange(0, 128)
    sizes = Sizes(sequences, tokens, capacity, table_stride, splits, pages, clears)
    schedule.run_pieces(buffers, sizes, o_sequence, _attend, None, STATIC)
