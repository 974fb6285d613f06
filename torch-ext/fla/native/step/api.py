"""The public steps of a Gated DeltaNet block and of a KDA block."""

from torch import Tensor

from ..delta_rule.call import Variant
from .call import Inputs, Options
from .ops import STEP


def gated_delta_net_step(
    x: Tensor,
    z: Tensor,
    g: Tensor,
    beta: Tensor,
    conv_state: Tensor,
    state: Tensor,
    conv_weight: Tensor,
    norm_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    state_indices: Tensor | None = None,
    *,
    conv_bias: Tensor | None = None,
    conv_activation: str | None = "silu",
    norm_activation: str = "silu",
    eps: float = 1e-6,
    scale: float | None = None,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    token_state_indices: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """All that a Gated DeltaNet block does between its input projections and its output projection, in place.

    That is `causal_conv1d_update`, then `gated_delta_rule_update` with the L2 norm and both gates in the kernel, and
    then `rms_norm_gated` on each head. For sequences of up to 16 tokens it takes two launches.

    Args:
        x: [B, T, 2 H K + HV V], the projections to q, k and v side by side. The sizes follow from `state`.
        z: [B, T, HV V] or [B, T, HV, V], the projection to the norm's gate.
        g, beta: [B, T, HV] each, before their activations.
        conv_state: [rows, x's channels, width - 1 or more].
        state: [rows, HV, K, V], or [rows, HV, V, K] with `state_v_first`.
        conv_weight: [x's channels, width], or [x's channels, 1, width].
        norm_weight: [V].
        state_indices: [N], each sequence's row in both pools. Padding touches neither, and gives zeros.
        conv_state_indices: [N], the rows of `conv_state`, if they differ.
        norm_activation, eps: those of `rms_norm_gated`.

    The other arguments are those of the two updates.

    Returns:
        [B, T, HV V] in x's dtype.
    """
    weights, rows = (
        (conv_weight, norm_weight, A_log, dt_bias),
        (conv_state_indices, num_accepted_tokens, token_state_indices),
    )
    inputs = Inputs(x, z, g, beta, conv_state, state, *weights, state_indices, conv_bias, cu_seqlens, *rows)
    settings = scale, conv_activation, norm_activation, eps, None, allow_neg_eigval, state_v_first
    return STEP(inputs, Options("gated_delta_net_step", Variant.GDN, backend, *settings))[0]  # type: ignore[no-any-return]


def kda_step(
    x: Tensor,
    z: Tensor,
    g: Tensor,
    beta: Tensor,
    conv_state: Tensor,
    state: Tensor,
    conv_weight: Tensor,
    norm_weight: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    state_indices: Tensor | None = None,
    *,
    conv_bias: Tensor | None = None,
    conv_activation: str | None = "silu",
    norm_activation: str = "sigmoid",
    eps: float = 1e-6,
    scale: float | None = None,
    lower_bound: float | None = None,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    token_state_indices: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`gated_delta_net_step` with the gate of `chunk_kda`: `g` is [B, T, HV K] or [B, T, HV, K]."""
    weights, rows = (
        (conv_weight, norm_weight, A_log, dt_bias),
        (conv_state_indices, num_accepted_tokens, token_state_indices),
    )
    inputs = Inputs(x, z, g, beta, conv_state, state, *weights, state_indices, conv_bias, cu_seqlens, *rows)
    settings = scale, conv_activation, norm_activation, eps, lower_bound, allow_neg_eigval, state_v_first
    return STEP(inputs, Options("kda_step", Variant.KDA, backend, *settings))[0]  # type: ignore[no-any-return]
