"""MLA decode in Gluon, written once for every architecture. The maths is that of `triton_kernel.py`.

The cache streams through a ring of `stages` tiles in shared memory. Each file in `arch/` supplies an `Architecture`.
"""

from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import schedule


@dataclass
class Architecture:
    """Layouts, then `gluon.jit` functions."""

    latent_copy: Any  # [keys or rows, channels] on its way from global memory
    rope_copy: Any
    latent_shared: Any  # the same in shared memory
    rope_shared: Any
    scores: Any  # [rows, keys]
    acc: Any  # [rows, latent]

    copies_past_end: Any  # copy the last key again rather than branch, where a branch makes each wait drain the ring
    copy: Any  # (shared tile, pointers): start copying
    commit: Any  # (): close a group of copies
    wait: Any  # (n): until at most n of this thread's groups are unfinished
    hold: Any  # (a part of q, this architecture): that part, kept where `score` wants it
    score: Any  # (held q_latent, latent tile, held q_rope, rope tile, zeros): q_latent latentᵀ + q_rope ropeᵀ
    accumulate: Any  # (weights, latent tile, acc): acc + weights latent

    def __post_init__(self) -> None:
        # A kernel can pass an attribute on to a function only if it is a constexpr.
        for name, value in vars(self).items():
            setattr(self, name, gl.constexpr(value))


@gluon.jit
def _rows(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _columns(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _look_up(buffers, piece, start, ARCH: gl.constexpr, STATIC: gl.constexpr):
    """A tile's pages, as each part's copy needs them."""
    latent = schedule.look_up(buffers, piece, start + _rows(STATIC.keys, ARCH.latent_copy), STATIC)
    if ARCH.rope_copy == ARCH.latent_copy:
        rope = latent
    else:
        rope = schedule.look_up(buffers, piece, start + _rows(STATIC.keys, ARCH.rope_copy), STATIC)
    return latent, rope


@gluon.jit
def _copy_part(tile, part, piece, start, page, ARCH: gl.constexpr, LAYOUT: gl.constexpr, STATIC: gl.constexpr):
    key, o_channel = start + _rows(STATIC.keys, LAYOUT), _columns(tile.shape[1], LAYOUT)
    ARCH.copy(tile, schedule.cache_pointers(part, piece, key, page, o_channel, STATIC))


@gluon.jit
def _fetch(latent, rope, buffers, piece, start, pages, ARCH: gl.constexpr, STATIC: gl.constexpr):
    """Start copying the tile at `start`. Past the end there is still a group, so that waits count the same."""
    if ARCH.copies_past_end:
        pages = gl.where(piece.end > 0, pages[0], 0), gl.where(piece.end > 0, pages[1], 0)
    if ARCH.copies_past_end or start < piece.end:
        _copy_part(latent, buffers.latent, piece, start, pages[0], ARCH, ARCH.latent_copy, STATIC)
        _copy_part(rope, buffers.rope, piece, start, pages[1], ARCH, ARCH.rope_copy, STATIC)
    ARCH.commit()


@gluon.jit
def _load_query(buffers, piece, FIRST: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr, STATIC: gl.constexpr):
    return schedule.load_query(buffers, piece, _rows(STATIC.rows, LAYOUT), _columns(SIZE, LAYOUT), FIRST, SIZE, STATIC)


@gluon.jit
def attend_piece(buffers, piece, ARCH: gl.constexpr, STATIC: gl.constexpr):
    ROWS: gl.constexpr = STATIC.rows
    KEYS: gl.constexpr = STATIC.keys
    LATENT: gl.constexpr = STATIC.latent
    ROPE: gl.constexpr = STATIC.rope
    STAGES: gl.constexpr = STATIC.stages
    DTYPE: gl.constexpr = buffers.latent.base.dtype.element_ty
    latents = gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, LATENT], ARCH.latent_shared)
    ropes = gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, ROPE], ARCH.rope_shared)

    # Every load that depends on no other starts before the first is waited for.
    first_pages = ()
    for i in gl.static_range(STAGES + 1):
        first_pages += (_look_up(buffers, piece, piece.start + i * KEYS, ARCH, STATIC),)
    q_latent = _load_query(buffers, piece, 0, LATENT, ARCH.latent_copy, STATIC)
    q_rope = _load_query(buffers, piece, LATENT, ROPE, ARCH.rope_copy, STATIC)
    for i in gl.static_range(STAGES):
        _fetch(latents.index(i), ropes.index(i), buffers, piece, piece.start + i * KEYS, first_pages[i], ARCH, STATIC)
    schedule.leave_record(buffers, piece)
    held_latent, held_rope = ARCH.hold(q_latent, ARCH), ARCH.hold(q_rope, ARCH)

    scale = schedule.score_scale(buffers)
    limit = schedule.key_limits(piece, _rows(ROWS, ARCH.scores), STATIC)
    peak = gl.full([ROWS], schedule.NO_PEAK, gl.float32, gl.SliceLayout(1, ARCH.scores))
    mass = gl.zeros([ROWS, KEYS], gl.float32, ARCH.scores)
    acc = gl.zeros([ROWS, LATENT], gl.float32, ARCH.acc)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ARCH.acc)
    stage, pages = 0, first_pages[STAGES]
    for start in range(piece.start, piece.end, KEYS):
        latent, rope, refill = latents.index(stage), ropes.index(stage), start + STAGES * KEYS
        ARCH.wait(STAGES - 1)
        scores = ARCH.score(held_latent, latent, held_rope, rope, gl.zeros_like(mass))
        key = start + _columns(KEYS, ARCH.scores)
        weights, shrink, peak, mass = schedule.softmax_step(scores * scale, key, limit, peak, mass)
        acc = ARCH.accumulate(weights.to(DTYPE), latent, acc * gl.convert_layout(shrink, BY_ROW)[:, None])
        # Loads return in order, so this one goes ahead of the copy, and a whole tile before it is needed.
        next_pages = _look_up(buffers, piece, refill + KEYS, ARCH, STATIC)
        tl.debug_barrier()  # every warp is done with the tile
        _fetch(latent, rope, buffers, piece, refill, pages, ARCH, STATIC)
        stage, pages = gl.where(stage == STAGES - 1, 0, stage + 1), next_pages
    ARCH.wait(0)

    peak, mass = gl.convert_layout(peak, BY_ROW), gl.convert_layout(gl.sum(mass, 1), BY_ROW)
    o_row, o_channel = _rows(ROWS, ARCH.acc), _columns(LATENT, ARCH.acc)
    schedule.finish(buffers, piece, acc, peak, mass, o_row, o_channel, STATIC)
