"""What NVIDIA's kernels share: `cp.async` into swizzled tiles, and on Hopper the layouts of `wgmma`.

A `wgmma` has 64 rows. With fewer query rows than that, both products are taken transposed, so that keys and channels
fill them; the layouts that the shared logic sees are then the transposes of the accumulators', which costs nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...device.operands import MATRIX, cp_async, doublings, to_shared
from .gluon_kernel import Architecture


@gluon.jit
def _copy(tile, pointers):
    cp_async(tile, pointers, cache_modifier=".cg")


@gluon.jit
def _commit():
    async_copy.commit_group()


@gluon.jit
def _wait(PENDING: gl.constexpr):
    async_copy.wait_group(PENDING)


@gluon.jit
def _place_query(q, ARCH: gl.constexpr):
    return to_shared(q)


@gluon.jit
def every_warp():
    """Offsets of sequences. Each warp holds them all, so that their sums need no barrier."""
    return gl.arange(0, 128, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def relabel(x, LAYOUT: gl.constexpr):
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.constexpr_function
def accumulator(warps_down, warps_across, columns):
    return gl.NVMMADistributedLayout([3, 0], [warps_down, warps_across], [16, columns // warps_across, 16])


@gluon.constexpr_function
def transposed_accumulator(warps_down, warps_across, rows, columns):
    """`accumulator` of [rows, columns], written out as bases with the two dimensions swapped."""
    height, width = 16 * warps_down, columns // warps_across
    registers = [[1, 0], [0, 8]] + [[i, 0] for i in doublings(8, width)] + [[0, i] for i in doublings(height, rows)]
    lanes = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    warps = [[0, i] for i in doublings(16, height)] + [[i, 0] for i in doublings(width, columns)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [columns, rows])


@gluon.constexpr_function
def architecture(warps, **fields):
    """`fields` complete, or replace, those for a cache of 16 bits."""
    # A warp copies 128 bytes of four keys at a time, so that each thread looks up few pages.
    copy = gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])
    layouts = {"query": copy, "latent_copy": copy, "rope_copy": copy, "latent_shared": MATRIX, "rope_shared": MATRIX}
    steps = {"copies_past_end": False, "copy": _copy, "commit": _commit, "wait": _wait, "place_query": _place_query}
    return Architecture(**layouts | steps | fields)
