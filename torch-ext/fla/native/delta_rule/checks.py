"""The delta rule's argument checks."""

import math

import torch
from torch import Tensor

from ..runtime.checks import FLOATS, INDICES, Checks
from ..runtime.pool import check_rows
from ..runtime.tracing import observed
from .call import Inputs, Options, UpdateInputs, Variant, sequence_count, state_shape

LOWEST_SAFE_GATE = -5


def check_qkv(checks: Checks, q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.tensor("q", q, FLOATS)
    if q.ndim != 4 or q.shape[2] == 0 or q.shape[3] == 0:
        checks.refuse("q", "have shape [B, T, H, K] with H and K above 0", list(q.shape))
    B, T, H, _ = q.shape
    checks.tensor("k", k, FLOATS, q.shape, "B, T, H, K")
    checks.tensor("v", v, FLOATS)
    if v.ndim != 4 or v.shape[:2] != (B, T) or v.shape[3] == 0:
        checks.refuse("v", f"have shape [B, T, HV, V] with q's B={B} and T={T}", list(v.shape))
    if v.shape[2] < H or v.shape[2] % H:
        checks.refuse("v's heads", "be a positive multiple of q's", f"HV={v.shape[2]} and H={H}")


def _checked_options(checks: Checks, given: Options, key_size: int) -> Options:
    lower_bound = given.lower_bound if given.gate_activation else None
    if given.scale is not None:
        checks.number("scale", given.scale)
    if given.allow_neg_eigval and not given.beta_sigmoid:
        checks.fail("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    checks.one_of("chunk_size", given.chunk_size, (32, 64) if given.variant is Variant.KDA else (16, 32, 64))
    if lower_bound is not None:
        checks.number("lower_bound", lower_bound)
        if not -math.inf < lower_bound < 0:
            checks.refuse("lower_bound", "be finite and below 0", lower_bound)
    if given.safe_gate and given.gate_activation and (lower_bound is None or lower_bound < LOWEST_SAFE_GATE):
        checks.fail(f"safe_gate=True needs a lower_bound in [{LOWEST_SAFE_GATE}, 0), got {lower_bound}")
    return Options(
        given.function,
        given.variant,
        given.backend,
        scale=int(key_size) ** -0.5 if given.scale is None else float(given.scale),
        l2norm=bool(given.l2norm),
        gate_activation=bool(given.gate_activation),
        lower_bound=None if lower_bound is None else float(lower_bound),
        safe_gate=bool(given.safe_gate),
        beta_sigmoid=bool(given.beta_sigmoid),
        allow_neg_eigval=bool(given.allow_neg_eigval),
        state_v_first=bool(given.state_v_first),
        output_final_state=bool(given.output_final_state),
        return_intermediate_states=bool(given.return_intermediate_states),
        chunk_size=int(given.chunk_size),
        time_split=bool(given.time_split),
        disable_recompute=bool(given.disable_recompute),
    )


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    kind = like.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Autocast leaves q and k in float32 after their norm, beside a 16-bit v. Outside it, nothing is rounded."""
    if q.dtype == k.dtype == v.dtype:
        return q, k, v
    dtype = observed(autocast_dtype, q) or torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _flat(checks: Checks, name: str, parameter: Tensor | None, size: str, count: int) -> Tensor | None:
    """Models keep the gate's parameters in whatever shape broadcasts for them."""
    if parameter is None:
        return None
    if checks.tensor(name, parameter, FLOATS).numel() != count:
        checks.refuse(name, f"have {size} = {count} elements", f"shape {list(parameter.shape)}")
    return parameter if parameter.ndim == 1 else parameter.reshape(count)


def _check_tokens(checks: Checks, x: Inputs, given: Options) -> tuple[Inputs, Options]:
    """Everything but the states."""
    check_qkv(checks, x.q, x.k, x.v)
    (B, T, _, K), HV, is_kda = x.q.shape, x.v.shape[2], given.variant is Variant.KDA
    options = _checked_options(checks, given, K)
    checks.tensor("g", x.g, FLOATS, (B, T, HV, K) if is_kda else (B, T, HV), "B, T, HV, K" if is_kda else "B, T, HV")
    checks.tensor("beta", x.beta, FLOATS, (B, T, HV), "B, T, HV")
    A_log = dt_bias = None
    if options.gate_activation:
        if x.A_log is None and not is_kda:
            checks.fail("use_gate_in_kernel=True needs A_log")
        A_log = _flat(checks, "A_log", x.A_log, "HV", HV)
        dt_bias = _flat(checks, "dt_bias", x.dt_bias, "HV * K" if is_kda else "HV", HV * K if is_kda else HV)
    if x.cu_seqlens is not None:
        checks.cu_seqlens(x.cu_seqlens)
        if B != 1:
            checks.fail(f"with cu_seqlens, q must have batch size 1, got {B}")
    q, k, v = _in_one_dtype(x.q, x.k, x.v)
    return Inputs(q, k, v, x.g, x.beta, A_log, dt_bias, x.initial_state, x.cu_seqlens), options


def _state_axes(options: Options) -> str:
    return "HV, V, K" if options.state_v_first else "HV, K, V"


def check(x: Inputs, given: Options, needs_grad: bool) -> tuple[Inputs, Options]:
    checks = Checks(given.function)
    x, options = _check_tokens(checks, x, given)
    if x.initial_state is not None:
        shape = sequence_count(x), *state_shape(x, options)
        checks.tensor("initial_state", x.initial_state, FLOATS, shape, f"N, {_state_axes(options)}")
    if options.return_intermediate_states and needs_grad:
        checks.fail("return_intermediate_states=True gives no gradients; call it under torch.no_grad()")
    return x, options


def check_update(x: UpdateInputs, given: Options, needs_grad: bool) -> tuple[UpdateInputs, Options]:
    checks = Checks(given.function)
    plain, options = _check_tokens(checks, x.plain, given)
    pool = checks.tensor("state", x.state, FLOATS)
    if x.state_indices is None:
        checks.shape("state", pool, (sequence_count(plain), *state_shape(plain, options)), f"N, {_state_axes(options)}")
    else:
        checks.shape("state", pool, (*pool.shape[:1], *state_shape(plain, options)), f"rows, {_state_axes(options)}")
    check_rows(checks, x.rows, "state", pool, sequence_count(plain))
    if x.token_state_indices is not None:
        checks.tensor("token_state_indices", x.token_state_indices, INDICES, x.q.shape[:2], "B, T")
    if x.out is not None:
        checks.writable("out", checks.tensor("out", x.out, FLOATS, x.v.shape, "B, T, HV, V"))
    if needs_grad:
        checks.fail("an update in place gives no gradients; call it under torch.no_grad()")
    return UpdateInputs._make([*plain, *x.rows, x.token_state_indices, x.out]), options
