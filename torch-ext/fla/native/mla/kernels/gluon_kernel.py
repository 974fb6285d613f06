"""MLA decode in Gluon, written once for every architecture. The maths is that of `triton_kernel.py`.

The cache streams through a ring of `stages` tiles in shared memory. Each architecture's file supplies an
`Architecture`.
"""

from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import fp8, schedule


@dataclass
class Architecture:
    """Layouts, then `gluon.jit` functions."""

    query: Any  # [rows, channels] on its way from global memory
    latent_copy: Any  # [keys, channels] likewise
    rope_copy: Any
    latent_shared: Any  # the same in shared memory
    rope_shared: Any
    scores: Any  # [rows, keys]
    acc: Any  # [rows, latent]

    copies_past_end: Any  # copy the last key again rather than branch, where a branch makes each wait drain the ring
    copy: Any  # (shared tile, pointers): start copying
    commit: Any  # (): close a group of copies
    wait: Any  # (n): until at most n of this thread's groups are unfinished
    place_query: Any  # (a part of q, this architecture): that part, kept where `score` wants it
    score: Any  # (held q_latent, latent tile, held q_rope, rope tile, zeros): q_latent latentᵀ + q_rope ropeᵀ
    accumulate: Any  # (weights, latent tile, acc): acc + weights latent

    def __post_init__(self) -> None:
        # A kernel can pass an attribute on to a function only if it is a constexpr.
        for name, value in vars(self).items():
            setattr(self, name, gl.constexpr(value))


