"""The fused kernel's entry: it finds its sequence, lays out shared memory, and starts the two partitions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.dependent_launch import wait_for_previous_kernel
from .....device.hopper import fence_and_sync
from ...common.places import CHUNK, find_segment
from ...common.pool import is_long, legs_of, starting_row
from ..copies import allocate, new_barriers
from .prepare import prepare
from .scan import scan_sequence
from .shared import Keys, Results, Triangles, Values, new_factors, new_triangle, start_keys, start_values

_KEY_STAGES = gl.constexpr(3)  # A chunk is scanned, one is prepared and one is loaded.
_VALUE_STAGES = gl.constexpr(2)
_PREPARING_REGISTERS = gl.constexpr(152)  # Each thread has 168 on average, which leaves the scan's 176.


@gluon.jit(do_not_specialize=["n_tokens", "span", "has_start", "has_end"])
def gdn_fused_sm90(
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
    Mixers,
    Inverses,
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
    V_FIRST: gl.constexpr,
):
    """Grid: one program for each sequence and value head. Eight warps scan, and four more prepare.

    Q, K, V and O are descriptors by token, and G and Beta are strided. Start and End have a state for each sequence,
    or are the `pool`. The backward's replay has no O, and writes States, Errors and the workspace.
    `shared.py` lists the barriers.
    """
    wait_for_previous_kernel(True)
    hv = gl.program_id(0) % HEADS.HV
    sequence, start, first_chunk, place = find_segment(Segments, gl.program_id(0) // HEADS.HV, n_tokens, span)
    if place < 0:
        return
    ends = Start, End, sequence * HEADS.HV + hv, has_start != 0, has_end != 0
    if pool is not None:
        if not is_long(pool.handover, sequence, True):
            return
        source, has_row = starting_row(Start, pool, sequence)
        ends = source, End, hv, has_row, has_row
    legs = () if pool is None else legs_of(pool, sequence, start, place, span)
    keys = Keys(allocate(Q, _KEY_STAGES), allocate(K, _KEY_STAGES), new_barriers(_KEY_STAGES))
    values = Values(allocate(V, _VALUE_STAGES), new_barriers(_VALUE_STAGES))
    factors, triangles = new_factors(), Triangles(new_triangle(K), new_triangle(K), new_triangle(K))
    result = allocate(Errors if O is None else O)
    results = Results(result, allocate(States) if O is None else result)
    fence_and_sync()
    for chunk in gl.static_range(_KEY_STAGES):
        start_keys(Q, K, keys, start, chunk, hv // (HEADS.HV // HEADS.H))
        if chunk < _VALUE_STAGES:
            start_values(V, values, start, chunk, hv)
    record, gates = first_chunk * HEADS.HV + hv, (G, ALog, DtBias, Beta, Scales, scale)
    tensors, rooms = (Q, K, V, O, States, Errors, Mixers, Inverses), (keys, values, factors, triangles, results)
    gl.warp_specialize(
        [
            (scan_sequence, (tensors, gates, ends, legs, rooms, start, record, HEADS, ACT, V_FIRST)),
            (prepare, (keys, factors, triangles, gl.cdiv(start.left, CHUNK), scale, ACT)),
        ],
        [4],
        [_PREPARING_REGISTERS],
    )
