"""The public causal convolution, and its decode step."""

from torch import Tensor

from ..context import CPContext
from ..runtime.checks import Checks
from ..runtime.eager import needs_grad
from . import context_parallel
from .call import Inputs, Options, UpdateInputs, check_update
from .ops import CONVOLVE, MOST_UPDATE_STATE, UPDATE
from .torch_route import moved_on


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    dilation: int = 1,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cp_context: CPContext | None = None,
    backend: str = "auto",
) -> Tensor:
    """A causal depthwise convolution along the tokens, then an activation, computed in float32.

    Args:
        x: `[batch, channels, tokens]`; fastest as the transpose of a `[batch, tokens, channels]` projection.
        weight: `[channels, width]`. The last tap lies on the current token.
        bias: `[channels]`.
        activation: None, or "silu" ("swish" is the same).
        dilation: tokens from one tap to the next.
        initial_state: `[batch, channels, (width - 1) * dilation or more]`, the inputs before the first token.
        cu_seqlens: `[sequences + 1]`, the bounds of the sequences that are packed in a batch of 1. Tokens outside
            them are padding, with zero outputs and gradients.
        seq_idx: `[batch, tokens]`, another way to pack: a sequence starts wherever it changes.
        cp_context: from `build_cp_context`; `x` then holds this rank's tokens.
        backend: "auto", "triton" or "torch".

    At most one of `initial_state`, `cu_seqlens`, `seq_idx` and `cp_context` may be given.

    Returns:
        A tensor of x's shape and dtype, whose transpose `[batch, tokens, channels]` is contiguous.
    """
    inputs = Inputs(x, weight, bias, initial_state, cu_seqlens, seq_idx)
    options = Options("causal_conv1d_fn", activation, dilation, backend)
    starts = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "seq_idx": seq_idx, "cp_context": cp_context}
    given = [name for name, value in starts.items() if value is not None]
    if len(given) > 1:
        Checks(options.function).fail(f"{' and '.join(given)} each say what precedes a token; give only one")
    if cp_context is not None:
        return context_parallel.convolve(inputs, options, cp_context)
    return CONVOLVE(inputs, options)[0]  # type: ignore[no-any-return]


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Continue `causal_conv1d_fn` from `conv_state`, and move that on in place.

    Args:
        x: `[batch, channels, tokens]`, or `[batch, channels]` for one token.
        conv_state: `[batch, channels, width - 1 or more]`, the latest inputs, oldest first. With `state_indices` it
            is a pool of any number of rows.
        weight, bias, activation, cu_seqlens, backend: as for `causal_conv1d_fn`.
        state_indices, has_initial_state, final_state_indices, checkpoint_offsets, checkpoint_indices: a server's
            rows, as for `gated_delta_rule_update`.
        num_accepted_tokens: `[sequences]`, for speculative decoding: how many tokens of each sequence's last call
            are kept, from 1 to the state's room, which is its length - width + 2. After a longer call, give the room.
            Each call on such a row must have this argument, as it fills the row from the front.
        out: a buffer for the result.

    Returns:
        A tensor of x's shape and dtype, or `out`. Only a call with none of the keywords but `backend` has gradients.
    """
    is_one_token = isinstance(x, Tensor) and x.ndim == 2
    x, into = (x[:, :, None], out[..., None] if isinstance(out, Tensor) else out) if is_one_token else (x, out)
    rows = state_indices, has_initial_state, final_state_indices, checkpoint_offsets, checkpoint_indices
    inputs = UpdateInputs(x, weight, bias, conv_state, cu_seqlens, *rows, num_accepted_tokens, into)
    options = Options("causal_conv1d_update", activation, 1, backend)
    is_wide = isinstance(conv_state, Tensor) and conv_state.ndim == 3 and conv_state.shape[2] > MOST_UPDATE_STATE
    if (is_wide or needs_grad(*inputs[:4])) and all(each is None for each in inputs[4:]):
        y = _update_by_copying(inputs, options)
    else:
        (y,) = UPDATE(inputs, options)
    return out if out is not None else y[:, :, 0] if is_one_token else y


def _update_by_copying(inputs: UpdateInputs, options: Options) -> Tensor:
    check_update(inputs, options, needs_grad=False)
    before = inputs.state.clone()
    y: Tensor = CONVOLVE(Inputs(inputs.x, inputs.weight, inputs.bias, before), options)[0]
    inputs.state.copy_(moved_on(before, inputs.x))
    return y