@gluon.jit
def rows(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def columns(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def look_up(buffers, piece, start, ARCH: gl.constexpr, STATIC: gl.constexpr):
    """A tile's pages, as each part's copy needs them."""
    latent = schedule.look_up(buffers, piece, start + rows(STATIC.keys, ARCH.latent_copy), STATIC)
    if ARCH.rope_copy == ARCH.latent_copy:
        rope = latent
    else:
        rope = schedule.look_up(buffers, piece, start + rows(STATIC.keys, ARCH.rope_copy), STATIC)
    return latent, rope


@gluon.jit
def _copy_part(tile, part, piece, start, page, ARCH: gl.constexpr, LAYOUT: gl.constexpr, STATIC: gl.constexpr):
    key, o_channel = start + rows(STATIC.keys, LAYOUT), columns(tile.shape[1], LAYOUT)
    ARCH.copy(tile, schedule.cache_pointers(part, piece, key, page, o_channel, STATIC))


@gluon.jit
def fetch(latent, rope, buffers, piece, start, pages, ARCH: gl.constexpr, STATIC: gl.constexpr):
    """Start copying the tile at `start`. Past the end there is still a group, so that waits count the same."""
    if ARCH.copies_past_end or start < piece.end:
        _copy_part(latent, buffers.latent, piece, start, pages[0], ARCH, ARCH.latent_copy, STATIC)
        _copy_part(rope, buffers.rope, piece, start, pages[1], ARCH, ARCH.rope_copy, STATIC)
    ARCH.commit()


@gluon.jit
def _load_query(buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    LATENT: gl.constexpr = STATIC.latent
    o_row = rows(STATIC.rows, ARCH.query)
    latent = schedule.load_query(buffers, piece, o_row, columns(LATENT, ARCH.query), 0, LATENT, STATIC)
    rope = schedule.load_query(buffers, piece, o_row, columns(STATIC.rope, ARCH.query), LATENT, STATIC.rope, STATIC)
    return latent, rope


@gluon.jit
def new_ring(buffers, ARCH: gl.constexpr, STATIC: gl.constexpr):
    CACHE: gl.constexpr = buffers.latent.base.dtype.element_ty
    latents = gl.allocate_shared_memory(CACHE, [STATIC.stages, STATIC.keys, STATIC.latent], ARCH.latent_shared)
    return latents, gl.allocate_shared_memory(CACHE, [STATIC.stages, STATIC.keys, STATIC.rope], ARCH.rope_shared)


@gluon.jit
def next_stage(stage, ring):
    return gl.where(stage == ring.shape[0] - 1, 0, stage + 1)


@gluon.jit
def first_pages(buffers, piece, TILES: gl.constexpr, ARCH: gl.constexpr, STATIC: gl.constexpr):
    """Those of the TILES that `fill_ring` is to fetch, and of one more."""
    pages = ()
    for i in gl.static_range(TILES + 1):
        pages += (look_up(buffers, piece, piece.start + i * STATIC.keys, ARCH, STATIC),)
    return pages


@gluon.jit
def fill_ring(latents, ropes, buffers, piece, pages, ARCH: gl.constexpr, STATIC: gl.constexpr):
    """Returns which threads have met a bad page."""
    is_bad = schedule.is_outside(piece, pages[0][0])
    for i in gl.static_range(gl.constexpr(len(pages) - 1)):
        is_bad |= schedule.is_outside(piece, pages[i][0])
        fetch(latents.index(i), ropes.index(i), buffers, piece, piece.start + i * STATIC.keys, pages[i], ARCH, STATIC)
    schedule.leave_record(buffers, piece)
    return is_bad


@gluon.jit
def attend_piece(buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    ROWS: gl.constexpr = STATIC.rows
    KEYS: gl.constexpr = STATIC.keys
    LATENT: gl.constexpr = STATIC.latent
    STAGES: gl.constexpr = STATIC.stages
    latents, ropes = new_ring(buffers, ARCH, STATIC)

    # Every load that depends on no other starts before the first is waited for.
    first = first_pages(buffers, piece, STAGES, ARCH, STATIC)
    q_latent, q_rope = _load_query(buffers, piece, ARCH, STATIC)
    is_bad = fill_ring(latents, ropes, buffers, piece, first, ARCH, STATIC)
    q_latent, q_rope, factor = fp8.fit_query(q_latent, q_rope, latents.dtype)
    DTYPE: gl.constexpr = q_latent.dtype
    held_latent, held_rope = ARCH.place_query(q_latent, ARCH), ARCH.place_query(q_rope, ARCH)

    scale = schedule.score_scale(buffers) * factor
    if scale.type.is_block():
        scale = gl.convert_layout(scale, ARCH.scores)
    limit = schedule.key_limits(piece, rows(ROWS, ARCH.scores), STATIC)
    peak = gl.full([ROWS], schedule.NO_PEAK, gl.float32, gl.SliceLayout(1, ARCH.scores))
    mass = gl.zeros([ROWS, KEYS], gl.float32, ARCH.scores)
    acc = gl.zeros([ROWS, LATENT], gl.float32, ARCH.acc)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ARCH.acc)
    stage, pages = 0, first[STAGES]
    for start in tl.range(piece.start, piece.end, KEYS, disable_licm=True):
        latent, rope, refill = latents.index(stage), ropes.index(stage), start + STAGES * KEYS
        ARCH.wait(STAGES - 1)
        scores = ARCH.score(held_latent, latent, held_rope, rope, gl.zeros_like(mass))
        key = start + columns(KEYS, ARCH.scores)
        weights, shrink, peak = schedule.softmax_step(schedule.masked(scores * scale, key, limit), peak)
        mass = mass * shrink[:, None] + weights  # summed across warps only at the end
        acc *= gl.convert_layout(shrink, BY_ROW)[:, None]
        acc = ARCH.accumulate(schedule.round_weights(weights, DTYPE), latent, acc)
        # Loads return in order, so this one goes ahead of the copy, and a whole tile before it is needed.
        next_pages = look_up(buffers, piece, refill + KEYS, ARCH, STATIC)
        tl.debug_barrier()  # every warp is done with the tile
        fetch(latent, rope, buffers, piece, refill, pages, ARCH, STATIC)
        is_bad |= schedule.is_outside(piece, pages[0])
        stage, pages = next_stage(stage, latents), next_pages
    ARCH.wait(0)

    peak, mass = gl.convert_layout(peak, BY_ROW), gl.convert_layout(gl.sum(mass, 1), BY_ROW)
    o_row, o_channel = rows(ROWS, ARCH.acc), columns(LATENT, ARCH.acc)
    return schedule.finish(buffers, piece, acc, peak, mass, is_bad, o_row, o_channel, DTYPE, STATIC)
