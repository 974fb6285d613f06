"""The convolution's arguments, and their checks."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.checks import FLOATS, INDICES, Checks
from ..runtime.pool import Rows, check_rows
from ..runtime.routing import Call

# Two values of `seq_idx` that stand for no sequence. Padding gets zeros, and has no effect on anything else.
PADDING = -(2**31)
INVALID = PADDING + 1  # It gets NaN.
MOST_UPDATE_TOKENS = 16  # The decode kernel takes them one by one.
_ACTIVATIONS = (None, "silu", "swish")


class Inputs(NamedTuple):
    x: Tensor  # [batch, channels, tokens]
    weight: Tensor  # [channels, width]
    bias: Tensor | None = None  # [channels]
    state: Tensor | None = None  # [batch, channels, span or more], the inputs before the first token
    cu_seqlens: Tensor | None = None  # [sequences + 1]
    seq_idx: Tensor | None = None  # [batch, tokens]


class UpdateInputs(NamedTuple):
    """For an update in place. The five from `state_indices` on are those of `Rows`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor  # [rows, channels, span or more]
    cu_seqlens: Tensor | None = None
    state_indices: Tensor | None = None
    has_initial_state: Tensor | None = None
    final_state_indices: Tensor | None = None
    checkpoint_offsets: Tensor | None = None
    checkpoint_indices: Tensor | None = None
    num_accepted_tokens: Tensor | None = None  # [sequences]
    out: Tensor | None = None

    @property
    def rows(self) -> Rows:
        return Rows(*self[5:10])

    @property
    def reads_indices(self) -> bool:
        return self.cu_seqlens is not None or self.num_accepted_tokens is not None or self.rows.are_given

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def room(self) -> int:
        """The most tokens of a draft of which any number can be accepted."""
        return self.state.shape[2] - self.weight.shape[1] + 2

    @property
    def may_be_long(self) -> bool:
        """Whether the kernel for prompts is worth starting. The host does not know the lengths of packed sequences."""
        others = 0 if self.cu_seqlens is None else self.sequences - 1
        return self.x.shape[2] > MOST_UPDATE_TOKENS + others * (1 if self.num_accepted_tokens is None else self.room)


class Options(NamedTuple):
    function: str
    activation: str | None = None
    dilation: int = 1
    backend: str = "auto"


ConvCall = Call[Inputs, Options]
UpdateCall = Call[UpdateInputs, Options]


def span_of(inputs: Inputs | UpdateInputs, options: Options) -> int:
    """How many earlier inputs a token's output depends on."""
    return (inputs.weight.shape[1] - 1) * options.dilation


def empty_channels_last(x: Tensor) -> Tensor:
    """Like `x` [B, D, T], and contiguous as [B, T, D]."""
    _, channels, tokens = x.shape
    return x.new_empty_strided(x.shape, (tokens * channels, 1, channels))


def _check_tokens(checks: Checks, inputs: Inputs | UpdateInputs, options: Options) -> None:
    batch, channels, _ = checks.tensor("x", inputs.x, FLOATS, ("batch", "channels", "tokens")).shape
    if checks.tensor("weight", inputs.weight, FLOATS, (channels, "width"), "x's channels, width").shape[1] == 0:
        checks.refuse("weight", "have at least one tap", list(inputs.weight.shape))
    if inputs.bias is not None:
        checks.tensor("bias", inputs.bias, FLOATS, (channels,))
    checks.one_of("activation", options.activation, _ACTIVATIONS)
    checks.integer("dilation", options.dilation, 1)
    if inputs.cu_seqlens is not None:
        if checks.cu_seqlens(inputs.cu_seqlens).shape[0] < 2:
            checks.refuse("cu_seqlens", "bound at least one sequence", list(inputs.cu_seqlens.shape))
        if batch != 1:
            checks.fail(f"with cu_seqlens, x must have batch size 1, got {batch}")


def _check_state(checks: Checks, name: str, state: Tensor | None, rows: int | None, channels: int, span: int) -> None:
    shape = checks.tensor(name, state, FLOATS).shape
    if len(shape) != 3 or (rows is not None and shape[0] != rows) or shape[1] != channels or shape[2] < span:
        expected = f"[{'rows' if rows is None else rows}, {channels}, {span} or more]"
        checks.refuse(name, f"have shape {expected}", list(shape))


def check(inputs: Inputs, options: Options, needs_grad: bool) -> tuple[Inputs, Options]:
    checks = Checks(options.function)
    _check_tokens(checks, inputs, options)
    batch, channels, tokens = inputs.x.shape
    if inputs.state is not None:
        _check_state(checks, "initial_state", inputs.state, batch, channels, span_of(inputs, options))
    if inputs.seq_idx is not None:
        checks.tensor("seq_idx", inputs.seq_idx, INDICES, (batch, tokens))
    return inputs, options


def check_update(inputs: UpdateInputs, options: Options, needs_grad: bool) -> tuple[UpdateInputs, Options]:
    checks = Checks(options.function)
    _check_tokens(checks, inputs, options)
    rows = inputs.sequences if inputs.state_indices is None else None
    _check_state(checks, "conv_state", inputs.state, rows, inputs.x.shape[1], span_of(inputs, options))
    check_rows(checks, inputs.rows, "conv_state", inputs.state, inputs.sequences)
    if inputs.num_accepted_tokens is not None:
        checks.tensor("num_accepted_tokens", inputs.num_accepted_tokens, INDICES, (inputs.sequences,), "N")
    if inputs.out is not None:
        checks.writable("out", checks.tensor("out", inputs.out, FLOATS, inputs.x.shape))
    if needs_grad:
        checks.fail("an update on a pool or into out gives no gradients; call it under torch.no_grad()")
    return inputs, options
