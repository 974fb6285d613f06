"""Dealing out the work on the device, and the steps round the inner loop. The Triton and Gluon kernels both call these.

Lay the tasks (see `splits.py`) end to end, each `steps` long: one step for each tile of its context, after one that
stands for the cost of starting it. Of `total` steps, program p of `active` takes those from `p * total / active` on.
That is rounded up, so that the step with no tile comes on top of an equal share. With explicit splits a task has that
many steps, and each program takes one. A program's share of a task is a *piece*.

A piece that is a whole task writes the result. Any other writes its own softmax-weighted mean and LSE to a slot of the
workspace, with a record for `combine.py`. Slot p is for the piece with which program p starts, slot `programs + p` for
a later one; so a task's pieces are in the slot of its first, and then in those of the programs that follow.

An index that is out of range is never followed. A bad length or page makes its sequence's result NaN, and bad bounds
make every result NaN, since the sequences may then overlap.

No function here makes a tensor from nothing, because Gluon would need its layout: callers pass the offsets in.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...device.dependent_launch import wait_for_previous_kernel
from ...runtime import compat
from . import fp8

# A record's fields. PIECES is 0 in a slot that this call has not used.
PIECES, RANK, FIRST_PROGRAM, FIRST_SLOT, FIRST_ROW, ROWS = map(tl.constexpr, range(6))
RECORD = tl.constexpr(8)
OVERHEAD = tl.constexpr(1)  # the steps that starting a task stands for; at least 1, so that an empty one is run too
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
# Not -inf, so that a row that has seen no key yet subtracts it without making NaN.
NO_PEAK = tl.constexpr(-3e38)
# The largest weight in float16, in which a long context's small ones would otherwise be lost.
HALF_WEIGHT = tl.constexpr(2.0**15)
_INTERPRETED = tl.constexpr(compat.is_interpreting())


class Piece(NamedTuple):
    table: Any  # the sequence's row of the block table
    first_row: Any  # counted over all tokens: row r is head `r % group` of token `r // group`
    rows: Any
    start: Any  # the keys start:end
    end: Any
    lead: Any  # under a causal mask, token t sees the keys before t + lead
    slot: Any  # -1 for a whole task
    pages: Any  # in the cache; 0 if the sequence's length is out of range, so that no page is valid
    task_rows: Any  # `rows` is less while the earlier tokens' rows are done again
    dealt: Any  # its task's first step and number of steps; `program`, `total` and `active`


@triton.jit
def _read_sequence(buffers, sequence, sizes):
    cu, used, exists = buffers.cu_seqlens_q, buffers.seqused_k, sequence < sizes.sequences
    first = tl.load(cu.base + sequence * cu.strides[0], exists, 0)
    last = tl.load(cu.base + (sequence + 1) * cu.strides[0], exists, 0)
    return first, last, tl.load(used.base + sequence * used.strides[0], exists, 0)


@triton.jit
def _measure(read, sizes, STATIC: tl.constexpr):
    """Of a sequence, or a tensor of them: its query tokens first:last, its length, its tasks, and the steps of each.

    A length that is out of range counts as 1, with which a piece looks up one page and finds it invalid."""
    first, last, length = read[0].to(tl.int32), read[1].to(tl.int32), read[2]
    length = tl.where((length < 0) | (length > sizes.capacity), 1, length).to(tl.int32)
    tasks = tl.cdiv((last - first) * STATIC.group, STATIC.rows)
    if tl.num_programs(1) > 1:  # every instruction up to the first copy delays the whole call
        tasks = tl.cdiv(tasks, tl.num_programs(1))
    steps = tl.where(sizes.splits > 0, sizes.splits, tl.cdiv(length, STATIC.keys) + OVERHEAD)
    return first, last, length, tasks, steps


@triton.jit
def _costs(buffers, o_sequence, sizes, STATIC: tl.constexpr):
    """Each sequence's steps, or -1 if its bounds decrease or lie outside the tokens."""
    read = _read_sequence(buffers, o_sequence, sizes)
    _, _, _, tasks, steps = _measure(read, sizes, STATIC)
    return tl.where((read[0] < 0) | (read[1] < read[0]) | (read[1] > sizes.tokens), -1, tasks * steps)


@triton.jit
def _fill_unowned(buffers, sizes, start, end, is_valid, o_element, STATIC: tl.constexpr):
    """Writes the rows of the tokens outside start:end, which no piece will. All programs of a KV head share them."""
    results, BLOCK = buffers.results, o_element.shape[0]
    start, covered = tl.where(is_valid, start, 0).to(tl.int32), tl.where(is_valid, end - start, 0).to(tl.int32)
    me = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for outside in range(me, (sizes.tokens - covered) * STATIC.group, tl.num_programs(0) * tl.num_programs(1)):
        row = tl.where(outside < start * STATIC.group, outside, outside + covered * STATIC.group)
        store_lse(results, row, tl.where(is_valid, float("-inf"), float("nan")), True, STATIC)
        value, writes = tl.where(is_valid, 0.0, float("nan")), (sizes.clears != 0) | ~is_valid
        for channel in range(0, STATIC.latent, BLOCK):
            store_result(results, row, channel + o_element, value, writes, STATIC)


