"""Hopper's MLA kernel with gfx950's options, so that the branches of the shared logic that only gfx950 takes do run."""

from fla_bundle.native.mla.arguments import SIZES, Sizes
from fla_bundle.native.mla.kernels import schedule
from fla_bundle.native.mla.kernels.gluon_kernel import attend_piece
from fla_bundle.native.mla.kernels.sm90 import _architecture
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _like_gfx950(architecture, warps):
    architecture.latent_copy = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [warps, 1], [1, 0]))
    architecture.copies_past_end = gl.constexpr(True)
    return architecture


@gluon.jit(do_not_specialize=SIZES)
def attend_like_gfx950(buffers, sequences, tokens, capacity, table_stride, splits, pages, clears, STATIC: gl.constexpr):
    ARCH: gl.constexpr = _like_gfx950(_architecture(STATIC.rows, STATIC.keys, gl.num_warps()), gl.num_warps())
    o_sequence = gl.arange(0, 64, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))
    sizes = Sizes(sequences, tokens, capacity, table_stride, splits, pages, clears)
    schedule.run_pieces(buffers, sizes, o_sequence, attend_piece, ARCH, STATIC)
