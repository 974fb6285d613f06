"""Allocating the gradients, and launching the kernel that finds them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ....launch import launch
from ....replay import empty
from ..scan import Prepared
from ..tokens import strided
from .kernel import gradients


class Scanned(NamedTuple):
    d_o: Tensor
    d_v: Tensor
    errors: Tensor
    states: Tensor
    d_states: Tensor


def _portable(call: Prepared, scanned: Scanned, found: tuple[Tensor, ...], sums: Tensor | None) -> None:
    x, plan, heads = call.x, call.plan, call.plan.heads
    values, keys = plan.gradient_blocks()
    running = found[:2]
    if heads.HV > 4 * heads.H and plan.dtype != torch.float32:  # too many roundings for 16 bits
        running = tuple(empty(gradient, *gradient.shape, dtype=torch.float32) for gradient in running)
    launch(
        gradients,
        x.q.device,
        (plan.chunks * heads.H,),
        *map(strided, scanned[:2]),
        *scanned[2:],
        *map(strided, (x.q, x.k, x.g)),
        x.A_log,
        x.dt_bias,
        strided(x.beta),
        call.work.scales,
        call.work.levels,
        *map(strided, (*running, *found)),
        sums,
        call.tables.chunks,
        x.q.shape[1],
        call.scale,
        HEADS=heads,
        ACT=plan.activations,
        BV=values,
        KB=keys,
        num_stages=1,
    )


def _sm90(call: Prepared, scanned: Scanned, found: tuple[Tensor, ...], sums: Tensor | None) -> None:
    from ..sm90.copies import chunks_of, rows_of
    from ..sm90.gdn_gradients import gdn_gradients_sm90
    from ..sm90.kda_gradients import kda_gradients_sm90

    x, plan, heads = call.x, call.plan, call.plan.heads
    items, tiles = plan.chunks * heads.H, functools.partial(chunks_of, packed=x.cu_seqlens is not None)
    launch(
        kda_gradients_sm90 if heads.per_channel else gdn_gradients_sm90,
        x.q.device,
        (min(items, plan.hardware.processors),),
        *map(tiles, scanned[:2]),
        *map(rows_of, scanned[2:]),
        *map(tiles, (x.q, x.k)),
        tiles(x.g) if heads.per_channel else strided(x.g),
        x.A_log,
        x.dt_bias,
        strided(x.beta),
        call.work.scales,
        *map(tiles, found[:2]),
        *map(strided, found[2:]),
        sums,
        call.tables.chunks,
        x.q.shape[1],
        items,
        call.scale,
        HEADS=heads,
        ACT=plan.activations,
        num_warps=8,
    )


def input_gradients(call: Prepared, scanned: Scanned) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Of q, k, g and beta. With the gate's activation, also each chunk's share of those of A_log and dt_bias."""
    x, plan, heads = call.x, call.plan, call.plan.heads
    dq, dk, dg, dbeta = (empty(tensor, *tensor.shape) for tensor in (x.q, x.k, x.g, x.beta))
    sums = None
    if plan.activations.gate:
        shape = plan.chunks, heads.HV, 2, heads.BK if heads.per_channel else 1
        sums = empty(call.work.scales, *shape, zeros=x.cu_seqlens is not None)  # packing leaves slots unused
    (_sm90 if plan.gluon_gradients else _portable)(call, scanned, (dq, dk, dg, dbeta), sums)
    return dq, dk, dg, dbeta, sums
