"""One rank's work in a context-parallel training step, on a single device.

The other ranks are imagined to hold the same tokens, and a copy stands in for the gather, so the network's time is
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


def _gather_copies(everyone: list[Tensor], mine: Tensor, group: Any) -> None:
    torch._foreach_copy_(everyone, [mine] * len(everyone))


def _trial(request: Request, shape: Shape, ranks: int) -> Trial:
    inputs = list(make_inputs(shape, REGIMES["long memory"], request.device).values())
    d_o = torch.randn_like(inputs[2])
    with mock.patch.multiple(dist, get_rank=lambda group: ranks // 2, get_world_size=lambda group: ranks):
        context = fla_bundle.build_cp_context(torch.tensor([0, ranks * shape.length], device=request.device), None)
    op = fla_bundle.chunk_kda if shape.kda else fla_bundle.chunk_gated_delta_rule

    def step(tensors: list[Tensor], d_o: Tensor, **keywords: Any) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with mock.patch.object(dist, "all_gather", _gather_copies):
            o = op(*leaves, use_qk_l2norm_in_kernel=True, **keywords)[0]
            return o.detach(), *torch.autograd.grad(o, leaves, d_o)

    def last_heads(tensors: Any) -> list[Tensor]:
        return [tensor[:, :, -(tensor.shape[2] // shape.heads) :].float() for tensor in tensors]

    def error(result: tuple[Any, tuple[Tensor, ...]]) -> float:
        """Against the torch route, on the last qk head and its value heads."""
        expected = step(last_heads(inputs), *last_heads([d_o]), cp_context=result[0], backend="torch")
        return worst_error(last_heads(result[1]), expected)

    contenders: dict[str, Any] = {
        "ours": lambda: (context, step(inputs, d_o, cp_context=context)),
        "undivided": lambda: (None, step(inputs, d_o)),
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
