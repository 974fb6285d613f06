"""An update on a route that has only a forward: a gather, that forward, and a scatter, planned on the host."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import Checks
from ..runtime.pool import Visit, delivered, visits
from ..runtime.routing import Call
from .call import Inputs, UpdateCall, UpdateInputs
from .derived import Forward


class _Leg(NamedTuple):
    """Some of a sequence's tokens, and the row that gets the state after them."""

    start: int
    length: int
    row: int | None


def _legs(visit: Visit, x: UpdateInputs, token_rows: list[int] | None) -> list[_Leg]:
    stops = [(visit.end, visit.write)]
    if token_rows is not None and (x.final_state_indices is None or visit.write is None):
        rows = token_rows[visit.start : visit.end]
        stops = [(end, row if 0 <= row < len(x.state) else None) for end, row in enumerate(rows, visit.start + 1)]
    if visit.checkpoint is not None:
        stops = sorted([(visit.start + visit.offset, visit.checkpoint), *stops], key=lambda stop: stop[0])
    starts = [visit.start, *(end for end, _ in stops)]
    return [_Leg(start, end - start, row) for start, (end, row) in zip(starts, stops, strict=False)]


def update(forward: Forward, call: UpdateCall) -> tuple[Tensor | None]:
    x, pool, options = call.inputs, call.inputs.state, call.options._replace(output_final_state=True)

    def run(tokens: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = tokens
        result = forward(Call(Inputs(q, k, v, g, beta, x.A_log, x.dt_bias, state), options, call.hardware))
        assert result.final_state is not None
        return result.o, result.final_state

    if x.cu_seqlens is None and x.token_state_indices is None and not x.rows.are_given:
        o, final = run(list(x.plain.by_token), pool)
        pool.copy_(final)
        return delivered(o, x.out)

    found = visits(Checks(options.function), x.rows, pool, x.q.shape[:2], x.cu_seqlens)
    token_rows = None if x.token_state_indices is None else x.token_state_indices.flatten().tolist()
    rounds = defaultdict(list)  # Legs of one rank and one length run together.
    for n, visit in enumerate(found):
        for rank, leg in enumerate(_legs(visit, x, token_rows)):
            rounds[rank, leg.length].append((n, leg))
    states = [pool.new_zeros(pool.shape[1:]) if visit.read is None else pool[visit.read].clone() for visit in found]
    flat, o = [tensor.flatten(0, 1) for tensor in x.plain.by_token], x.v.new_zeros(x.v.shape)
    for (_, length), members in sorted(rounds.items()):
        if length:
            tokens = (torch.tensor([leg.start for _, leg in members])[:, None] + torch.arange(length)).to(pool.device)
            before = torch.stack([states[n] for n, _ in members])
            o.flatten(0, 1)[tokens], after = run([tensor[tokens] for tensor in flat], before)
            for (n, _), state in zip(members, after, strict=True):
                states[n] = state
        for n, leg in members:
            if leg.row is not None:
                pool[leg.row] = states[n]
    return delivered(o, x.out)
