"""Merging the pieces of each task that was split:

    lse = log Σ exp(lse_i)        out = Σ exp(lse_i - lse) out_i

A task in n pieces is merged by the programs of its n slots, each taking 1/n of the output. So all programs read as
much, whether one context was cut in a hundred or a hundred in two. The order of each sum is fixed: results repeat.
"""

import triton
import triton.language as tl

from ..overlap import follow_previous_kernel
from . import schedule
from .schedule import FIRST_PROGRAM, FIRST_ROW, FIRST_SLOT, NO_PEAK, PIECES, RANK, RECORD, ROWS


@triton.jit
def _merge(results, slots, worker, workers, record, HEIGHT: tl.constexpr, TILE: tl.constexpr, STATIC: tl.constexpr):
    """For a task of at most HEIGHT pieces, in tiles of TILE numbers."""
    pieces, first_program, first_slot, first_row, rows = record
    WIDTH: tl.constexpr = min(TILE // HEIGHT, STATIC.latent_width)
    ACROSS: tl.constexpr = STATIC.latent_width // WIDTH
    o_piece = tl.arange(0, HEIGHT)
    m_piece, slot = o_piece < pieces, slots + tl.where(o_piece == 0, first_slot, first_program + o_piece)
    for unit in range(worker, rows * ACROSS, workers):
        row, channel = unit // ACROSS, unit % ACROSS * WIDTH + tl.arange(0, WIDTH)
        part = slot.to(tl.int64) * STATIC.rows + row
        lse = tl.load(results.part_lse + part, m_piece, float("-inf"))
        means = tl.load(results.parts + part[:, None] * STATIC.latent_width + channel[None, :], m_piece[:, None], 0.0)
        peak = tl.maximum(tl.max(lse), NO_PEAK)
        weight = tl.exp2(lse - peak)
        mass = tl.sum(weight)
        mean = tl.sum(means * weight[:, None], 0) / schedule.divisor(mass)
        schedule.store_result(results, first_row + row, channel, mean, row < rows, STATIC)
        schedule.store_lse(results, first_row + row, schedule.log_sum(peak, mass), unit % ACROSS == 0, STATIC)


@triton.jit
def combine(results, STATIC: tl.constexpr, WORKERS: tl.constexpr, TILE: tl.constexpr, MOST_PIECES: tl.constexpr):
    """Grid: (slots * WORKERS, lanes, kv_heads). MOST_PIECES is a power of two."""
    slots = schedule.first_slot(tl.num_programs(0) // WORKERS)
    p_record = results.records + (slots + tl.program_id(0) // WORKERS) * RECORD
    follow_previous_kernel(STATIC.overlap)
    pieces, rank = tl.load(p_record + PIECES), tl.load(p_record + RANK)
    record = (
        pieces,
        tl.load(p_record + FIRST_PROGRAM),
        tl.load(p_record + FIRST_SLOT),
        tl.load(p_record + FIRST_ROW),
        tl.load(p_record + ROWS),
    )
    worker, workers = rank * WORKERS + tl.program_id(0) % WORKERS, pieces * WORKERS
    if pieces > 64:
        _merge(results, slots, worker, workers, record, MOST_PIECES, TILE, STATIC)
    elif pieces > 16:
        _merge(results, slots, worker, workers, record, 64, TILE, STATIC)
    elif pieces > 4:
        _merge(results, slots, worker, workers, record, 16, TILE, STATIC)
    elif pieces > 0:
        _merge(results, slots, worker, workers, record, 4, TILE, STATIC)
