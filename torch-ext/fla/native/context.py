"""How a packed batch is divided among the ranks of a context-parallel group, and what they exchange.

The tokens are cut into equal slots, one for each rank, or two in the zigzag layout. A rank's tensors hold its slots
one after the other, as its parts.
"""

import functools
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .runtime.checks import INDICES, Checks, read_bounds

LAYOUTS = ("contiguous", "zigzag")
NO_LABEL = -100


class Part(NamedTuple):
    slot: int
    first: int  # the part's first and last sequence, as indices into the rank's own
    last: int


@dataclass(frozen=True, eq=False)
class CPContext:
    """One rank's view of a divided batch. `build_cp_context` makes it."""

    group: Any
    rank: int
    world_size: int
    layout: str
    global_cu_seqlens: tuple[int, ...]
    part_len: int
    parts: tuple[Part, ...]
    cu_seqlens: Tensor  # of this rank's tokens; every part starts a sequence, and no sequence is empty
    cu_seqlens_cpu: Tensor
    conv1d_kernel_size: int | None

    def slots_of(self, rank: int) -> tuple[int, ...]:
        return slots_of(rank, self.world_size, self.layout)

    def tokens_before(self, slot: int) -> int:
        """How many tokens of the slot's first sequence lie in earlier slots."""
        start = slot * self.part_len
        return start - self.global_cu_seqlens[bisect_right(self.global_cu_seqlens, start) - 1]

    @property
    def pre_num_conv_tokens_by_part(self) -> tuple[int, ...]:
        return tuple(self.tokens_before(part.slot) for part in self.parts)

    @property
    def pre_num_conv_tokens(self) -> int:
        return self.tokens_before(self.parts[0].slot)

    def shard(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens, from a tensor that has all of them along `dim`."""
        total = self.global_cu_seqlens[-1]
        if tensor.shape[dim] != total:
            raise ValueError(f"shard: dim {dim} must hold all {total} tokens, got shape {list(tensor.shape)}")
        return torch.cat([tensor.narrow(dim, part.slot * self.part_len, self.part_len) for part in self.parts], dim)

    @functools.cached_property
    def position_ids(self) -> Tensor:
        """[1, this rank's tokens]: each one's place in its sequence, which may have begun on another rank."""
        starts = self.cu_seqlens_cpu[:-1].long()
        for part in self.parts:
            starts[part.first] -= self.tokens_before(part.slot)
        own_start = starts.repeat_interleave(self.cu_seqlens_cpu.diff())
        return (torch.arange(len(own_start), device="cpu") - own_start)[None].to(self.cu_seqlens.device)

    def model_inputs(self, input_ids: Tensor, labels: Tensor | None = None, *, reduce: str = "mean") -> dict[str, Any]:
        """The keywords for a switched transformers model on this rank.

        Args:
            input_ids, labels: the whole batch's, `[1, tokens]`. The labels are not shifted, and -100 is none.
            reduce: how the ranks' losses and gradients will be combined: "mean", as DDP and FSDP do, or "sum".
                Either then gives those of one device.
        """
        checks, shape = Checks("model_inputs"), (1, self.global_cu_seqlens[-1])
        checks.one_of("reduce", reduce, ("mean", "sum"))
        inputs = {"input_ids": self.shard(checks.tensor("input_ids", input_ids, INDICES, shape))}
        if labels is not None:
            # A token's target is the next label, unless its sequence ends with it.
            targets = checks.tensor("labels", labels, INDICES, shape).roll(-1, 1)
            targets[0, [end - 1 for end in self.global_cu_seqlens[1:] if end]] = NO_LABEL
            count = (targets != NO_LABEL).sum().clamp(min=1)
            inputs |= {"labels": self.shard(labels), "shift_labels": self.shard(targets)}
            inputs["num_items_in_batch"] = count / self.world_size if reduce == "mean" else count
        return {**inputs, "position_ids": self.position_ids, "cp_context": self}


def slots_of(rank: int, world_size: int, layout: str) -> tuple[int, ...]:
    return (rank,) if layout == "contiguous" else (rank, 2 * world_size - 1 - rank)


def build_cp_context(
    cu_seqlens: Tensor,
    group: Any,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
) -> CPContext:
    """Divide a packed batch among the ranks of `group`. It sends nothing, and every rank gives the same arguments.

    `cu_seqlens` holds the boundaries of the whole batch, on the device that the ops will run on; `cu_seqlens_cpu`
    saves reading them back. With W ranks, rank r holds the r-th of W equal slots, or with `layout="zigzag"` slots r
    and 2W − 1 − r of 2W. `use_tf32x3_affine_chain` is flash-linear-attention's, and must stay True.
    """
    op = "build_cp_context"
    checks = Checks(op)
    if layout not in LAYOUTS:
        checks.refuse("layout", "be 'contiguous' or 'zigzag'", repr(layout))
    if not use_tf32x3_affine_chain:
        checks.refuse("use_tf32x3_affine_chain", "be True", repr(use_tf32x3_affine_chain))
    if conv1d_kernel_size is not None and (not isinstance(conv1d_kernel_size, int) or conv1d_kernel_size < 1):
        checks.refuse("conv1d_kernel_size", "be a positive integer", repr(conv1d_kernel_size))
    bounds = read_bounds(op, checks.cu_seqlens(cu_seqlens), cu_seqlens_cpu)
    if bounds[0] != 0:
        checks.refuse("cu_seqlens", "start at 0", bounds[0])
    checks.bounds(bounds, bounds[-1])
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        checks.fail(f"group must include this process, rank {dist.get_rank()}")
    slots = slots_of(rank, world_size, layout)
    part_len, remainder = divmod(bounds[-1], world_size * len(slots))
    if remainder or not part_len:
        checks.fail(
            f"cu_seqlens must end at a positive multiple of {world_size * len(slots)} "
            f"for {world_size} ranks in the {layout} layout, got {bounds[-1]}"
        )

    local, parts = [0], []
    for slot in slots:
        start, offset, first = slot * part_len, local[-1], len(local) - 1
        inside = bounds[bisect_right(bounds, start) : bisect_left(bounds, start + part_len)]
        local += [*sorted({bound - start + offset for bound in inside}), offset + part_len]
        parts.append(Part(slot, first, len(local) - 2))
    on_host = torch.tensor(local, dtype=torch.int32, device="cpu")
    on_device = on_host.to(cu_seqlens.device, non_blocking=True)
    return CPContext(
        group, rank, world_size, layout, tuple(bounds), part_len, tuple(parts), on_device, on_host, conv1d_kernel_size
    )


def check_context(checks: Checks, context: Any, name: str, tokens: int) -> None:
    """The input `name` has that many tokens."""
    if not isinstance(context, CPContext):
        checks.refuse("cp_context", "come from build_cp_context", type(context).__name__)
    if tokens != (expected := context.part_len * len(context.parts)):
        checks.fail(f"with this cp_context, {name} must hold this rank's {expected} tokens, got {tokens}")


class AllGather(torch.autograd.Function):
    """Every rank's tensor, with gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        gathered = x.new_empty(dist.get_world_size(group), *x.shape)
        dist.all_gather(list(gathered.unbind()), x.contiguous(), group=group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None
