"""The fused kernels' entries. Each finds its segment, lays out shared memory, and starts the partitions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.dependent_launch import outlast_previous_kernel, wait_unless_joining
from .....device.hopper import fence_and_sync
from ...common.places import CHUNK, EVERY_SEGMENT, ONLY_LEADS, Segment, find_segment, is_lead
from ...common.pool import is_long, legs_of, starting_row
from ...common.states import State
from ..copies import HEAD
from .feed import feed
from .prepare import prepare
from .scan import scan_segment
from .shared import new_prepared, new_raw, new_values
from .summary import summarise_segment

_FEEDING_REGISTERS = gl.constexpr(24)  # For each thread, as are the preparation's REGISTERS. The scan gets the rest.


@gluon.jit(do_not_specialize=["n_tokens", "span", "has_start", "has_end", "takes", "joins"])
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
    SegmentStarts,
    End,
    pool,
    Segments,
    n_tokens,
    span,
    has_start,
    has_end,
    takes,
    joins,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
    BV: gl.constexpr,
    V_FIRST: gl.constexpr,
    REVERSE: gl.constexpr,
    GAIN: gl.constexpr,
    REGISTERS: gl.constexpr,
):
    """Grid: one program for each segment, value head and BV rows of the state. A warp scans 16 rows, and four prepare.

    Q, K, V, O and KDA's G are descriptors by token, and Beta and GDN's G are strided. The states, the `pool` and GAIN
    are as in the portable `scan`, and `takes` and `joins` as in `Scan`. The backward's replay has no Q or O, and writes
    States and Errors. In reverse, V is dO and O is dV, and it writes States and Scales. `shared.py` lists the barriers.
    """
    wait_unless_joining(joins)
    BLOCKS: gl.constexpr = (HEADS.padded_value_size + BV - 1) // BV
    index, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * BV
    hv = index % HEADS.HV
    sequence, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    leads = takes == ONLY_LEADS
    if (place < 0) | ((takes != EVERY_SEGMENT) & (is_lead(at, place, span, REVERSE) != leads)):
        outlast_previous_kernel(joins)
        return
    segment, own = (
        Segment(at, first_chunk, gl.minimum(gl.cdiv(at.left, CHUNK), span), hv, row),
        sequence * HEADS.HV + hv,
    )
    start = State(Start, own, has_start != 0)
    resumed = State(SegmentStarts, index, ((place > 0) | (at.left > span * CHUNK)) & ~leads)
    onward = State(SegmentStarts, index - HEADS.HV if REVERSE else index + HEADS.HV, leads)
    end = State(End, own, (place == 0 if REVERSE else at.left <= span * CHUNK) & (has_end != 0))
    if pool is not None:
        if not is_long(pool.handover, sequence, True):
            outlast_previous_kernel(joins)
            return
        source, has_row = starting_row(Start, pool, sequence)
        start = State(source, hv, has_row)
    legs = () if pool is None else legs_of(pool, sequence, at, place, span)
    raw, prepared, values = new_raw(Q, K, G, HEADS), new_prepared(Q, K, HEADS), new_values(V, Errors, HEADS)
    fence_and_sync()
    gates, copied = (G, ALog, DtBias, Beta), (Q, K, V, G, O, Errors)
    states = resumed, start, onward, end
    gl.warp_specialize(
        [
            (scan_segment, (States, states, legs, prepared, values, segment, REVERSE, V_FIRST, HEADS, GAIN)),
            (prepare, (gates, Scales, raw, prepared, values, segment, scale, REVERSE, HEADS, ACT)),
            (feed, (copied, Scales, raw, prepared, values, segment, REVERSE, HEADS)),
        ],
        [4, 1],
        [REGISTERS, _FEEDING_REGISTERS],
    )
    outlast_previous_kernel(joins)


@gluon.jit(do_not_specialize=["n_tokens", "span", "ends_from", "skips_leads", "joins"])
def fused_summarise_sm90(
    Q,
    K,
    V,
    G,
    ALog,
    DtBias,
    Beta,
    Offsets,
    Maps,
    Segments,
    n_tokens,
    span,
    ends_from,
    skips_leads,
    joins,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
    REGISTERS: gl.constexpr,
):
    """Grid: one program for each segment, value head and 128 values. Eight warps walk, and four prepare.

    The inputs are those of `fused_scan_sm90`, and the rest those of the portable `summarise`. `shared.py` lists the
    barriers.
    """
    wait_unless_joining(joins)
    BLOCKS: gl.constexpr = (HEADS.padded_value_size + HEAD - 1) // HEAD
    index, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * HEAD
    _, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    ends = place == 0 if Maps is None else at.left <= span * CHUNK
    if (place < 0) | (ends & (place < ends_from)) | (is_lead(at, place, span, Maps is None) & (skips_leads != 0)):
        outlast_previous_kernel(joins)
        return
    segment = Segment(at, first_chunk, gl.minimum(gl.cdiv(at.left, CHUNK), span), index % HEADS.HV, row)
    raw, prepared, values = new_raw(Q, K, G, HEADS), new_prepared(Q, K, HEADS), new_values(V, None, HEADS)
    fence_and_sync()
    gates, copied = (G, ALog, DtBias, Beta), (Q, K, V, G, None, None)
    REVERSE: gl.constexpr = True
    gl.warp_specialize(
        [
            (summarise_segment, (Offsets, Maps, index, prepared, values, segment, HEADS)),
            (prepare, (gates, None, raw, prepared, values, segment, scale, REVERSE, HEADS, ACT)),
            (feed, (copied, None, raw, prepared, values, segment, REVERSE, HEADS)),
        ],
        [4, 1],
        [REGISTERS, _FEEDING_REGISTERS],
    )
    outlast_previous_kernel(joins)
