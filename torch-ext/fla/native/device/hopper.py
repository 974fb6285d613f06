"""Layouts, and filling shared memory and handing it over, in Gluon kernels for Hopper."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..runtime.compat import gluon_copies

tma_load, tma_store, cp_async = gluon_copies()
MATRIX = gl.constexpr(gl.NVMMASharedLayout(128, 16))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def in_every_warp(warps):
    """A layout of 64 numbers whose sums need no barrier."""
    return gl.BlockedLayout([2], [32], [warps], [0])


@gluon.jit
def to_shared(x):
    """`x` in shared memory, which is free again after its last use."""
    return gl.allocate_shared_memory(x.dtype, x.shape, MATRIX, x)


@gluon.jit
def fence_and_sync():
    """Lets the tensor cores and TMA see what the threads have stored, or overwrite what they have read."""
    fence_async_shared()
    tl.debug_barrier()


@gluon.constexpr_function
def _barrier_assembly(how, threads):
    return f"barrier.{how} $1, {threads}; mov.b32 $0, 0;"


@gluon.jit
def named_barrier(HOW: gl.constexpr, barrier, THREADS: gl.constexpr = 384):
    """Of two partitions with THREADS in all, one's threads "arrive" and go on, and the other's "sync" and wait.

    Triton itself uses the barriers up to 2. Nobody may arrive at one again before its sync.
    """
    number = gl.to_tensor(barrier)
    gl.inline_asm_elementwise(_barrier_assembly(HOW, THREADS), "=r,r,~{memory}", [number], gl.int32, False, 1)
