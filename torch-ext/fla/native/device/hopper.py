"""What only Hopper's Gluon kernels need: its products, its copy engine, and handing shared memory over to them."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from ..runtime.compat import gluon_copies

tma_load, tma_store, _ = gluon_copies()


@gluon.jit
def product(a, b, LAYOUT: gl.constexpr, is_async: gl.constexpr = False):
    zeros = gl.full([a.shape[0], b.shape[1]], 0, gl.float32, LAYOUT)
    return warpgroup_mma(a, b, zeros, use_acc=False, is_async=is_async)


@gluon.jit
def fence_and_sync():
    """Lets the tensor cores and TMA see what the threads have stored, or overwrite what they have read."""
    fence_async_shared()
    tl.debug_barrier()


@gluon.constexpr_function
def _barrier_assembly(how, threads):
    return f"barrier.{how}.aligned $1, {threads}; mov.b32 $0, 0;"


@gluon.jit
def named_barrier(HOW: gl.constexpr, barrier, THREADS: gl.constexpr = 384):
    """Of two partitions with THREADS in all, one's threads "arrive" and go on, and the other's "sync" and wait.

    Triton itself uses the barriers up to 2. Nobody may arrive at one again before its sync.
    """
    number = gl.to_tensor(barrier)
    gl.inline_asm_elementwise(_barrier_assembly(HOW, THREADS), "=r,r,~{memory}", [number], gl.int32, False, 1)


@gluon.constexpr_function
def of_product(rows, columns):
    """Of a `wgmma`'s result, with 16 rows for each warp."""
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, 1], [16, columns, 16])
