"""Merging the pieces of each task that was split:

    lse = log Σ exp(lse_i)        out = Σ exp(lse_i - lse) out_i

A task in n pieces is merged by the programs of its n slots, each taking 1/n of the output. So all programs read as
much, whether one context was cut in a hundred or a hundred in two. The order of each sum is fixed: results repeat.
"""

import triton
import triton.language as tl

from ...device.dependent_launch import wait_for_previous_kernel
from . import schedule
from .schedule import NO_PEAK, RECORD, ROWS


@triton.jit
def _discard(p_line, mask):
    """Drops lines of 128 bytes from an NVIDIA card's L2, which would otherwise write them to memory for nothing."""
    ASSEMBLY: tl.constexpr = "{ .reg .pred p; setp.ne.s64 p, $1, 0; @p discard.global.L2 [$1], 128; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(ASSEMBLY, "=r,l", [tl.where(mask, p_line.to(tl.int64), 0)], tl.int32, False, 1)


@triton.jit
def _read(p_record):
    record = ()
    for field in tl.static_range(ROWS + 1):
        record += (tl.load(p_record + field),)
    return record


@triton.jit
def _merge(
    results, slots, record, WORKERS: tl.constexpr, HEIGHT: tl.constexpr, TILE: tl.constexpr, STATIC: tl.constexpr
):
    """For a task of at most HEIGHT pieces, in tiles of TILE numbers."""
    pieces, rank, first_program, first_slot, first_row, rows = record
    WIDTH: tl.constexpr = min(TILE // HEIGHT, STATIC.latent_width)
    ACROSS: tl.constexpr = STATIC.latent_width // WIDTH
    DOWN: tl.constexpr = min(max(TILE // (2 * HEIGHT * WIDTH), 1), STATIC.rows)
    o_piece = tl.arange(0, HEIGHT)[:, None]
    m_piece, slot = o_piece < pieces, slots + tl.where(o_piece == 0, first_slot, first_program + o_piece)
    for unit in range(rank * WORKERS + tl.program_id(0) % WORKERS, tl.cdiv(rows, DOWN) * ACROSS, pieces * WORKERS):
        row, first_channel = unit // ACROSS * DOWN + tl.arange(0, DOWN), unit % ACROSS * WIDTH
        part, m_part = slot.to(tl.int64) * STATIC.rows + row[None, :], m_piece & (row < rows)[None, :]
        p_part = (results.parts + part * STATIC.latent_width + first_channel)[:, :, None]
        lse = tl.load(results.part_lse + part, m_part, float("-inf"))
        means = tl.load(p_part + tl.arange(0, WIDTH)[None, None, :], m_part[:, :, None], 0.0)
        peak = tl.maximum(tl.max(lse, 0), NO_PEAK)
        weight = tl.exp2(lse - peak[None, :])
        mass = tl.sum(weight, 0)
        mean = tl.sum(means * weight[:, :, None], 0) / schedule.divisor(mass)[:, None]
        channel, m_row = first_channel + tl.arange(0, WIDTH)[None, :], row < rows
        schedule.store_result(results, first_row + row[:, None], channel, mean, m_row[:, None], STATIC)
        schedule.store_lse(results, first_row + row, schedule.log_sum(peak, mass), m_row & (first_channel == 0), STATIC)
        if STATIC.overlap and WIDTH >= 32:
            tl.debug_barrier()
            _discard(p_part + 32 * tl.arange(0, WIDTH // 32)[None, None, :], m_part[:, :, None])


@triton.jit
def combine(
    results,
    STATIC: tl.constexpr,
    WORKERS: tl.constexpr,
    TILE: tl.constexpr,
    MOST_PIECES: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """Grid: (programs * WORKERS, lanes, kv_heads), with SLOTS slots to a program. MOST_PIECES is a power of two."""
    programs = tl.num_programs(0) // WORKERS
    slots = schedule.first_slot(tl.program_id(1), SLOTS * programs)
    p_record = results.records + (slots + tl.program_id(0) // WORKERS) * RECORD
    wait_for_previous_kernel(STATIC.overlap)
    second = _read(p_record + (SLOTS - 1) * programs * RECORD)
    record = _read(p_record)
    for _ in tl.range(1 + (second[0] > 0) * (SLOTS - 1), disable_licm=True):
        pieces = record[0]
        if pieces > 64:
            _merge(results, slots, record, WORKERS, MOST_PIECES, TILE, STATIC)
        elif pieces > 16:
            _merge(results, slots, record, WORKERS, 64, TILE, STATIC)
        elif pieces > 4:
            _merge(results, slots, record, WORKERS, 16, TILE, STATIC)
        elif pieces > 0:
            _merge(results, slots, record, WORKERS, 4, TILE, STATIC)
        record = second
