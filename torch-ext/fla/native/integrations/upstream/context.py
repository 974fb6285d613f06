"""Our context-parallel context from upstream's, which knows only the sequences that touch this rank."""

from typing import Any

import torch
import torch.distributed as dist

from ...context import CPContext, Part, slots_of


def _by_part(theirs: Any, name: str) -> Any:
    return getattr(theirs, f"{name}_by_part") if _layout(theirs) == "zigzag" else (getattr(theirs, name),)


def _layout(theirs: Any) -> str:
    return getattr(theirs, "layout", "contiguous")


def unsupported(context: Any) -> str | None:
    if context is None or isinstance(context, CPContext):
        return None
    if any(getattr(context, name, None) is None for name in ("group", "cu_seqlens", "cu_seqlens_cpu")) or any(
        _by_part(context, name) in (None, (None,)) for name in ("pre_num_conv_tokens", "post_num_ranks")
    ):
        return "needs a cp_context from build_cp_context"
    return None


def _converted(theirs: Any) -> CPContext:
    rank, world_size = dist.get_rank(theirs.group), dist.get_world_size(theirs.group)
    local, slots = theirs.cu_seqlens_cpu.tolist(), slots_of(rank, world_size, _layout(theirs))
    length = local[-1] // len(slots)
    bounds, parts = {0, length * world_size * len(slots)}, []
    reach = zip(slots, _by_part(theirs, "pre_num_conv_tokens"), _by_part(theirs, "post_num_ranks"), strict=True)
    for n, (slot, earlier_tokens, later_slots) in enumerate(reach):
        first, end = local.index(n * length), local.index((n + 1) * length)
        parts.append(Part(slot, first, end - 1))
        bounds.add(slot * length - earlier_tokens)
        bounds.update((slot - n) * length + bound for bound in local[first + 1 : end])
        if later_slots == 0:
            bounds.add((slot + 1) * length)
        elif slot + later_slots not in slots:  # Only the slot in which it ends is known, and only that matters.
            bounds.add((slot + later_slots) * length + 1)
    return CPContext(
        theirs.group,
        rank,
        world_size,
        _layout(theirs),
        tuple(sorted(bounds)),
        length,
        tuple(parts),
        theirs.cu_seqlens,
        theirs.cu_seqlens_cpu,
        theirs.conv1d_kernel_size,
    )


def ours(context: Any) -> CPContext | None:
    """Its `global_cu_seqlens` may lack the bounds of sequences that lie wholly on other ranks."""
    if context is None or isinstance(context, CPContext):
        return context
    return (torch.compiler.disable(_converted) if torch.compiler.is_compiling() else _converted)(context)
