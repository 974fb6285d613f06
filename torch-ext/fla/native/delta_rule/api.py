"""The public delta-rule functions. For each value head, with a state S of [K, V]:

    S ← diag(exp(g)) S          g is one number for GDN, and one for each key channel for KDA
    S ← S + β k (v − Sᵀ k)ᵀ
    o = scale · Sᵀ q

Value head j reads qk head j // (HV // H).
"""

from typing import Any

from torch import Tensor

from . import dispatch, extra_gates
from .call import Inputs, Pool
from .checks import Keywords
from .cp_context import CPContext


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: CPContext | None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    chunk_size: int = 64,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    time_split: bool = True,
    transpose_state_layout: bool = False,
    backend: str = "auto",
) -> tuple[Any, ...]:
    """Gated DeltaNet over whole sequences, for prefill and training.

    Args:
        q, k: [B, T, H, K].
        v: [B, T, HV, V], where HV is a multiple of H.
        g: the log-gate, [B, T, HV]. With `use_gate_in_kernel` it is −exp(A_log) softplus(g + dt_bias).
        beta: [B, T, HV]. With `use_beta_sigmoid_in_kernel` it is sigmoid(beta), doubled by `allow_neg_eigval`.
        scale: K ** -0.5 by default.
        initial_state: [N, HV, K, V], or [N, HV, V, K] with `state_v_first`. N is the number of sequences.
        cu_seqlens: [N + 1] boundaries of sequences that are packed into a batch of one.
        cp_context: from `build_cp_context`. The tensors then hold this rank's tokens.
        return_intermediate_states: also return the state before every `chunk_size` tokens of each sequence. With
            `cu_seqlens` their number is read from `cu_seqlens_cpu` or the device; `use_graph` pads it instead.
        time_split: let the batch's shape choose the kernels, and divide a long sequence with few heads along time. The
            result is as accurate, but its last bits then depend on the batch; with False, on the sequence alone.
        transpose_state_layout: flash-linear-attention's other name for `state_v_first`.
        backend: "auto", "gluon", "triton", "upstream" or "torch".
        chunk_indices, disable_recompute: accepted for flash-linear-attention's callers, and not needed.

    Returns:
        The output [B, T, HV, V], the float32 final state or None, and the intermediate states if they were asked for.
    """
    given = Keywords(
        "chunk_gated_delta_rule", False, backend, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first or transpose_state_layout, output_final_state,
        return_intermediate_states=return_intermediate_states, chunk_size=chunk_size, time_split=time_split,
    )  # fmt: skip
    x = Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    return dispatch.chunked(x, given, cu_seqlens_cpu, cp_context, use_graph, max_num_seqs)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: CPContext | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    chunk_size: int = 64,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    time_split: bool = True,
    transpose_state_layout: bool = False,
    backend: str = "auto",
) -> tuple[Any, ...]:
    """Kimi Delta Attention over whole sequences: `chunk_gated_delta_rule` with a gate for each key channel.

    Args:
        g: the log-gate, [B, T, HV, K].
        A_log, dt_bias: HV and HV * K elements, both optional. Used with `use_gate_in_kernel`.
        lower_bound: with `use_gate_in_kernel`, makes the log-gate lower_bound · sigmoid(exp(A_log) (g + dt_bias)).
        safe_gate: a promise that no log-gate is below −5.
        disable_recompute: keep what the forward prepared, almost four times v's size, for a faster backward.
    """
    given = Keywords(
        "chunk_kda", True, backend, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first or transpose_state_layout, output_final_state,
        lower_bound, safe_gate, return_intermediate_states, chunk_size, time_split, disable_recompute,
    )  # fmt: skip
    x = Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    return dispatch.chunked(x, given, cu_seqlens_cpu, cp_context, use_graph, max_num_seqs)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` token by token, for decoding. `initial_state` is left as it is.

    When an input requires grad, the chunked op runs instead.

    Args:
        g: 0 by default.
        gk, gv: further log-gates for each key and each value channel, [B, T, HV, K] and [B, T, HV, V].
        beta: 1 by default. It may also have a value for each value channel, [B, T, HV, V].
    """
    given = Keywords(
        "fused_recurrent_gated_delta_rule", False, backend, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first or transpose_state_layout, output_final_state,
    )  # fmt: skip
    if g is None or gk is not None or gv is not None or not isinstance(beta, Tensor) or beta.ndim == 4:
        return extra_gates.recurrent(q, k, v, (g, gk, gv), beta, (A_log, dt_bias, initial_state, cu_seqlens), given)
    return dispatch.recurrent(Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens), given)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` token by token, for decoding. `initial_state` is left as it is.

    When an input requires grad, the chunked op runs instead.
    """
    given = Keywords(
        "fused_recurrent_kda", True, backend, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first or transpose_state_layout, output_final_state,
        lower_bound,
    )  # fmt: skip
    return dispatch.recurrent(Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens), given)


def gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    state_indices: Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    token_state_indices: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """A Gated DeltaNet decode step for serving, in place on a pool of states. Returns the output [B, T, HV, V].

    Args:
        state: the pool, [rows, HV, K, V], or [rows, HV, V, K] with `state_v_first`.
        state_indices: [N], each sequence's row; by default sequence n has row n. An index that is negative or past
            the pool marks padding, which touches no state and gives a zero output. Sequences may not share a row
            that is written.
        token_state_indices: [B, T], for speculative decoding. The state after each token goes to that token's row,
            unless it is negative or past the pool, and no other row is written.

    The other arguments are those of `chunk_gated_delta_rule`.
    """
    given = Keywords(
        "gated_delta_rule_update", False, backend, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first,
    )  # fmt: skip
    x = Inputs(q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens)
    return dispatch.update(x, given, Pool(state_indices, token_state_indices))


def kda_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    state_indices: Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    token_state_indices: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`gated_delta_rule_update` with the gate of `chunk_kda`."""
    given = Keywords(
        "kda_update", True, backend, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, False, lower_bound,
    )  # fmt: skip
    x = Inputs(q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens)
    return dispatch.update(x, given, Pool(state_indices, token_state_indices))
