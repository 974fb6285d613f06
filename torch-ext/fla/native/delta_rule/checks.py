"""Argument checks. They come before routing, so every route refuses the same things."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .call import Inputs, Options, Pool, sequence_count, state_shape

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
LOWEST_SAFE_GATE = -5


class Keywords(NamedTuple):
    """The arguments that are not tensors, as the caller gave them."""

    op: str
    kda: bool
    backend: str
    scale: float | None
    use_qk_l2norm_in_kernel: bool
    use_gate_in_kernel: bool
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    state_v_first: bool
    output_final_state: bool = False
    lower_bound: float | None = None
    safe_gate: bool = False
    return_intermediate_states: bool = False
    chunk_size: int = 64
    time_split: bool = True
    disable_recompute: bool = False


def expect_tensor(op: str, name: str, tensor: object, dtypes: Sequence[torch.dtype], q: Tensor | None = None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{op}: {name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if q is not None and tensor.device != q.device:
        raise ValueError(f"{op}: {name} must be on q's device, {q.device}, got {tensor.device}")
    return tensor


def expect_shape(op: str, name: str, tensor: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name} must have shape [{axes}] = {list(shape)}, got {list(tensor.shape)}")


def check_qkv(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    expect_tensor(op, "q", q, FLOATS)
    expect_tensor(op, "k", k, FLOATS, q)
    expect_tensor(op, "v", v, FLOATS, q)
    if q.ndim != 4 or q.shape[2] == 0 or q.shape[3] == 0:
        raise ValueError(f"{op}: q must have shape [B, T, H, K] with H and K above 0, got {list(q.shape)}")
    B, T, H, _ = q.shape
    expect_shape(op, "k", k, "B, T, H, K", q.shape)
    if v.ndim != 4 or v.shape[:2] != (B, T) or v.shape[3] == 0:
        raise ValueError(f"{op}: v must have shape [B, T, HV, V] with q's B={B} and T={T}, got {list(v.shape)}")
    if v.shape[2] < H or v.shape[2] % H:
        raise ValueError(f"{op}: v's heads must be a positive multiple of q's, got HV={v.shape[2]} and H={H}")


def check_boundaries(op: str, name: str, bounds: Sequence[int], tokens: int) -> None:
    """The values of a `cu_seqlens`. Only one that is on the host can be checked without waiting for the device."""
    for position, (start, end) in enumerate(pairwise(bounds)):
        if end < start:
            raise ValueError(f"{op}: {name} must not decrease, got {start} then {end} at position {position}")
    if bounds[0] < 0 or bounds[-1] > tokens:
        raise ValueError(f"{op}: {name} must lie between 0 and T={tokens}, got {bounds[0]} to {bounds[-1]}")


def check_cu_seqlens(op: str, cu_seqlens: Tensor, q: Tensor | None = None) -> None:
    expect_tensor(op, "cu_seqlens", cu_seqlens, INDICES, q)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"{op}: cu_seqlens must have shape [N + 1], got {list(cu_seqlens.shape)}")
    if q is not None and q.shape[0] != 1:
        raise ValueError(f"{op}: with cu_seqlens, q must have batch size 1, got {q.shape[0]}")


def host_boundaries(op: str, cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None) -> list[int]:
    if cu_seqlens_cpu is None:
        return cu_seqlens.tolist()
    expect_tensor(op, "cu_seqlens_cpu", cu_seqlens_cpu, INDICES)
    expect_shape(op, "cu_seqlens_cpu", cu_seqlens_cpu, "N + 1", cu_seqlens.shape)
    return cu_seqlens_cpu.tolist()


def _expect_number(op: str, name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymFloat)):
        raise ValueError(f"{op}: {name} must be a number, got {type(value).__name__}")


def _options(given: Keywords, key_size: int) -> Options:
    op, lower_bound = given.op, given.lower_bound if given.use_gate_in_kernel else None
    if given.scale is not None:
        _expect_number(op, "scale", given.scale)
    if given.allow_neg_eigval and not given.use_beta_sigmoid_in_kernel:
        raise ValueError(f"{op}: allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    sizes = (32, 64) if given.kda else (16, 32, 64)
    if given.chunk_size not in sizes:
        raise ValueError(f"{op}: chunk_size must be one of {sizes}, got {given.chunk_size!r}")
    if lower_bound is not None:
        _expect_number(op, "lower_bound", lower_bound)
        if not -math.inf < lower_bound < 0:
            raise ValueError(f"{op}: lower_bound must be finite and below 0, got {lower_bound}")
    if given.safe_gate and given.use_gate_in_kernel and (lower_bound is None or lower_bound < LOWEST_SAFE_GATE):
        raise ValueError(f"{op}: safe_gate=True needs a lower_bound in [{LOWEST_SAFE_GATE}, 0), got {lower_bound}")
    return Options(
        scale=key_size**-0.5 if given.scale is None else float(given.scale),
        l2norm=bool(given.use_qk_l2norm_in_kernel),
        gate_activation=bool(given.use_gate_in_kernel),
        lower_bound=None if lower_bound is None else float(lower_bound),
        safe_gate=bool(given.safe_gate),
        beta_sigmoid=(2.0 if given.allow_neg_eigval else 1.0) if given.use_beta_sigmoid_in_kernel else 0.0,
        state_v_first=bool(given.state_v_first),
        output_final_state=bool(given.output_final_state),
        return_intermediate_states=bool(given.return_intermediate_states),
        chunk_size=int(given.chunk_size),
        time_split=bool(given.time_split),
        disable_recompute=bool(given.disable_recompute),
    )


def _one_dtype(x: Inputs) -> Inputs:
    """Autocast leaves q and k in float32 after their norm, beside a 16-bit v. Outside it, nothing is rounded."""
    if x.q.dtype == x.k.dtype == x.v.dtype:
        return x
    if is_autocast(x.q):
        dtype = torch.get_autocast_dtype(x.q.device.type)
    else:
        dtype = torch.promote_types(torch.promote_types(x.q.dtype, x.k.dtype), x.v.dtype)
    return Inputs(x.q.to(dtype), x.k.to(dtype), x.v.to(dtype), *x[3:])


def is_autocast(like: Tensor) -> bool:
    return torch.amp.is_autocast_available(like.device.type) and torch.is_autocast_enabled(like.device.type)


def _flat(op: str, name: str, parameter: Tensor | None, size: str, count: int, q: Tensor) -> Tensor | None:
    """Models keep the gate's parameters in whatever shape broadcasts for them."""
    if parameter is None:
        return None
    if expect_tensor(op, name, parameter, FLOATS, q).numel() != count:
        raise ValueError(f"{op}: {name} must have {size} = {count} elements, got shape {list(parameter.shape)}")
    return parameter if parameter.ndim == 1 else parameter.reshape(count)


