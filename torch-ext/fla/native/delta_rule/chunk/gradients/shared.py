"""What the gradients of GDN and KDA have in common: the products over value channels, and the stores.

A head is (the chunk's place, value head, record). Scanned is (dO, dV, Z^T, S, dS), and Out is (the running sums of dq
and dk, dg, the chunk's share of the gradients of A_log and dt_bias).

Only two programs fit on a processor, so each wait for memory shows. Loads therefore come in batches, and through
pointers: outside a pipelined loop, Triton waits for each TMA load before it starts the next.
"""

import triton
import triton.language as tl

from .. import workspace as ws
from ..steps import dot, load_raw_gate
from ..tokens import load_tile, store_scalars, store_tile
from .activations import through_gate


@triton.jit
def value_rows(Scanned, head, row, BV: tl.constexpr, HEADS: tl.constexpr):
    """dO and dV as [64, BV], and Z^T. A program holds on to the first such block, which is often the only one."""
    at, hv, record = head
    do, dv = load_tile(Scanned[0], at, hv, row, HEADS.V, BV), load_tile(Scanned[1], at, hv, row, HEADS.V, BV)
    return do, dv, ws.load_block(Scanned[2], record * HEADS.VP + row, 0, BV, 64, 64)


@triton.jit
def through_pairs(Scanned, head, held, HEADS: tl.constexpr):
    """dO Z^T and dV Z^T."""
    BV: tl.constexpr = held[0].shape[1]
    dp, da = dot(held[0], held[2]), dot(held[1], held[2])
    for row in range(BV, HEADS.VP, BV):
        do, dv, z = value_rows(Scanned, head, row, BV, HEADS)
        dp, da = dot(do, z, dp), dot(dv, z, da)
    return dp, da


@triton.jit
def _add_states(sums, Scanned, head, values, row, column, HEADS: tl.constexpr):
    do, dv, z = values
    BV: tl.constexpr = do.shape[1]
    KB: tl.constexpr = sums[0].shape[1]
    s = ws.load_block(Scanned[3], head[2] * HEADS.VP + row, column, BV, KB, HEADS.BK)
    ds = ws.load_block(Scanned[4], head[2] * HEADS.VP + row, column, BV, KB, HEADS.BK)
    if KB < 64:
        d_decay = sums[3] + tl.sum(s.to(tl.float32) * ds, 0)
    else:  # a third of the instructions
        d_decay = sums[3] + tl.sum(
            tl.where(tl.arange(0, KB)[:, None] == tl.arange(0, KB)[None, :], dot(s.T, ds), 0.0), 1
        )
    return dot(do, s, sums[0]), dot(dv, s, sums[1]), dot(z.T, ds, sums[2]), d_decay


@triton.jit
def through_states(Scanned, head, held, column, KB: tl.constexpr, HEADS: tl.constexpr):
    """dO S^T, dV S^T and Z dS^T for one block of key channels, and the gradient of the chunk's whole decay."""
    BV: tl.constexpr = held[0].shape[1]
    zeros = tl.zeros((64, KB), tl.float32)
    sums = zeros, zeros, zeros, tl.zeros((KB,), tl.float32)
    sums = _add_states(sums, Scanned, head, held, 0, column, HEADS)
    for row in range(BV, HEADS.VP, BV):
        sums = _add_states(sums, Scanned, head, value_rows(Scanned, head, row, BV, HEADS), row, column, HEADS)
    return sums


@triton.jit
def add_to_group(Sum, head, column, gradient, HEADS: tl.constexpr):
    """Adds a value head's share to the gradient of its q or k. Held in registers instead, the sums would spill."""
    GROUP: tl.constexpr = HEADS.HV // HEADS.H
    at, hv, _ = head
    if GROUP > 1:
        earlier = at[0], at[1], tl.where(hv % GROUP == 0, 0, at[2])
        gradient += load_tile(Sum, earlier, hv // GROUP, column, HEADS.K, gradient.shape[1])
    store_tile(Sum, at, hv // GROUP, column, HEADS.K, gradient.to(Sum[0].dtype.element_ty))


@triton.jit
def store_gate_gradient(Gates, Out, head, column, dg, HEADS: tl.constexpr, ACT: tl.constexpr):
    at, hv, record = head
    KB: tl.constexpr = dg.shape[-1]
    raw = load_raw_gate(Gates, at, hv, column, KB, HEADS)
    if HEADS.per_channel:
        dg = through_gate(Out[3], record, column + tl.arange(0, KB), raw, dg, HEADS, ACT)
        store_tile(Out[2], at, hv, column, HEADS.K, dg)
    else:
        store_scalars(Out[2], at, hv, through_gate(Out[3], record, 0, raw, dg, HEADS, ACT))
