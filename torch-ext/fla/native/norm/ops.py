"""The gated norm's routes."""

from ..runtime import hardware
from ..runtime.op import Op, lazily
from ..runtime.routing import Route, takes_anything
from . import torch_route
from .call import Inputs, NormCall, Options, check

MOST_CHANNELS = 8192  # A row has to fit in registers.


def _unsupported(call: NormCall) -> str | None:
    x = call.inputs.x
    if x.shape[-1] > MOST_CHANNELS:
        return f"needs at most {MOST_CHANNELS} channels, got {x.shape[-1]}"
    return hardware.triton_unsupported(call.hardware, x.dtype)


NORM = Op(
    "rms_norm_gated",
    Inputs,
    Options,
    check,
    routes=(
        Route(
            "triton",
            _unsupported,
            lazily(__package__, ".launchers", "forward"),
            lazily(__package__, ".launchers", "backward"),
        ),
        Route("torch", takes_anything, torch_route.forward),
    ),
    empty_results=lambda inputs, _: [inputs.x.new_empty(inputs.x.shape)],
    inlines_torch_route=lambda inputs: True,
)