@triton.jit
def _passed(costs, step):
    """How many of some sequences end by `step`, and their steps."""
    behind = tl.cumsum(costs, 0) <= step
    return tl.sum(behind.to(tl.int32)), tl.sum(tl.where(behind, costs, 0))


@triton.jit
def _share(index, total, parts):
    """index * total / parts, rounded up. The usual way to write that spills more."""
    return total - (tl.cast(parts - index, tl.int64) * total // parts).to(tl.int32)


@triton.jit
def _owner(step, total, active):
    return (tl.cast(step, tl.int64) * active // total).to(tl.int32)


@triton.jit
def first_slot(lane, slots):
    """Where a lane's slots begin, for this KV head."""
    return (tl.program_id(2) * tl.num_programs(1) + lane) * slots


@triton.jit
def _program_and_lane():
    """In the order of launch, a program's lanes, which read the same tiles, are neighbours."""
    program, lane, lanes = tl.program_id(0), 0, tl.num_programs(1)
    if lanes > 1:
        index = tl.program_id(1) * tl.num_programs(0) + program
        program, lane = index // lanes, index % lanes
    return program, lane


@triton.jit
def run_pieces(buffers, sizes, o_sequence, attend: tl.constexpr, ARCH: tl.constexpr, STATIC: tl.constexpr):
    """Call `attend(buffers, piece, ARCH, STATIC)` for each of our pieces. Grid: (programs, lanes, kv_heads).

    It returns what `finish` does. A draft token's slot may hold NaN, which a weight of zero does not keep from the
    tokens before it. Their rows are then done again without the last token's key, as often as it takes.
    """
    sequences, splits = sizes.sequences, sizes.splits
    program, lane = _program_and_lane()
    programs = tl.num_programs(0)
    slots = first_slot(lane, tl.where(splits > 0, programs, 2 * programs))
    records = buffers.results.records + slots * RECORD
    wait_for_previous_kernel(STATIC.overlap)
    if splits != 1:
        tl.store(records + program * RECORD + PIECES, 0)
    if splits == 0:
        tl.store(records + (programs + program) * RECORD + PIECES, 0)

    BLOCK: tl.constexpr = o_sequence.shape[0]
    cu = buffers.cu_seqlens_q
    first_token, end_token = tl.load(cu.base), tl.load(cu.base + sequences * cu.strides[0])
    first_costs = _costs(buffers, o_sequence, sizes, STATIC)
    total, least = tl.sum(first_costs), tl.min(first_costs)
    for block in range(BLOCK, sequences, BLOCK):
        later_costs = _costs(buffers, block + o_sequence, sizes, STATIC)
        total, least = total + tl.sum(later_costs), tl.minimum(least, tl.min(later_costs))
    total = tl.where(least < 0, 0, total)
    if (least < 0) | (end_token - first_token != sizes.tokens):
        _fill_unowned(buffers, sizes, first_token, end_token, least >= 0, o_sequence, STATIC)
    active = tl.maximum(tl.minimum(programs, tl.where(splits > 0, total, total // (OVERHEAD + 1))), 1)
    begin, stop = _share(program, total, active), tl.minimum(_share(program + 1, total, active), total)

    # Skip the sequences that end by `begin`. `origin` is the first step of `sequence`.
    sequence, origin, block = 0, 0, 0  # from any other start, Triton 3.9 loses the cache's alignment
    while (sequence == block) & (block < sequences):
        costs = first_costs
        if block > 0:
            costs = _costs(buffers, block + o_sequence, sizes, STATIC)
        more, steps_in_them = _passed(costs, begin - origin)
        sequence, origin, block = sequence + more, origin + steps_in_them, block + BLOCK

    step, left_off = begin, 0  # the task's last tokens, whose rows are done
    # Hoisting out of this loop costs the inner one its registers. The interpreter takes a `condition` for always true.
    while step < stop if _INTERPRETED else tl.condition(step < stop, disable_licm=True):
        read = _read_sequence(buffers, sequence, sizes)
        first, last, length, tasks, steps = _measure(read, sizes, STATIC)
        if tasks > 0:
            task = (step - origin) // steps
            task_origin = origin + task * steps
            low, high = step - task_origin, tl.minimum(stop - task_origin, steps)
            first_row = first * STATIC.group + (task * tl.num_programs(1) + lane) * STATIC.rows
            rows = tl.minimum(last * STATIC.group - first_row, STATIC.rows)
            slot = tl.where(
                high - low == steps, -1, tl.where(step == begin, slots + program, slots + programs + program)
            )
            if splits > 0:
                tiles = tl.cdiv(length, STATIC.keys)
                start, end = _share(low, tiles, splits), _share(high, tiles, splits)
            else:
                start, end = tl.maximum(low - OVERHEAD, 0), tl.maximum(high - OVERHEAD, 0)
            again = False
            if rows > 0:
                table = buffers.table.base + tl.cast(sequence, tl.int64) * sizes.table_stride
                last_token, lead = (first_row + rows - 1) // STATIC.group - left_off, length - last + 1
                end, is_cut = tl.minimum(end * STATIC.keys, length), length != read[2]
                if STATIC.causal:
                    end = tl.where(is_cut, end, tl.maximum(tl.minimum(end, last_token + lead), 0))
                piece = Piece(
                    table,
                    first_row,
                    tl.minimum(rows, (last_token + 1) * STATIC.group - first_row),
                    start * STATIC.keys,
                    end,
                    lead,
                    slot,
                    tl.where(is_cut, 0, sizes.pages),
                    rows,
                    (task_origin, steps, program, total, active),
                )
                again = attend(buffers, piece, ARCH, STATIC)
            left_off = tl.where(again, left_off + 1, 0)
            step = tl.where(again, step, task_origin + high)
        if step == origin + tasks * steps:
            sequence += 1
            origin = step


@triton.jit
def leave_record(buffers, piece):
    """For the merge. A kernel calls this once for each piece, while it waits for memory."""
    if piece.slot >= 0:
        task_origin, steps, program, total, active = piece.dealt
        record, leader = buffers.results.records + piece.slot * RECORD, _owner(task_origin, total, active)
        tl.store(record + PIECES, _owner(task_origin + steps - 1, total, active) - leader + 1)
        tl.store(record + RANK, program - leader)
        tl.store(record + FIRST_PROGRAM, leader)
        tl.store(record + FIRST_SLOT, leader + tl.num_programs(0) * (_share(leader, total, active) < task_origin))
        tl.store(record + FIRST_ROW, piece.first_row)
        tl.store(record + ROWS, piece.task_rows)


@triton.jit
def token_and_head(row, STATIC: tl.constexpr):
    return (row // STATIC.group).to(tl.int64), (tl.program_id(2) * STATIC.group + row % STATIC.group).to(tl.int64)


@triton.jit
def load_query(buffers, piece, o_row, o_channel, FIRST: tl.constexpr, SIZE: tl.constexpr, STATIC: tl.constexpr):
    """The piece's rows of q, channels FIRST:FIRST + SIZE, padded with zeros."""
    q = buffers.q
    token, head = token_and_head(piece.first_row + o_row, STATIC)
    p_row = q.base + token * q.strides[0] + head * q.strides[1]
    mask = (o_row < piece.rows)[:, None] & (o_channel < SIZE)[None, :]
    return tl.load(p_row[:, None] + (FIRST + o_channel).to(tl.int64)[None, :] * q.strides[2], mask, 0.0)


@triton.jit
def _clamp(key, piece):
    """A slot past the end may hold NaN and is never read: the last key stands in for it."""
    return tl.minimum(key, tl.maximum(piece.end - 1, 0)).to(tl.uint32)


@triton.jit
def look_up(buffers, piece, key, STATIC: tl.constexpr):
    """The keys' pages."""
    key = _clamp(key, piece)
    column = key // STATIC.page_size if STATIC.page_size else key * 0
    return tl.load(piece.table + column.to(tl.int64) * buffers.table.strides[0])


@triton.jit
def is_outside(piece, page):
    """Without its sign, a negative page is higher than any real one."""
    unsigned = page.to(tl.uint64 if page.dtype.primitive_bitwidth == 64 else tl.uint32, bitcast=True)
    return unsigned >= piece.pages.to(tl.uint32)


@triton.jit
def cache_pointers(part, piece, key, page, o_channel, STATIC: tl.constexpr):
    """[keys, channels] of the cache's latent or RoPE part. The first page stands in for one that is out of range."""
    page = tl.where(is_outside(piece, page), 0, page)
    key = _clamp(key, piece)
    offset = key % STATIC.page_size if STATIC.page_size else key
    p_key = part.base + tl.program_id(2).to(tl.int64) * part.strides[2]
    p_key += page.to(tl.int64) * part.strides[0] + offset.to(tl.int64) * part.strides[1]
    return p_key[:, None] + o_channel.to(tl.int64)[None, :] * part.strides[3]


@triton.jit
def score_scale(buffers):
    """What turns a dot product into an exponent of 2."""
    scale = buffers.scale * LOG2_E
    if buffers.q_descale is not None:
        scale *= tl.load(buffers.q_descale)
    if buffers.kv_descale is not None:
        scale *= tl.load(buffers.kv_descale)
    return scale


@triton.jit
def key_limits(piece, o_row, STATIC: tl.constexpr):
    """For each row, the first key that it does not see in this piece."""
    limit = piece.end + o_row * 0
    if STATIC.causal:
        limit = tl.minimum(limit, (piece.first_row + o_row) // STATIC.group + piece.lead)
    return limit


@triton.jit
def masked(scores, key, limit):
    return tl.where(key[None, :] < limit[:, None], scores, float("-inf"))


@triton.jit
def softmax_step(scores, peak, HEADROOM: tl.constexpr = 0):
    """One tile of the online softmax: its weights, the factor for all earlier ones, and the new peak.

    With HEADROOM, a peak that is passed is set so much too high, and is then seldom passed again.
    """
    top = tl.max(scores, 1)
    new_peak = tl.where(top > peak, top + HEADROOM, peak) if HEADROOM else tl.maximum(peak, top)
    return tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak), new_peak


@triton.jit
def round_weights(weights, DTYPE: tl.constexpr):
    return (weights * HALF_WEIGHT if DTYPE == tl.float16 else weights).to(DTYPE)  # noqa: SIM300


@triton.jit
def divisor(mass):
    """The mass is 0 where a row has seen no key."""
    return tl.where(mass == 0, 1.0, mass)


@triton.jit
def log_sum(peak, mass):
    return tl.where(mass == 0, float("-inf"), peak + tl.log2(divisor(mass)))


@triton.jit
def store_result(results, row, channel, mean, mask, STATIC: tl.constexpr):
    token, head = token_and_head(row, STATIC)
    out = results.out
    if results.out_scale is not None:
        mean /= tl.load(results.out_scale)
    if out.base.dtype.element_ty.is_int():
        mean = fp8.to_bytes(mean, out.base.dtype.element_ty)
    p_row = out.base + token * out.strides[0] + head * out.strides[1]
    tl.store(p_row + channel.to(tl.int64) * out.strides[2], mean, mask & (channel < STATIC.latent))


@triton.jit
def store_lse(results, row, lse, mask, STATIC: tl.constexpr):
    token, head = token_and_head(row, STATIC)
    tl.store(results.lse + token * (tl.num_programs(2) * STATIC.group) + head, lse * LN_2, mask)


@triton.jit
def finish(buffers, piece, acc, peak, mass, is_bad, o_row, o_channel, DTYPE: tl.constexpr, STATIC: tl.constexpr):
    """Write the piece's result. `mass` has been summed by now, and `is_bad` says which threads met a bad page.

    Returns whether a later token's key may have brought NaN to an earlier token's rows."""
    again = False
    if STATIC.causal:
        if piece.first_row // STATIC.group < (piece.first_row + piece.rows - 1) // STATIC.group:
            again = tl.sum(mass) * 0.0 != 0  # The last token sees every key, so their NaN is in its mass.
    is_spoilt = (piece.start < piece.end) & (tl.max(is_bad.to(tl.int32)) > 0)
    mass = tl.where(is_spoilt, float("nan"), mass)
    results, m_row = buffers.results, o_row < piece.rows
    factor = (1 / HALF_WEIGHT if DTYPE == tl.float16 else 1) / divisor(mass)  # noqa: SIM300
    if buffers.kv_descale is not None:
        factor *= tl.load(buffers.kv_descale)
    mean, lse = acc * factor[:, None], log_sum(peak, mass)
    if piece.slot < 0:
        row = piece.first_row + o_row
        store_result(results, row[:, None], o_channel[None, :], mean, m_row[:, None], STATIC)
        store_lse(results, row, lse, m_row, STATIC)
    else:
        p_part = results.parts + piece.slot.to(tl.int64) * (STATIC.rows * STATIC.latent_width)
        p_mean = p_part + o_row[:, None] * STATIC.latent_width + o_channel[None, :]
        # The cache streams through L2, and would push an early piece out before the merge reads it and drops it.
        # An FP8 cache has twice the programs, and a task in over 256 pieces is not dropped.
        KEEP: tl.constexpr = STATIC.overlap and buffers.latent.base.dtype.element_ty.primitive_bitwidth > 8
        tl.store(p_mean, mean, m_row[:, None], eviction_policy="evict_last" if KEEP else "")
        tl.store(results.part_lse + piece.slot.to(tl.int64) * STATIC.rows + o_row, lse, m_row)
    return again
