"""gfx950 (CDNA4): loads straight into local memory, then 16×16×32 MFMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout, cdna4

from ..arguments import SIZES, Sizes
from . import schedule
from .gluon_kernel import Architecture, attend_piece


@gluon.jit
def _copy(tile, pointers):
    # Not a buffer load, whose 32-bit offsets cannot span a large cache.
    cdna4.async_copy.global_load_to_shared(tile, pointers)


@gluon.jit
def _commit():
    cdna4.async_copy.commit_group()


@gluon.jit
def _wait(PENDING: gl.constexpr):
    cdna4.async_copy.wait_group(PENDING)


@gluon.jit
def _mfma(a, tile, acc):
    # A plain load would wait for the copies into the ring's other tiles too.
    b = cdna4.async_copy.load_shared_relaxed(tile, gl.DotOperandLayout(1, acc.type.layout, 8))
    return cdna4.mfma(gl.convert_layout(a, gl.DotOperandLayout(0, acc.type.layout, 8)), b, acc)


@gluon.jit
def _place_query(q, ARCH: gl.constexpr):
    return gl.convert_layout(q, gl.DotOperandLayout(0, ARCH.scores, 8))


@gluon.jit
def _score(q_latent, latent, q_rope, rope, zeros):
    return _mfma(q_latent, latent.permute((1, 0)), _mfma(q_rope, rope.permute((1, 0)), zeros))


@gluon.constexpr_function
def _architecture(warps):
    mfma = AMDMFMALayout(version=4, instr_shape=[16, 16, 32], transposed=True, warps_per_cta=[1, warps])
    # One load of a wave fills 1 KiB of local memory in a row: the latent part of one key, or the RoPE part of eight.
    return Architecture(
        query=gl.BlockedLayout([1, 8], [8, 8], [warps, 1], [1, 0]),
        latent_copy=gl.BlockedLayout([1, 8], [1, 64], [warps, 1], [1, 0]),
        rope_copy=gl.BlockedLayout([1, 8], [8, 8], [warps, 1], [1, 0]),
        latent_shared=gl.SwizzledSharedLayout(8, 1, 16, [1, 0]),
        rope_shared=gl.SwizzledSharedLayout(8, 2, 8, [1, 0]),
        scores=mfma,
        acc=mfma,
        copies_past_end=True,
        copy=_copy,
        commit=_commit,
        wait=_wait,
        place_query=_place_query,
        score=_score,
        accumulate=_mfma,
    )


@gluon.jit(do_not_specialize=SIZES)
def attend_gfx950(buffers, sequences, tokens, capacity, table_stride, splits, pages, clears, STATIC: gl.constexpr):
    """Grid: (programs, lanes, kv_heads), among which `schedule.run_pieces` deals out the work.

    `arguments.py` gives the shape of each of the `buffers`. A barrier of all threads frees each stage of the ring.
    """
    ARCH: gl.constexpr = _architecture(gl.num_warps())
    o_sequence = gl.arange(0, 64, gl.BlockedLayout([1], [64], [gl.num_warps()], [0]))
    sizes = Sizes(sequences, tokens, capacity, table_stride, splits, pages, clears)
    schedule.run_pieces(buffers, sizes, o_sequence, attend_piece, ARCH, STATIC)
