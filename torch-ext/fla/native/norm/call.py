"""The gated norm's arguments, and their checks."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.checks import FLOATS, Checks
from ..runtime.routing import Call

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


class Inputs(NamedTuple):
    x: Tensor  # [..., channels]
    g: Tensor  # [..., channels]
    weight: Tensor  # [channels]
    bias: Tensor | None = None  # [channels]


class Options(NamedTuple):
    activation: str = "silu"
    eps: float = 1e-6
    backend: str = "auto"
    function: str = "rms_norm_gated"


NormCall = Call[Inputs, Options]


def check(inputs: Inputs, options: Options, needs_grad: bool) -> tuple[Inputs, Options]:
    checks = Checks(options.function)
    x = checks.tensor("x", inputs.x, FLOATS)
    if x.ndim == 0 or x.shape[-1] == 0:
        checks.refuse("x", "have shape [..., channels] with at least one channel", list(x.shape))
    checks.tensor("g", inputs.g, FLOATS, x.shape)
    checks.tensor("weight", inputs.weight, FLOATS, x.shape[-1:])
    if inputs.bias is not None:
        checks.tensor("bias", inputs.bias, FLOATS, x.shape[-1:])
    checks.one_of("activation", options.activation, tuple(_ACTIVATIONS))
    if not isinstance(options.eps, (float, int)) or not options.eps >= 0:
        checks.refuse("eps", "be a number of at least 0", repr(options.eps))
    return inputs, Options(_ACTIVATIONS[options.activation], float(options.eps), options.backend)