def _check_pool(op: str, x: Inputs, pool: Pool, axes: str, shape: tuple[int, ...]) -> None:
    state = expect_tensor(op, "state", x.initial_state, FLOATS, x.q)
    if pool.state_indices is None:
        expect_shape(op, "state", state, f"N, {axes}", (sequence_count(x), *shape))
    else:
        expect_shape(op, "state", state, f"rows, {axes}", (*state.shape[:1], *shape))
        expect_tensor(op, "state_indices", pool.state_indices, INDICES, x.q)
        expect_shape(op, "state_indices", pool.state_indices, "N", (sequence_count(x),))
    if pool.token_state_indices is not None:
        expect_tensor(op, "token_state_indices", pool.token_state_indices, INDICES, x.q)
        expect_shape(op, "token_state_indices", pool.token_state_indices, "B, T", x.q.shape[:2])
    for size, stride in zip(state.shape, state.stride(), strict=True):
        if size > 1 and stride == 0:
            raise ValueError(f"{op}: state is written in place and cannot be expanded, got strides {state.stride()}")


def checked(x: Inputs, given: Keywords, pool: Pool | None = None) -> tuple[Inputs, Options]:
    """The call as routes receive it. With `pool`, `x.initial_state` is the pool of states."""
    op, q = given.op, x.q
    check_qkv(op, q, x.k, x.v)
    x = _one_dtype(x)
    (B, T, _, K), HV = q.shape, x.v.shape[2]
    options = _options(given, K)

    expect_tensor(op, "g", x.g, FLOATS, q)
    if given.kda:
        expect_shape(op, "g", x.g, "B, T, HV, K", (B, T, HV, K))
    else:
        expect_shape(op, "g", x.g, "B, T, HV", (B, T, HV))
    expect_shape(op, "beta", expect_tensor(op, "beta", x.beta, FLOATS, q), "B, T, HV", (B, T, HV))
    A_log = dt_bias = None
    if options.gate_activation:
        if x.A_log is None and not given.kda:
            raise ValueError(f"{op}: use_gate_in_kernel=True needs A_log")
        A_log = _flat(op, "A_log", x.A_log, "HV", HV, q)
        dt_bias = _flat(op, "dt_bias", x.dt_bias, "HV * K" if given.kda else "HV", HV * K if given.kda else HV, q)
    if x.cu_seqlens is not None:
        check_cu_seqlens(op, x.cu_seqlens, q)

    axes, shape = "HV, V, K" if options.state_v_first else "HV, K, V", state_shape(x, options)
    if pool is not None:
        _check_pool(op, x, pool, axes, shape)
    elif x.initial_state is not None:
        expect_tensor(op, "initial_state", x.initial_state, FLOATS, q)
        expect_shape(op, "initial_state", x.initial_state, f"N, {axes}", (sequence_count(x), *shape))
    return Inputs(x.q, x.k, x.v, x.g, x.beta, A_log, dt_bias, x.initial_state, x.cu_seqlens), options
