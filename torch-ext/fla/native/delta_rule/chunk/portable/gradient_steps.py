"""What the gradients of GDN and KDA have in common: the products over value channels, and the stores.

Only two programs fit on an SM, so each wait for memory shows. Loads therefore come in batches, and through pointers:
outside a pipelined loop, Triton waits for each TMA load before it starts the next.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import records
from ..common.places import CHUNK, Place
from ..common.raw_gradients import through_gate
from ..common.steps import dot, load_raw_gate
from ..common.tokens import load_tile, store_scalars, store_tile


class Outputs(NamedTuple):
    dq: Any  # Like the next, it is a running sum over the value heads of a qk head.
    dk: Any
    dg: Any
    parameter_sums: Any  # Each chunk's share of the gradients of A_log and dt_bias.


@triton.jit
def value_rows(scanned, head, row, BV: tl.constexpr, HEADS: tl.constexpr):
    """dO and dV as [64, BV], and Z^T. A program holds on to the first such block, which is often the only one."""
    at, hv, record = head
    do, dv = (
        load_tile(scanned.d_o, at, hv, row, HEADS.value_size, BV),
        load_tile(scanned.d_v, at, hv, row, HEADS.value_size, BV),
    )
    return do, dv, records.load_block(scanned.errors, record * HEADS.padded_value_size + row, 0, BV, CHUNK, CHUNK)


@triton.jit
def through_pairs(scanned, head, held, HEADS: tl.constexpr):
    """dO Z^T and dV Z^T."""
    BV: tl.constexpr = held[0].shape[1]
    dp, da = dot(held[0], held[2]), dot(held[1], held[2])
    for row in range(BV, HEADS.padded_value_size, BV):
        do, dv, z = value_rows(scanned, head, row, BV, HEADS)
        dp, da = dot(do, z, dp), dot(dv, z, da)
    return dp, da


@triton.jit
def _add_states(sums, scanned, head, values, row, column, HEADS: tl.constexpr):
    do, dv, z = values
    BV: tl.constexpr = do.shape[1]
    KB: tl.constexpr = sums[0].shape[1]
    s = records.load_block(
        scanned.states, head.record * HEADS.padded_value_size + row, column, BV, KB, HEADS.padded_key_size
    )
    ds = records.load_block(
        scanned.d_states, head.record * HEADS.padded_value_size + row, column, BV, KB, HEADS.padded_key_size
    )
    if KB < 64:
        d_decay = sums[3] + tl.sum(s.to(tl.float32) * ds, 0)
    else:  # a third of the instructions
        d_decay = sums[3] + tl.sum(
            tl.where(tl.arange(0, KB)[:, None] == tl.arange(0, KB)[None, :], dot(s.T, ds), 0.0), 1
        )
    return dot(do, s, sums[0]), dot(dv, s, sums[1]), dot(z.T, ds, sums[2]), d_decay


@triton.jit
def through_states(scanned, head, held, column, KB: tl.constexpr, HEADS: tl.constexpr):
    """dO S^T, dV S^T and Z dS^T for one block of key channels, and the gradient of the chunk's whole decay."""
    BV: tl.constexpr = held[0].shape[1]
    zeros = tl.zeros((CHUNK, KB), tl.float32)
    sums = zeros, zeros, zeros, tl.zeros((KB,), tl.float32)
    sums = _add_states(sums, scanned, head, held, 0, column, HEADS)
    for row in range(BV, HEADS.padded_value_size, BV):
        sums = _add_states(sums, scanned, head, value_rows(scanned, head, row, BV, HEADS), row, column, HEADS)
    return sums


@triton.jit
def add_to_group(Sum, head, column, gradient, HEADS: tl.constexpr):
    """Adds a value head's share to the gradient of its q or k. Held in registers instead, the sums would spill."""
    GROUP: tl.constexpr = HEADS.HV // HEADS.H
    at, hv, _ = head
    if GROUP > 1:
        earlier = Place(at.batch, at.first, tl.where(hv % GROUP == 0, 0, at.left))
        gradient += load_tile(Sum, earlier, hv // GROUP, column, HEADS.key_size, gradient.shape[1])
    store_tile(Sum, at, hv // GROUP, column, HEADS.key_size, gradient.to(Sum.base.dtype.element_ty))


@triton.jit
def store_gate_gradient(gates, out, head, column, dg, HEADS: tl.constexpr, ACT: tl.constexpr):
    at, hv, record = head
    KB: tl.constexpr = dg.shape[-1]
    raw = load_raw_gate(gates, at, hv, column, KB, HEADS)
    if HEADS.per_channel:
        dg = through_gate(out.parameter_sums, record, column + tl.arange(0, KB), raw, dg, HEADS, ACT)
        store_tile(out.dg, at, hv, column, HEADS.key_size, dg)
    else:
        store_scalars(out.dg, at, hv, through_gate(out.parameter_sums, record, 0, raw, dg, HEADS, ACT))
