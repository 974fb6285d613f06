"""The chunked forward."""

from torch import Tensor

from ...hardware import Hardware
from ..call import Inputs, Options
from . import split
from .pieces import clear_padding
from .scan import prepare_call, run_scan


def forward(x: Inputs, options: Options, hardware: Hardware) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the final states and the state entering each chunk slot. Needs at least one token."""
    call = prepare_call(x, options, hardware)
    x, plan = call.x, call.plan
    start = x.initial_state
    if split.wanted(call):
        maps = split.summaries(call)
        start = split.segment_starts(call, maps, maps, start)
    B = x.v.shape[0]
    o = x.v.new_empty(x.v.shape)
    final = call.empty_states(plan.sequences) if options.output_final_state else None
    states = call.empty_states(B, plan.chunks // B, dtype=plan.dtype) if options.return_intermediate_states else None
    run_scan(call, x.v, start, end=final, out=o, states=states)
    clear_padding(plan, x.cu_seqlens, o)
    return o, final, states


def maps(x: Inputs, options: Options, hardware: Hardware) -> tuple[Tensor, Tensor]:
    """C [N, HV, K, V] and M [N, HV, K, K], such that each sequence takes the state S to C + M S."""
    call = prepare_call(x._replace(initial_state=None), options, hardware)
    heads = call.plan.heads
    totals = split.sequence_summaries(call).mT[:, :, : heads.K]
    return totals[..., : heads.V].contiguous(), totals[..., heads.VP : heads.VP + heads.K].contiguous()
