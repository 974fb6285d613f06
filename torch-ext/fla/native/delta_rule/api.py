"""The public delta-rule functions. For each value head, with a state S of [K, V]:

    S ← diag(exp(g)) S          g is one number for GDN, and one for each key channel for KDA
    S ← S + β k (v − Sᵀ k)ᵀ
    o = scale · Sᵀ q

Value head j reads qk head j // (HV // H).
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..context import CPContext
from ..runtime.arithmetic import cdiv
from ..runtime.checks import Checks, read_bounds
from . import extra_gates
from .call import Inputs, Options, UpdateInputs, Variant
from .checks import autocast_dtype
from .ops import CHUNKED, RECURRENT, UPDATE
from .ranks import route as across_ranks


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
    options = Options(
        "chunk_gated_delta_rule",
        Variant.GDN,
        backend,
        scale,
        l2norm=use_qk_l2norm_in_kernel,
        gate_activation=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first or transpose_state_layout,
        output_final_state=output_final_state,
        return_intermediate_states=return_intermediate_states,
        chunk_size=chunk_size,
        time_split=time_split,
    )
    x = Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    return _chunked(x, options, cu_seqlens_cpu, cp_context, use_graph, max_num_seqs)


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
    options = Options(
        "chunk_kda",
        Variant.KDA,
        backend,
        scale,
        l2norm=use_qk_l2norm_in_kernel,
        gate_activation=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        safe_gate=safe_gate,
        state_v_first=state_v_first or transpose_state_layout,
        output_final_state=output_final_state,
        return_intermediate_states=return_intermediate_states,
        chunk_size=chunk_size,
        time_split=time_split,
        disable_recompute=disable_recompute,
    )
    x = Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    return _chunked(x, options, cu_seqlens_cpu, cp_context, use_graph, max_num_seqs)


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
    options = Options(
        "fused_recurrent_gated_delta_rule",
        Variant.GDN,
        backend,
        scale,
        l2norm=use_qk_l2norm_in_kernel,
        gate_activation=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first or transpose_state_layout,
        output_final_state=output_final_state,
    )
    if g is None or gk is not None or gv is not None or not isinstance(beta, Tensor) or beta.ndim == 4:
        x = Inputs._make([q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens])
        return extra_gates.restated(_recurrent, x, gk, gv, options)
    return _recurrent(Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens), options)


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
    options = Options(
        "fused_recurrent_kda",
        Variant.KDA,
        backend,
        scale,
        l2norm=use_qk_l2norm_in_kernel,
        gate_activation=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        state_v_first=state_v_first or transpose_state_layout,
        output_final_state=output_final_state,
    )
    return _recurrent(Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens), options)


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
    has_initial_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Gated DeltaNet for serving: prompts and decode steps, in place on a pool of states. Returns [B, T, HV, V].

    Args:
        state: the pool, [rows, HV, K, V], or [rows, HV, V, K] with `state_v_first`.
        state_indices: [N], each sequence's row; by default sequence n has row n. An index that is negative or past
            the pool marks padding, which touches no state and gives a zero output. Sequences may not share a row
            that is written.
        has_initial_state: [N] booleans. Where false, the sequence starts from zero and its row is not read. It then
            counts as padding only if it has no row to write either.
        final_state_indices: [N], the rows to write, in place of `state_indices`.
        checkpoint_offsets, checkpoint_indices: [N] each. The state after that many of the sequence's tokens, a
            multiple of 64, also goes to that row, unless it is negative or past the pool.
        token_state_indices: [B, T], for speculative decoding. The state after each token goes to that token's row,
            unless it is negative or past the pool, in place of the final state. A sequence to which
            `final_state_indices` gives a row writes that one instead.
        out: a buffer for the output.

    The other arguments are those of `chunk_gated_delta_rule`.
    """
    options = Options(
        "gated_delta_rule_update",
        Variant.GDN,
        backend,
        scale,
        l2norm=use_qk_l2norm_in_kernel,
        gate_activation=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
    )
    rows = state_indices, has_initial_state, final_state_indices, checkpoint_offsets, checkpoint_indices
    x = UpdateInputs(q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens, *rows, token_state_indices, out)
    (o,) = UPDATE(x, options)
    return _like_values(o, v) if out is None else out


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
    has_initial_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`gated_delta_rule_update` with the gate of `chunk_kda`."""
    options = Options(
        "kda_update",
        Variant.KDA,
        backend,
        scale,
        l2norm=use_qk_l2norm_in_kernel,
        gate_activation=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
    )
    rows = state_indices, has_initial_state, final_state_indices, checkpoint_offsets, checkpoint_indices
    x = UpdateInputs(q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens, *rows, token_state_indices, out)
    (o,) = UPDATE(x, options)
    return _like_values(o, v) if out is None else out


def _like_values(o: Tensor, v: Tensor) -> Tensor:
    """The output has the type in which v came, though the call may have run in q's wider one."""
    return o if o.dtype == v.dtype or autocast_dtype(v) else o.to(v.dtype)


def _recurrent(x: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    o, final, _ = RECURRENT(x, options)
    return _like_values(o, x.v), final


def _chunked(
    x: Inputs,
    options: Options,
    cu_seqlens_cpu: Tensor | None,
    cp_context: CPContext | None,
    use_graph: bool,
    max_num_seqs: int | None,
) -> tuple[Any, ...]:
    cu_seqlens = x.cu_seqlens
    if use_graph:
        _check_graph(Checks(options.function), cu_seqlens, cp_context, max_num_seqs)
    if cp_context is None:
        o, final, states = CHUNKED(x, options)
    else:
        run = across_ranks.forward
        o, final, states = (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(
            x, options, cp_context
        )
        cu_seqlens, cu_seqlens_cpu = cp_context.cu_seqlens, cp_context.cu_seqlens_cpu
    if states is None:
        return _like_values(o, x.v), final
    if cu_seqlens is not None and not use_graph:
        bounds = read_bounds(options.function, cu_seqlens, cu_seqlens_cpu)
        states = states[:, : sum(cdiv(end - start, options.chunk_size) for start, end in pairwise(bounds))]
    return _like_values(o, x.v), final, states


def _check_graph(checks: Checks, cu_seqlens: Any, cp_context: CPContext | None, max_num_seqs: int | None) -> None:
    if cp_context is not None:
        checks.fail("use_graph=True cannot be used with cp_context")
    if cu_seqlens is not None and max_num_seqs is not None:
        count = checks.cu_seqlens(cu_seqlens).shape[0] - 1
        if count != max_num_seqs:
            checks.refuse("cu_seqlens", f"hold max_num_seqs={max_num_seqs} sequences", count)
