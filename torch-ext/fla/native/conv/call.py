"""The convolution's arguments, and their checks."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.checks import FLOATS, INDICES, Checks
from ..runtime.routing import Call

# Two values of `seq_idx` that stand for no sequence. Padding gets zeros, and has no effect on anything else.
PADDING = -(2**31)
INVALID = PADDING + 1  # It gets NaN.
_ACTIVATIONS = (None, "silu", "swish")


class Inputs(NamedTuple):
    x: Tensor  # [batch, channels, tokens]
    weight: Tensor  # [channels, width]
    bias: Tensor | None = None  # [channels]
    state: Tensor | None = None  # [batch, channels, span or more], the inputs before the first token
    cu_seqlens: Tensor | None = None  # [sequences + 1]
    seq_idx: Tensor | None = None  # [batch, tokens]


class Options(NamedTuple):
    function: str
    activation: str | None = None
    dilation: int = 1
    backend: str = "auto"


ConvCall = Call[Inputs, Options]


def span_of(inputs: Inputs, options: Options) -> int:
    """How many earlier inputs a token's output depends on."""
    return (inputs.weight.shape[1] - 1) * options.dilation


def empty_channels_last(x: Tensor) -> Tensor:
    """Like `x` [B, D, T], and contiguous as [B, T, D]."""
    _, channels, tokens = x.shape
    return x.new_empty_strided(x.shape, (tokens * channels, 1, channels))


def check(inputs: Inputs, options: Options, needs_grad: bool) -> tuple[Inputs, Options]:
    checks, is_update = Checks(options.function), options.function == "causal_conv1d_update"
    x = checks.tensor("x", inputs.x, FLOATS, ("batch", "channels", "tokens"))
    batch, channels, tokens = x.shape
    if checks.tensor("weight", inputs.weight, FLOATS, (channels, "width"), "x's channels, width").shape[1] == 0:
        checks.refuse("weight", "have at least one tap", list(inputs.weight.shape))
    if inputs.bias is not None:
        checks.tensor("bias", inputs.bias, FLOATS, (channels,))
    checks.one_of("activation", options.activation, _ACTIVATIONS)
    checks.integer("dilation", options.dilation, 1)
    if inputs.state is not None or is_update:
        name, span = "conv_state" if is_update else "initial_state", span_of(inputs, options)
        state = checks.tensor(name, inputs.state, FLOATS)
        if state.ndim != 3 or state.shape[:2] != x.shape[:2] or state.shape[2] < span:
            checks.refuse(name, f"have shape [{batch}, {channels}, {span} or more]", list(state.shape))
        if is_update:
            checks.writable(name, state)
    if inputs.cu_seqlens is not None:
        if checks.cu_seqlens(inputs.cu_seqlens).shape[0] < 2:
            checks.refuse("cu_seqlens", "bound at least one sequence", list(inputs.cu_seqlens.shape))
        if batch != 1:
            checks.fail(f"with cu_seqlens, x must have batch size 1, got {batch}")
    if inputs.seq_idx is not None:
        checks.tensor("seq_idx", inputs.seq_idx, INDICES, (batch, tokens))
    return inputs, options
