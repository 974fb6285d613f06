"""The public causal convolution, and its decode step."""

from typing import Any

from torch import Tensor

from ..context import CPContext
from ..runtime.checks import Checks
from ..runtime.eager import needs_grad
from . import context_parallel
from .call import Inputs, Options, check
from .ops import CONVOLVE, UPDATE
from .torch_route import moved_on

MOST_UPDATE_TOKENS = 16  # the decode kernel takes them one by one
MOST_UPDATE_STATE = 16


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
    backend: str = "auto",
) -> Tensor:
    """Continue `causal_conv1d_fn` from `conv_state`, and move that on in place.

    Args:
        x: `[batch, channels, tokens]`, or `[batch, channels]` for one token.
        conv_state: `[batch, channels, width - 1 or more]`, the latest inputs, oldest first.
        weight, bias, activation, backend: as for `causal_conv1d_fn`.

    Returns:
        A tensor of x's shape and dtype.
    """
    if isinstance(x, Tensor) and x.ndim == 2:
        return causal_conv1d_update(x[:, :, None], conv_state, weight, bias, activation, backend=backend)[:, :, 0]
    inputs, options = Inputs(x, weight, bias, conv_state), Options("causal_conv1d_update", activation, 1, backend)
    if _is_short(x, MOST_UPDATE_TOKENS) and _is_short(conv_state, MOST_UPDATE_STATE) and not needs_grad(*inputs):
        return UPDATE(inputs, options)[0]  # type: ignore[no-any-return]
    check(inputs, options, needs_grad=False)
    before = conv_state.clone()
    y = CONVOLVE(Inputs(x, weight, bias, before), options)[0]
    conv_state.copy_(moved_on(before, x))
    return y  # type: ignore[no-any-return]


def _is_short(tensor: Any, most: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.ndim == 3 and tensor.shape[2] <= most
