"""What the Gluon kernels for the gradients share. Each program stays on its SM, and goes through many items.

An item is a chunk of a qk head, or for KDA of a value head.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device.operands import in_every_warp, running_sum
from ..common import records
from ..common.places import CHUNK, Place, find_chunk
from ..common.raw_gradients import through_gate
from ..common.tokens import store_scalars


@gluon.jit
def place_of(Chunks, item, items, n_tokens, HEADS: gl.constexpr):
    """Past the last item no token is left, as in the unused slots that end a packed batch."""
    slot = gl.minimum(item, items - 1) // (HEADS.HV if HEADS.per_channel else HEADS.H)
    batch, first, left = find_chunk(Chunks, slot, n_tokens)
    return Place(batch, first, gl.where(item < items, left, 0))


@gluon.jit
def choose_place(condition, a, b):
    return Place(
        gl.where(condition, a.batch, b.batch),
        gl.where(condition, a.first, b.first),
        gl.where(condition, a.left, b.left),
    )


@gluon.jit
def load_vectors(Scales, record, HEADS: gl.constexpr):
    """A record's four from BETA on, one number for each thread of eight warps."""
    entry = gl.arange(0, 256, gl.BlockedLayout([1], [32], [8], [0]))
    return gl.load(records.vector(Scales, record, records.BETA, HEADS, entry))


@gluon.jit
def vector(vectors, WHICH: gl.constexpr, LAYOUT: gl.constexpr):
    """One of those, from shared memory."""
    return vectors.slice(CHUNK * (WHICH - records.BETA), CHUNK).load(LAYOUT)


@gluon.jit
def _add_both(a, b, c, d):
    return a + c, b + d


@gluon.jit
def row_sums(first, second):
    """Both in one exchange between the warps."""
    return gl.reduce((first, second), 1, _add_both)


@gluon.jit
def store_gate_gradient(DG, Sums, head, raw_gate, from_here, to_all, HEADS: gl.constexpr, ACT: gl.constexpr):
    """GDN's. A gate gets `to_all`, and `from_here` of its own token and of every later one."""
    from_here, o_token = gl.convert_layout(from_here, in_every_warp(8)), gl.arange(0, CHUNK, in_every_warp(8))
    dg = to_all + gl.sum(from_here, 0) - (running_sum(from_here) - from_here)
    store_scalars(DG, head.at, head.hv, through_gate(Sums, head.record, 0, raw_gate, dg, HEADS, ACT), o_token)
