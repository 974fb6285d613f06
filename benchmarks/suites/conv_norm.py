"""The convolution and the gated norm, at the widths of a Qwen3.5 block."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import fla_bundle
import torch
from harness.cases import Case, Request, Trial, in_layers
from harness.delta_rule import worst_error
from harness.upstream_layers import upstream
from support.layer_ops import convolution, gated_norm
from torch import Tensor

OPS = {
    "conv": "Causal convolution (width 4, SiLU)",
    "norm": "Gated RMS norm",
}


def _random(request: Request, *shape: int) -> Tensor:
    return torch.randn(shape, device=request.device, dtype=torch.bfloat16 if request.device.type == "cuda" else None)


def _trial(functions: dict[str, Callable[..., Tensor]], reference: Any, inputs: list[Tensor], backward: bool) -> Trial:
    cotangent = torch.randn_like(inputs[0])

    def step(function: Callable[..., Tensor], *leaves: Tensor) -> tuple[Tensor, ...]:
        y = function(*leaves)
        return (y.detach(), *torch.autograd.grad(y, leaves, cotangent.to(y.dtype))) if backward else (y,)

    expected = functools.cache(lambda: step(reference, *(x.detach().float().requires_grad_(backward) for x in inputs)))
    read = sum(x.nbytes for x in inputs)
    moved = 3 * read + 2 * cotangent.nbytes if backward else read + cotangent.nbytes
    leaves = [x.requires_grad_(backward) for x in inputs]
    names = functions if cotangent.is_cuda else ["ours"]
    contenders: dict[str, Any] = {name: functools.partial(step, functions[name], *leaves) for name in names}
    return Trial(contenders, lambda result: worst_error(result, expected()), moved)


def _conv(request: Request, batch: int, tokens: int, channels: int, backward: bool, sequences: int) -> Trial:
    lengths = [len(part) for part in torch.arange(tokens).tensor_split(sequences)]
    bounds = torch.tensor([0, *lengths], device=request.device).cumsum(0).int() if sequences > 1 else None
    functions = {
        "ours": lambda x, w: fla_bundle.causal_conv1d_fn(x, w, None, "silu", cu_seqlens=bounds),
        "upstream": lambda x, w: upstream()["causal_conv1d_fn"](None, x, w, None, "silu", cu_seq_lens_q=bounds),
    }
    inputs = [_random(request, batch, tokens, channels).mT, _random(request, channels, 4)]
    return _trial(functions, functools.partial(convolution, activation="silu", lengths=lengths), inputs, backward)


def _update(request: Request, batch: int, channels: int) -> Trial:
    x, weight = _random(request, batch, 1, channels).mT, _random(request, channels, 4)
    start = _random(request, batch, channels, 4)
    state = start.clone()
    expected = convolution(x.float(), weight.float(), None, start.float(), "silu"), torch.cat([start[..., 1:], x], 2)
    contenders: dict[str, Any] = {"ours": lambda: fla_bundle.causal_conv1d_update(x, state, weight, None, "silu")}
    if x.is_cuda:
        contenders["upstream"] = lambda: upstream()["causal_conv1d_update"](None, x, state, weight, None, "silu")
    return Trial(contenders, lambda y: worst_error((y, state), expected), reset=lambda: state.copy_(start))


def _norm(request: Request, rows: int, channels: int, backward: bool) -> Trial:
    functions = {
        "ours": fla_bundle.rms_norm_gated,
        "upstream": lambda x, g, w: upstream()["rms_norm_gated"](x, g, w, None),
    }
    inputs = [_random(request, rows, channels), _random(request, rows, channels), _random(request, channels)]
    return _trial(functions, gated_norm, inputs, backward)


def cases(request: Request) -> Iterator[Case]:
    batch, tokens = request.batch or 1, request.length or 8192
    heads, size = request.value_heads or request.heads or 32, request.value_size or 128
    channels = 2 * heads * size
    for backward, label in (False, "forward"), (True, "forward + backward"):
        for sequences in [1] if request.custom else [1, 11]:
            shape = f"{label} {batch}×{tokens}×{channels}" + (f", {sequences} packed" if sequences > 1 else "")
            yield Case("conv", shape, functools.partial(_conv, request, batch, tokens, channels, backward, sequences))
        setup = functools.partial(_norm, request, batch * tokens * heads, size, backward)
        yield Case("norm", f"{label} {batch}×{tokens}×{heads}×{size}", setup)
    many = request.batch or 64
    step = functools.partial(in_layers, lambda: _update(request, many, channels))
    yield Case("conv", f"decode {many}×{channels}, graph", step, clock="graph")
    yield Case("conv", f"decode {batch}×{channels}, host time", lambda: _update(request, batch, channels), clock="host")
    one_token = functools.partial(_norm, request, batch * heads, size, False)
    yield Case("norm", f"decode {batch}×{heads}×{size}, host time", one_token, clock="host")
