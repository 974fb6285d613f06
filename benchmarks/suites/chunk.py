"""GDN and KDA over whole sequences: with the final state returned."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import fla_bundle
import torch
import torch.nn.functional as F
from harness.cases import Case, Request, Trial
from harness.delta_rule import REGIMES, Forward, Shape, installed_peers, make_inputs, worst_error
from support import pins
from support.cards import route_of, this_card
from torch import Tensor
from torch.utils.checkpoint import checkpoint

OPS = {
    "gdn-forward": "GDN forward",
    "kda-forward": "KDA forward",
    "gdn-training": "GDN forward + backward",
    "kda-training": "KDA forward + backward",
    "first-step": "First forward + backward with an empty Triton cache",
}
GDN, GDN_LONG, KDA = Shape(False, 4, 8192, 16, 32), Shape(False, 1, 32768, 2, 8), Shape(True, 1, 8192, 64, 64)
GDN_ONE, KDA_NARROW = replace(GDN, batch=1), replace(KDA, heads=32, value_heads=32)
HEADLINE = (GDN_ONE, GDN, GDN_LONG, KDA_NARROW, KDA)
MIXED = (5000, 37, 1200, 8192, 64, 700, 1, 3100, 255, 2048, 513, 4096, 90, 1500, 5972)


def _others(shape: Shape) -> list[Shape]:
    """Shapes that users run and that nothing was tuned for."""
    return [
        replace(shape, batch=1, length=512),
        replace(shape, batch=1, length=2048),
        replace(shape, batch=1, length=sum(MIXED), packed=MIXED),
        replace(shape, views=True),
        replace(shape, batch=1, normalised=True),
        replace(shape, key_size=64, value_size=64),
        replace(shape, key_size=96, value_size=192),
    ]


def _op(module: Any, shape: Shape, cu_seqlens: Tensor | None, **keywords: Any) -> Forward:
    op = module.chunk_kda if shape.kda else module.chunk_gated_delta_rule
    keywords.update(use_qk_l2norm_in_kernel=not shape.normalised, output_final_state=True, cu_seqlens=cu_seqlens)
    return functools.partial(op, **keywords)


def _step(forward: Forward, inputs: list[Tensor], d_o: Tensor | None) -> Any:
    """A function that returns o, the final state and, with `d_o`, the five gradients."""
    if d_o is None:
        return functools.partial(forward, *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step() -> tuple[Tensor, ...]:
        o, final = forward(*leaves)
        return o.detach(), final.detach(), *torch.autograd.grad(o, leaves, d_o)

    return step


def _in_spans(shape: Shape, span: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The torch route, of which autograd keeps only `span` tokens at a time."""
    forward, outputs, finals = _op(fla_bundle, shape, None, backend="torch"), [], []
    for sequence in zip(*(tensor.split(shape.packed or shape.length, 1) for tensor in inputs), strict=True):
        state: Any = None
        for part in zip(*(tensor.split(span, 1) for tensor in sequence), strict=True):
            o, state = checkpoint(forward, *part, initial_state=state, use_reentrant=False)
            outputs.append(o)
        finals.append(state)
    return torch.cat(outputs, 1), torch.cat(finals)


