"""The host time of calls whose length or table width changes every time, as in packed training and in serving."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import fla_bundle
import torch
from harness.cases import Case, Request, Trial
from harness.delta_rule import REGIMES, Shape, make_inputs, worst_error
from torch import Tensor

from suites import mla

OPS = {"new-length": "Host time of an eager call with a new length or table width"}
COUNT = 1000  # There are more sizes than timed calls, so none comes twice.
Call = Callable[..., Tensor]


def _chunk_calls(shape: Shape, training: bool, device: torch.device) -> list[Call]:
    inputs = make_inputs(shape, REGIMES["long memory"], device).values()
    op = fla_bundle.chunk_kda if shape.kda else fla_bundle.chunk_gated_delta_rule

    def call(x: list[Tensor], cu_seqlens: Tensor, backend: str = "auto") -> Tensor:
        o = op(*x, cu_seqlens=cu_seqlens, use_qk_l2norm_in_kernel=True, backend=backend)[0]
        return torch.autograd.grad(o, x, o.detach())[2] if training else o

    lengths = range(shape.length, max(0, shape.length - COUNT), -1)
    return [
        functools.partial(
            call,
            [tensor[:, :length].detach().requires_grad_(training) for tensor in inputs],
            torch.tensor([0, length // 3, length], dtype=torch.int32, device=device),
        )
        for length in lengths
    ]


def _mla_calls(shape: mla.Shape, device: torch.device) -> list[Call]:
    (call,) = mla.make_calls(shape, 64, 1, device)
    tables = (torch.nn.functional.pad(call["block_tables"], (0, more)) for more in range(COUNT))
    return [functools.partial(fla_bundle.mla_decode_fwd, **call | {"block_tables": table}) for table in tables]


def _trial(make_calls: Callable[[], list[Call]]) -> Trial:
    calls = make_calls()

    def next_of(turns: Iterator[Call]) -> tuple[Call, Tensor]:
        call = next(turns)
        return call, call()

    def error(result: Any) -> float:
        return worst_error([result[1]], [result[0](backend="torch").float()])

    turns = {"ours": itertools.cycle(calls), "repeated": itertools.repeat(calls[0])}
    return Trial({name: functools.partial(next_of, each) for name, each in turns.items()}, error)


def cases(request: Request) -> Iterator[Case]:
    rows: dict[str, Callable[[], list[Call]]] = {}
    for standard, training in itertools.product([Shape(False, 1, 1200, 16, 32), Shape(True, 1, 1200, 32, 32)], [0, 1]):
        shape = dataclasses.replace(standard.asked(request), batch=1)
        passes = "forward + backward" if training else "forward"
        label = f"{'KDA' if shape.kda else 'GDN'} {passes}, packed, up to {shape}"
        rows[label] = functools.partial(_chunk_calls, shape, bool(training), request.device)
    latent = mla.Shape(((request.batch or 1, request.length or 4096),), request.heads or 16)
    rows[f"MLA {latent}"] = functools.partial(_mla_calls, latent, request.device)
    for label, make_calls in rows.items():
        yield Case("new-length", label, functools.partial(_trial, make_calls), clock="host", baseline="repeated")
