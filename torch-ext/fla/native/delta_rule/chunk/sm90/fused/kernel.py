"""The fused kernel's entry: it finds its sequence, lays out shared memory, and starts the partitions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.dependent_launch import wait_for_previous_kernel
from .....device.hopper import fence_and_sync
from ...common.places import CHUNK, Segment, find_segment
from ...common.pool import is_long, legs_of, starting_row
from .feed import feed
from .prepare import prepare
from .scan import scan
from .shared import new_prepared, new_raw, new_values


@gluon.jit
def _outlast_previous_kernel(JOINS: gl.constexpr):
    """One program is enough for that. If each waited, it would keep its SM from the next."""
    if JOINS:
        if gl.program_id(0) == gl.num_programs(0) - 1:
            wait_for_previous_kernel(True)


@gluon.jit(do_not_specialize=["n_tokens", "span", "has_start", "has_end"])
def fused_scan_sm90(
    Q,
    K,
    V,
    G,
    ALog,
    DtBias,
    Beta,
    O,
    States,
    Errors,
    Scales,
    Start,
    End,
    pool,
    Segments,
    n_tokens,
    span,
    has_start,
    has_end,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
    BV: gl.constexpr,
    V_FIRST: gl.constexpr,
    REVERSE: gl.constexpr,
    JOINS: gl.constexpr,
    REGISTERS: gl.constexpr,
):
    """Grid: one program for each sequence, value head and BV rows of the state. A warp scans 16 rows, and four prepare.

    Q, K, V, O and KDA's G are descriptors by token, and Beta and GDN's G are strided. Start and End have a state for
    each sequence, or are the `pool`. The backward's replay has no Q or O, and writes States and Errors. In reverse, V is
    dO and O is dV, and it writes States and Scales. JOINS is as in the portable `scan`. `shared.py` lists the barriers.
    """
    wait_for_previous_kernel(not JOINS)
    BLOCKS: gl.constexpr = HEADS.padded_value_size // BV
    index, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * BV
    hv = index % HEADS.HV
    sequence, start, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    if place < 0:
        _outlast_previous_kernel(JOINS)
        return
    segment = Segment(start, first_chunk, gl.cdiv(start.left, CHUNK), hv, row)
    ends = Start, End, sequence * HEADS.HV + hv, has_start != 0, has_end != 0
    if pool is not None:
        if not is_long(pool.handover, sequence, True):
            _outlast_previous_kernel(JOINS)
            return
        source, has_row = starting_row(Start, pool, sequence)
        ends = source, End, hv, has_row, has_row
    legs = () if pool is None else legs_of(pool, sequence, start, place, span)
    raw, prepared, values = new_raw(Q, K, G, HEADS), new_prepared(Q, K, HEADS), new_values(V, Errors, HEADS)
    fence_and_sync()
    gates, copied = (G, ALog, DtBias, Beta), (Q, K, V, G, O, Errors)
    gl.warp_specialize(
        [
            (scan, (States, ends, legs, prepared, values, segment, REVERSE, V_FIRST, HEADS)),
            (prepare, (gates, Scales, raw, prepared, values, segment, scale, REVERSE, HEADS, ACT)),
            (feed, (copied, raw, values, segment, REVERSE, HEADS)),
        ],
        [4, 1],
        [REGISTERS, 24],
    )
    _outlast_previous_kernel(JOINS)
