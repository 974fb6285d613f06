"""Launching a decode kernel, and the merge after it."""

import dataclasses
import functools
import importlib
from typing import Any

import torch

from ..hardware import Hardware
from ..launch import launch
from ..overlap import launch_options, overlaps
from ..replay import empty, view_of
from . import splits, triton_kernel
from .arguments import Buffers, Results, Static, Strided
from .call import Call
from .combine import combine
from .schedule import RECORD
from .tiling import WIDE, Tiling, gluon_tiling, triton_tiling, width

MERGE_SHARE = 4096  # the numbers that one program of the merge reads, near enough
MOST_WORKERS = 3  # of the merge, for each decoding program: more would not fit on a processor at once


@functools.cache
def _gluon_kernel(name: str) -> Any:
    return getattr(importlib.import_module(f".arch.{name}", __package__), f"attend_{name}")


def _loadable(tensor: torch.Tensor, hardware: Hardware) -> torch.Tensor:
    """An FP8 format that the hardware lacks goes in as bytes, which the Triton kernel decodes."""
    if tensor.dtype == torch.float8_e4m3fn and hardware.capability < 89 and hardware.arch != "gfx950":
        return view_of(tensor, tensor.view(torch.uint8))
    if tensor.dtype == torch.float8_e4m3fnuz and hardware.arch != "gfx942":
        return view_of(tensor, tensor.view(torch.int8))
    return tensor


def _strided(tensor: torch.Tensor) -> Strided:
    return Strided(tensor, tensor.stride())


@functools.lru_cache(maxsize=256)
def _compiled_for(
    group: int, latent: int, rope: int, page_size: int, causal: bool, tiling: Tiling, overlap: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The constexprs and options of the decode kernel, and those of the merge, which depends on less."""
    sizes = group, latent, rope, width(latent), width(rope), page_size
    static = Static(*sizes, causal, tiling.rows, tiling.keys, tiling.stages, overlap)
    options = launch_options(overlap)
    merge = {
        "STATIC": dataclasses.replace(static, rope=0, rope_width=0, page_size=0, causal=False, keys=0, stages=0),
        "WORKERS": min(max(1, static.rows * static.latent_width // MERGE_SHARE), MOST_WORKERS),
        "TILE": 2 * MERGE_SHARE,
    }
    registers = {"maxnreg": 168} if tiling.rows == WIDE else {}  # twelve warps, with its second partition
    return {"STATIC": static, "num_warps": tiling.warps, **registers, **options}, merge | options


def _workspace(call: Call, slots: int, static: Static) -> Results:
    return Results(
        _strided(call.out),
        call.lse,
        empty(call.lse, slots, static.rows, static.latent_width),
        empty(call.lse, slots, static.rows),
        empty(call.lse, slots, RECORD.value, dtype=torch.int32),
    )


def decode(route: str, call: Call, hardware: Hardware) -> None:
    if route == "gluon":
        tiling = gluon_tiling(call, hardware)
        kernel = _gluon_kernel(hardware.arch + "_wide" * (tiling.rows == WIDE))
    else:
        kernel, tiling = triton_kernel.attend, triton_tiling(call, hardware)
    table, device, tokens, group = call.block_tables, call.q.device, call.q.shape[0], call.group
    (sequences, columns), (_, page_size, kv_heads, latent) = table.shape, call.latent.shape
    fixed_page_size = page_size if columns > 1 or page_size == 1 else 0
    constants, merge_constants = _compiled_for(
        group, latent, call.rope.shape[3], fixed_page_size, call.causal, tiling, overlaps(hardware)
    )
    plan = splits.plan(
        call.splits,
        tokens=tokens,
        sequences=sequences,
        group=group,
        kv_heads=kv_heads,
        block_rows=tiling.rows,
        resident=hardware.processors * tiling.per_processor,
    )
    results = _workspace(call, max(1, kv_heads * plan.lanes * plan.slots), constants["STATIC"])
    buffers = Buffers(
        _strided(_loadable(call.q, hardware)),
        _strided(_loadable(call.latent, hardware)),
        _strided(_loadable(call.rope, hardware)),
        _strided(call.cu_seqlens_q),
        _strided(call.seqused_k),
        Strided(table, (table.stride(1),)),
        call.q_descale,
        call.kv_descale,
        float(call.scale),
        results,
    )
    sizes = (
        sequences,
        tokens,
        call.capacity,
        table.stride(0),
        plan.splits,
        min(call.latent.shape[0], 2**31 - 1),
        int(call.clears),
    )
    launch(kernel, device, (plan.programs, plan.lanes, kv_heads), buffers, *sizes, **constants)
    if plan.slots:
        grid = plan.programs * merge_constants["WORKERS"], plan.lanes, kv_heads
        most_pieces = max(splits.MAX_SPLITS, width(plan.most_pieces))
        launch(
            combine,
            device,
            grid,
            results,
            **merge_constants,
            MOST_PIECES=most_pieces,
            SLOTS=plan.slots // plan.programs,
        )
