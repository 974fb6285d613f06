"""Launching a decode kernel, and the merge after it."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ..runtime.hardware import Hardware
from ..runtime.launch import launch
from . import splits
from .arguments import Buffers, Results, Static, Strided
from .call import Attention, MlaCall, attention_of
from .kernels.combine import combine
from .kernels.schedule import RECORD
from .kernels.triton_kernel import attend
from .tiling import WIDE, Tiling, gluon_tiling, triton_tiling, width

MERGE_SHARE = 4096  # the numbers that one program of the merge reads, near enough
MOST_WORKERS = 3  # of the merge, for each decoding program: more would not fit on an SM at once
_BYTES = {torch.float8_e4m3fn: torch.uint8, torch.float8_e4m3fnuz: torch.int8}  # See `kernels/fp8.py`.


def _gluon_kernel(name: str) -> Any:
    return getattr(importlib.import_module(f".kernels.{name}", __package__), f"attend_{name}")


def _loadable(tensor: torch.Tensor, hardware: Hardware) -> torch.Tensor:
    """An FP8 format that the hardware lacks goes in as bytes, which the Triton kernel decodes."""
    if tensor.dtype == torch.float8_e4m3fn and hardware.capability < 89 and hardware.arch != "gfx950":
        return tensor.view(torch.uint8)
    if tensor.dtype == torch.float8_e4m3fnuz and hardware.arch != "gfx942":
        return tensor.view(torch.int8)
    return tensor


def _strided(tensor: torch.Tensor) -> Strided:
    return Strided(tensor, tensor.stride())


def _compiled_for(
    group: int, latent: int, rope: int, page_size: int, causal: bool, tiling: Tiling, overlap: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The constexprs and options of the decode kernel, and those of the merge, which depends on less."""
    sizes = group, latent, rope, width(latent), width(rope), page_size
    static = Static(*sizes, causal, tiling.rows, tiling.keys, tiling.stages, tiling.rereads_query, overlap)
    options = {"launch_pdl": True} if overlap else {}
    merge = {
        "STATIC": static._replace(rope=0, rope_width=0, page_size=0, causal=False, keys=0, stages=0),
        "WORKERS": min(max(1, static.rows * static.latent_width // MERGE_SHARE), MOST_WORKERS),
        "TILE": 2 * MERGE_SHARE,
    }
    registers = {"maxnreg": 168} if tiling.rows == WIDE else {}  # twelve warps, with its second partition
    return {"STATIC": static, "num_warps": tiling.warps, **registers, **options}, merge | options


def _workspace(work: Attention, slots: int, static: Static) -> Results:
    return Results(
        _strided(work.out.view(_BYTES[work.out.dtype]) if work.out.dtype in _BYTES else work.out),
        work.out_scale,
        work.lse,
        work.lse.new_empty((slots, static.rows, static.latent_width)),
        work.lse.new_empty((slots, static.rows)),
        work.lse.new_empty((slots, RECORD.value), dtype=torch.int32),
    )


def decode(call: MlaCall) -> tuple[Tensor | None, Tensor]:
    work, hardware = attention_of(call), call.hardware
    if call.route == "gluon":
        tiling = gluon_tiling(work, hardware)
        kernel = _gluon_kernel("sm80" if hardware.has_mma_sync else hardware.arch + "_wide" * (tiling.rows == WIDE))
    else:
        kernel, tiling = attend, triton_tiling(work, hardware)
    table, device, tokens, group = work.block_tables, work.q.device, work.q.shape[0], work.group
    (sequences, columns), (_, page_size, kv_heads, latent) = table.shape, work.latent.shape
    fixed_page_size = page_size if columns > 1 or page_size == 1 else 0
    constants, merge_constants = _compiled_for(
        int(group),
        int(latent),
        int(work.rope.shape[3]),
        int(fixed_page_size),
        work.causal,
        tiling,
        hardware.has_dependent_launch,
    )
    plan = splits.plan(
        work.splits,
        tokens=tokens,
        sequences=sequences,
        group=group,
        kv_heads=kv_heads,
        block_rows=tiling.rows,
        resident=hardware.sm_count * tiling.per_sm,
    )
    results = _workspace(work, max(1, kv_heads * plan.lanes * plan.slots), constants["STATIC"])
    buffers = Buffers(
        _strided(_loadable(work.q, hardware)),
        _strided(_loadable(work.latent, hardware)),
        _strided(_loadable(work.rope, hardware)),
        _strided(work.cu_seqlens_q),
        _strided(work.seqused_k),
        Strided(table, (table.stride(1),)),
        work.q_descale,
        work.kv_descale,
        float(work.scale),
        results,
    )
    sizes = (
        sequences,
        tokens,
        work.capacity,
        table.stride(0),
        plan.splits,
        min(work.latent.shape[0], 2**31 - 1),
        int(work.clears),
    )
    launch(kernel, device, (plan.programs, plan.lanes, kv_heads), buffers, *sizes, **constants)
    if plan.slots:
        grid = plan.programs * merge_constants["WORKERS"], plan.lanes, kv_heads
        most_pieces = width(max(splits.MAX_SPLITS, plan.most_pieces))
        launch(
            combine,
            device,
            grid,
            results,
            **merge_constants,
            MOST_PIECES=most_pieces,
            SLOTS=plan.slots // plan.programs,
        )
    return work.results
