"""The convolution's routes."""

from collections.abc import Callable
from typing import Any

from ..runtime import hardware
from ..runtime.checks import Checks
from ..runtime.op import Op, empty_like, lazily
from ..runtime.routing import Route, takes_anything
from . import torch_route
from .call import ConvCall, Inputs, Options, UpdateCall, UpdateInputs, check, check_update, empty_channels_last, span_of

MOST_SPAN = 9  # The kernels hold that many earlier inputs in registers.
MOST_UPDATE_STATE = 32  # The decode kernel holds a whole state in them.


def _unsupported(call: ConvCall | UpdateCall) -> str | None:
    span = span_of(call.inputs, call.options)
    if not 1 <= span <= MOST_SPAN:
        return f"needs (width - 1) * dilation from 1 to {MOST_SPAN}, got {span}"
    return hardware.triton_unsupported(call.hardware, call.inputs.x.dtype)


def update_unsupported(call: UpdateCall) -> str | None:
    if (length := call.inputs.state.shape[2]) > MOST_UPDATE_STATE:
        return f"needs a conv_state of at most {MOST_UPDATE_STATE} inputs, got {length}"
    return _unsupported(call)


def _check_bounds(call: ConvCall | UpdateCall) -> None:
    Checks(call.options.function).bounds_on_host(call.inputs.cu_seqlens, call.inputs.x.shape[2])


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
    check_values=_check_bounds,
    empty_gradient=lambda name, tensor: empty_channels_last(tensor) if name == "x" else empty_like(name, tensor),
    inlines_torch_route=lambda inputs: True,
)
UPDATE = Op(
    "causal_conv1d_update",
    UpdateInputs,
    Options,
    check_update,
    routes=(
        Route("triton", update_unsupported, _launcher("update")),
        Route("torch", takes_anything, torch_route.update),
    ),
    empty_results=lambda inputs, _: [empty_channels_last(inputs.x) if inputs.out is None else None],
    writes=("state", "out"),
    check_values=_check_bounds,
    inlines_torch_route=lambda inputs: not inputs.reads_indices,
)
