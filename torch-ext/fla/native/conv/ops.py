"""The convolution's routes."""

from collections.abc import Callable
from typing import Any

from ..runtime import hardware
from ..runtime.checks import Checks
from ..runtime.op import Op, empty_like, lazily
from ..runtime.routing import Route, takes_anything
from . import torch_route
from .call import ConvCall, Inputs, Options, check, empty_channels_last, span_of

MOST_SPAN = 9  # The kernels hold that many earlier inputs in registers.


def _unsupported(call: ConvCall) -> str | None:
    span = span_of(call.inputs, call.options)
    if not 1 <= span <= MOST_SPAN:
        return f"needs (width - 1) * dilation from 1 to {MOST_SPAN}, got {span}"
    return hardware.triton_unsupported(call.hardware, call.inputs.x.dtype)


def _launcher(name: str) -> Callable[..., Any]:
    return lazily(__package__, ".launchers", name)


CONVOLVE = Op(
    "causal_conv1d",
    Inputs,
    Options,
    check,
    routes=(
        Route("triton", _unsupported, _launcher("forward"), _launcher("backward"), _launcher("forward_saving")),
        Route("torch", takes_anything, torch_route.forward),
    ),
    empty_results=lambda inputs, _: [empty_channels_last(inputs.x)],
    check_values=lambda call: Checks(call.options.function).bounds_on_host(
        call.inputs.cu_seqlens, call.inputs.x.shape[2]
    ),
    empty_gradient=lambda name, tensor: empty_channels_last(tensor) if name == "x" else empty_like(name, tensor),
    inlines_torch_route=True,
)
UPDATE = Op(
    "causal_conv1d_update",
    Inputs,
    Options,
    check,
    routes=(Route("triton", _unsupported, _launcher("update")), Route("torch", takes_anything, torch_route.update)),
    empty_results=lambda inputs, _: [empty_channels_last(inputs.x)],
    writes="state",
    inlines_torch_route=True,
)
