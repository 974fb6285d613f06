"""One rank's work in a context-parallel training step, on a single device.

The other ranks are imagined to hold the same tokens, and a copy stands in for each exchange, so the network's time is
not included.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import fla_bundle
import torch
import torch.distributed as dist
from harness.cases import Case, Request, Trial
from harness.delta_rule import REGIMES, Shape, make_inputs, worst_error
from torch import Tensor

OPS = {"context-parallel": "Context parallel: the middle rank's forward + backward, without the network"}
SHAPES = (Shape(False, 1, 32768, 16, 32), Shape(True, 1, 8192, 64, 64))


class _OtherRanks:
    """Stands in for a step's four exchanges. What the other owners would send back is found in the first step."""

    def __init__(self, ranks: int) -> None:
        self.ranks, self.calls, self.maps = ranks, 0, torch.empty(0)
        self.replies: list[Tensor] = []

    def _reply(self, mine: Tensor) -> Tensor:
        """The state after the earlier ranks, or its gradient from the later ones."""
        if self.replies:
            constant, matrix, steps = mine, self.maps.mT, self.ranks - self.ranks // 2 - 1
        else:
            constant, self.maps = mine.tensor_split([-mine.shape[-2]], -1)
            matrix, steps = self.maps, self.ranks // 2
        return functools.reduce(lambda state, _: constant + matrix @ state, range(steps), torch.zeros_like(constant))

    def __call__(self, received: Tensor, sent: Tensor, from_each: list[int], to_each: list[int], group: Any) -> None:
        me, exchange, self.calls = self.ranks // 2, self.calls % 4, self.calls + 1
        own = sent.narrow(0, sum(to_each[:me]), to_each[me])
        if exchange % 2 == 0:
            if len(self.replies) < 2:
                self.replies.append(self._reply(sent))
            received.view(self.ranks, to_each[me], *sent.shape[1:]).copy_(own)
        else:
            received.copy_(self.replies[exchange // 2])
            received.narrow(0, sum(from_each[:me]), from_each[me]).copy_(own)


def _trial(request: Request, shape: Shape, ranks: int) -> Trial:
    inputs = list(make_inputs(shape, REGIMES["long memory"], request.device).values())
    d_o = torch.randn_like(inputs[2])
    with mock.patch.multiple(dist, get_rank=lambda group: ranks // 2, get_world_size=lambda group: ranks):
        context = fla_bundle.build_cp_context(torch.tensor([0, ranks * shape.length], device=request.device), None)
    op = fla_bundle.chunk_kda if shape.kda else fla_bundle.chunk_gated_delta_rule

    def step(tensors: list[Tensor], d_o: Tensor, others: Any, **keywords: Any) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with mock.patch.object(dist, "all_to_all_single", others):
            o = op(*leaves, use_qk_l2norm_in_kernel=True, **keywords)[0]
            return o.detach(), *torch.autograd.grad(o, leaves, d_o)

    def last_heads(tensors: Any) -> list[Tensor]:
        return [tensor[:, :, -(tensor.shape[2] // shape.heads) :].float() for tensor in tensors]

    def error(result: tuple[Any, tuple[Tensor, ...]]) -> float:
        """Against the torch route, on the last qk head and its value heads."""
        expected = step(
            last_heads(inputs), last_heads([d_o])[0], _OtherRanks(ranks), cp_context=result[0], backend="torch"
        )
        return worst_error(last_heads(result[1]), expected)

    others = _OtherRanks(ranks)
    contenders: dict[str, Any] = {
        "ours": lambda: (context, step(inputs, d_o, others, cp_context=context)),
        "undivided": lambda: (None, step(inputs, d_o, None)),
    }
    return Trial(contenders, error)


def cases(request: Request) -> Iterator[Case]:
    for standard in SHAPES:
        shape = replace(standard.asked(request), batch=1)
        for ranks in (8, 64):
            label = f"{'KDA' if shape.kda else 'GDN'} {shape} on each of {ranks} ranks"
            yield Case(
                "context-parallel", label, functools.partial(_trial, request, shape, ranks), baseline="undivided"
            )
