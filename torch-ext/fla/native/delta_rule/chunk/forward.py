"""The chunked forward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hardware import Hardware
from ...replay import empty, replayed
from ..call import Inputs, Options, Result
from . import float16, split
from .pieces import Tables, clear_padding
from .plan import make_plan
from .scan import dense_where_needed, prepare_call, prepare_summaries, run_scan
from .workspace import Workspace


class Kept(NamedTuple):
    """What a forward pass can leave for the backward, which otherwise finds it again."""

    tables: Tables
    work: Workspace
    starts: Tensor | None  # the state at which each segment of a split sequence starts
    maps: Tensor | None  # each segment's M

    def flatten(self) -> tuple[Tensor | None, ...]:
        return *self.tables, *self.work, self.starts, self.maps

    @classmethod
    def unflatten(cls, tensors: Sequence[Any]) -> "Kept":
        count = len(Tables._fields)
        return cls(Tables(*tensors[:count]), Workspace(*tensors[count:-2]), *tensors[-2:])


def worth_keeping(x: Inputs, options: Options) -> bool:
    """With heads of 128 channels, GDN keeps about v's size, and KDA almost four times that. In float16 the backward
    scales the inputs, and so cannot use what the forward found."""
    return x.q.dtype != torch.float16 and (x.g.ndim == 3 or options.disable_recompute)


def _launches(tensors: Sequence[Any], options: Options, hardware: Hardware, keep: bool) -> tuple[Tensor | None, ...]:
    x = Inputs(*tensors)
    plan = make_plan(x, options, hardware)
    keep = keep and not plan.fused  # its backward prepares while it waits for memory
    call = prepare_call(x, options, plan._replace(backward=keep))
    starts, maps = split.forward_starts(call)
    B = x.v.shape[0]
    o = empty(x.v, *x.v.shape)
    final = call.empty_states(plan.sequences) if options.output_final_state else None
    states = None
    if options.return_intermediate_states:  # Packing leaves slots unused.
        states = call.empty_states(B, plan.chunks // B, dtype=plan.dtype, zeros=x.cu_seqlens is not None)
    run_scan(call, x.v, x.initial_state, starts, end=final, out=o, states=states)
    clear_padding(plan, x.cu_seqlens, (o,), final, states)
    return o, final, states, *(Kept(call.tables, call.work, starts, maps).flatten() * keep)


def forward(x: Inputs, options: Options, hardware: Hardware, keep: bool = False) -> tuple[Result, Sequence[Any]]:
    """The result, which has the same bits either way, and with `keep` perhaps a flattened `Kept`. Needs a token."""
    x, options = float16.with_unit_keys(dense_where_needed(x, options), options)
    found: Sequence[Any] = replayed(_launches, x, options, hardware, keep)
    return Result(*found[:3]), found[3:]


def maps(x: Inputs, options: Options, hardware: Hardware) -> tuple[Tensor, Tensor]:
    """C [N, HV, K, V] and M [N, HV, K, K], such that each sequence takes the state S to C + M S."""
    call = prepare_summaries(x, options, hardware, backward=False)
    heads = call.plan.heads
    constant, matrix = split.sequence_maps(call)
    return constant[..., : heads.K, : heads.V].contiguous(), matrix[..., : heads.K, : heads.K].contiguous()