def _reference(shape: Shape, inputs: list[Tensor], d_o: Tensor | None) -> Any:
    """The torch route in float32, which shares no arithmetic with the kernels."""
    device = inputs[0].device
    forward = _op(fla_bundle, shape, shape.cu_seqlens(device), backend="torch")
    if d_o is not None and device.type == "cuda":
        torch.cuda.empty_cache()
        saved = inputs[2][:, 0].numel() * (400 if shape.kda else 100)  # roughly the bytes kept for each token
        fitting = torch.cuda.mem_get_info()[0] // saved
        if 2 * shape.length > fitting:
            forward = functools.partial(_in_spans, shape, max(1, fitting // 8))
    return _step(forward, [tensor.float() for tensor in inputs], None if d_o is None else d_o.float())()


class _FromPeer(tuple):  # type: ignore[type-arg]
    """A result whose gradients of q and k are by the normalised ones, perhaps for each value head."""


def _through_norm(raw: Tensor, gradient: Tensor, shape: Shape) -> Tensor:
    raw = raw.float().requires_grad_()
    summed = gradient.float().unflatten(2, (raw.shape[2], -1)).sum(3)
    return summed if shape.normalised else torch.autograd.grad(F.normalize(raw, dim=-1), raw, summed)[0]


def _trial(request: Request, shape: Shape, decay: float, training: bool, rivals: bool = True) -> Trial:
    named = make_inputs(shape, decay, request.device)
    inputs, cu_seqlens = list(named.values()), shape.cu_seqlens(request.device)
    d_o = torch.randn_like(named["v"]) if training else None
    contenders = {"ours": _step(_op(fla_bundle, shape, cu_seqlens), inputs, d_o)}
    if request.device.type == "cuda" and rivals:
        few_heads = shape.batch * shape.value_heads <= 8
        pins.select("kda-1x8192-64/64" if shape.kda else "gdn-1x32768-2/8" if few_heads else "gdn-4x8192-16/32")
        contenders["upstream"] = _step(_op(fla_bundle.ops, shape, cu_seqlens), inputs, d_o)
        if (
            shape in (GDN, GDN_LONG, KDA)
            and route_of(this_card(), _op(fla_bundle, shape, cu_seqlens), *inputs) == "gluon"
        ):
            contenders["our Triton route"] = _step(_op(fla_bundle, shape, cu_seqlens, backend="triton"), inputs, d_o)
        for name, peer in installed_peers(shape, named).items():
            if peer.has_backward or not training:
                step = _step(peer.forward, peer.inputs, d_o)
                contenders[name] = lambda step=step: _FromPeer(step())
    reference = functools.cache(lambda: _reference(shape, inputs, d_o))

    def error(result: Any) -> float:
        if training and isinstance(result, _FromPeer):
            result = (
                *result[:2],
                _through_norm(inputs[0], result[2], shape),
                _through_norm(inputs[1], result[3], shape),
                *result[4:],
            )
        return worst_error(result, reference())

    read, output = sum(tensor.nbytes for tensor in inputs), named["v"].nbytes
    return Trial(contenders, error, floor_bytes=3 * read + 2 * output if training else read + output)


def cases(request: Request) -> Iterator[Case]:
    if request.custom:
        shapes = both_regimes = [GDN.asked(request), KDA.asked(request)]
    else:
        both_regimes = list(HEADLINE)
        tenfold = [replace(shape, length=10 * shape.length) for shape in (GDN_LONG, KDA)]
        shapes = [*HEADLINE, *_others(GDN), *_others(KDA), replace(KDA, resets=True), *tenfold]
        if this_card().arch == "sm90":  # The default of `fla.layers.GatedDeltaNet`, for which only Hopper has room.
            shapes.append(Shape(False, 4, 8192, 6, 6, 256, 512))
    if request.normalised:
        shapes = list(dict.fromkeys(replace(shape, normalised=True) for shape in shapes))
    for training in (False, True):
        for shape in shapes:
            op = ("kda" if shape.kda else "gdn") + ("-training" if training else "-forward")
            for regime in REGIMES if shape in both_regimes else ["long memory"]:
                setup = functools.partial(_trial, request, shape, REGIMES[regime], training)
                yield Case(op, str(shape), setup, regime, headline=shape in HEADLINE)
    for shape in both_regimes if request.custom else (GDN, GDN_LONG, KDA):
        # Pinned, upstream would skip the autotuning that its users wait for.
        setup = functools.partial(_trial, request, shape, REGIMES["long memory"], True, request.autotune)
        yield Case("first-step", f"{'KDA' if shape.kda else 'GDN'} {shape}", setup, clock="cold")
