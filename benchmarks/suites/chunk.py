"""GDN and KDA over whole sequences: with the final state returned."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import fla_bundle
import torch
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
# Qwen3.5 has 16/32 heads, or 16/48 at 27B, and tensor parallel divides those. Kimi Linear has 32.
HEADLINE = (GDN_ONE, replace(GDN_ONE, value_heads=48), GDN, GDN_LONG, KDA_NARROW, KDA)
MIXED = (5000, 37, 1200, 8192, 64, 700, 1, 3100, 255, 2048, 513, 4096, 90, 1500, 5972)


def _packed(shape: Shape, *lengths: int) -> Shape:
    return replace(shape, batch=1, length=sum(lengths), packed=lengths)


def _as_engines_call(training: bool) -> list[Shape]:
    """Megatron and the serving engines normalise q and k first. The peers run on these rows."""
    shapes = [GDN_ONE, GDN, GDN_LONG, KDA]
    if not training:
        shapes += [replace(GDN_ONE, heads=heads, value_heads=values) for heads, values in ((16, 48), (16, 16), (4, 16))]
        shapes += [_packed(GDN, *[1024] * 8), _packed(GDN, 31744, 512, 512)]
        shapes += [_packed(KDA_NARROW, *[1024] * 8), _packed(KDA, *[4096] * 8)]
    return [replace(shape, normalised=True) for shape in shapes]


def _others(shape: Shape) -> list[Shape]:
    """Shapes that users run and that nothing was tuned for."""
    return [
        replace(shape, batch=1, length=512),
        replace(shape, batch=1, length=2048),
        _packed(shape, *MIXED),
        replace(shape, views=True),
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


def _by_qk_head(gradient: Tensor, shape: Shape) -> Tensor:
    """A peer that was given q and k repeated has their gradients for each value head."""
    return gradient.float().unflatten(2, (shape.heads, -1)).sum(3)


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
                contenders[name] = _step(peer.forward, peer.inputs, d_o)
    reference = functools.cache(lambda: _reference(shape, inputs, d_o))

    def error(result: Any) -> float:
        o, final, *gradients = result
        summed = [_by_qk_head(gradient, shape) for gradient in gradients[:2]]
        return worst_error((o, final, *summed, *gradients[2:]), reference())

    read, output = sum(tensor.nbytes for tensor in inputs), named["v"].nbytes
    return Trial(contenders, error, floor_bytes=3 * read + 2 * output if training else read + output)


def _shapes(request: Request, training: bool) -> dict[Shape, bool]:
    """Each with whether it runs in both regimes."""
    if request.custom:
        main, others = [GDN.asked(request), KDA.asked(request)], []
    else:
        main = [*HEADLINE, *_as_engines_call(training)]
        others = [*_others(GDN), *_others(KDA), replace(KDA, resets=True), replace(KDA, heads=32)]
        others += [replace(KDA, heads=12, value_heads=12)]
        others += [replace(shape, length=10 * shape.length) for shape in (GDN_LONG, KDA)]
        if this_card().arch == "sm90":  # The default of `fla.layers.GatedDeltaNet`, for which only Hopper has room.
            others.append(Shape(False, 4, 8192, 6, 6, 256, 512))
    shapes = dict.fromkeys(main, True) | dict.fromkeys(others, False)
    return {replace(shape, normalised=True): both for shape, both in shapes.items()} if request.normalised else shapes


def cases(request: Request) -> Iterator[Case]:
    for training in (False, True):
        for shape, in_both in _shapes(request, training).items():
            op = ("kda" if shape.kda else "gdn") + ("-training" if training else "-forward")
            for regime in REGIMES if in_both else ["long memory"]:
                setup = functools.partial(_trial, request, shape, REGIMES[regime], training)
                is_main = shape in HEADLINE or (not training and shape in _as_engines_call(True))
                yield Case(op, str(shape), setup, regime, headline=is_main)
    for shape in _shapes(request, True) if request.custom else (GDN, GDN_LONG, KDA):
        # Pinned, upstream would skip the autotuning that its users wait for.
        setup = functools.partial(_trial, request, shape, REGIMES["long memory"], True, request.autotune)
        yield Case("first-step", f"{'KDA' if shape.kda else 'GDN'} {shape}", setup, clock="cold")
