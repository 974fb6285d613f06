"""Tiles and the launch for the decode kernel."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.arithmetic import cdiv, next_power_of_2
from ..runtime.eager import dense
from ..runtime.hardware import Hardware
from ..runtime.launch import dependent_launch, launch
from ..runtime.pool import Rows
from .call import DeltaCall, UpdateCall, Variant, plain_call, sequence_count, state_shape
from .decode_kernel import decode_kernel

SOME_STATES, MANY_STATES = 256, 1024  # At these thresholds, another batch size compiles anew.
_WARP_SHARE = 4096  # The entries of a whole head's state that one warp holds.
_MOST_WARPS = 8


class GatedNorm(NamedTuple):
    """An RMS norm of each head's output, times the activation of a gate."""

    gate: Tensor  # [B, T, HV, V]
    weight: Tensor  # [V], dense
    eps: float
    activation: str


def _loads_vectors(source: tuple[int, ...], V: int) -> bool:
    """Whether Triton loads several neighbouring values of a K-first state at once, given its strides."""
    return source[3] == 1 and all(n % 16 == 0 for n in (*source[:3], V))


def tiling(
    card: Hardware, states: int, K: int, V: int, v_first: bool, vectors: bool, one_token: bool
) -> dict[str, int]:
    """How the states of all sequences and heads are cut into programs.

    The choices were timed on an H100 and an H200, with K = V = 128. Other sizes keep a tile's area.
    """
    if one_token and states >= MANY_STATES:  # bound by memory, which K-first states use best in long rows
        columns, warps = (16, 1) if v_first else (64, 4)
    elif one_token and states >= SOME_STATES:
        columns, warps = 32, 2
    elif one_token:  # small programs fill the card
        columns, warps = 16, 1
    else:  # every token reduces over K, which is cheapest in one warp
        columns, warps = 8 if v_first else 16, 1
    if not (v_first or vectors):  # a thread then gets one column, and a long one spills
        columns = min(columns, 8 * warps)
    BK, BV = next_power_of_2(K), next_power_of_2(V)
    if card.kind != "interpreter":
        BV = min(BV, max(columns * 128 // BK, 4))
    return {"BK": BK, "BV": BV, "num_warps": warps}


def holds_a_head(K: int, V: int) -> bool:
    return next_power_of_2(K) * next_power_of_2(V) <= _MOST_WARPS * _WARP_SHARE


def whole_head(K: int, V: int) -> dict[str, int]:
    """For the norm, which needs all of a head's value channels in one program."""
    BK, BV = next_power_of_2(K), next_power_of_2(V)
    return {"BK": BK, "BV": BV, "num_warps": max(BK * BV // _WARP_SHARE, 1)}


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Triton compiles anew when an integer stops being a multiple of 16, as a scalar's strides do with the length."""
    return tensor.stride() if tensor.ndim == 4 else tuple(16 * stride for stride in tensor.stride())


def _k_first(strides: tuple[int, ...], v_first: bool) -> tuple[int, ...]:
    return (*strides[:2], strides[3], strides[2]) if v_first else strides


def _fixed_within_rows(strides: tuple[int, ...]) -> tuple[Any, ...]:
    """Strides that are known at compile time spare a third of the kernel's instructions."""
    return strides[0], *(tl.constexpr(int(stride)) for stride in strides[1:])


class _Pooled(NamedTuple):
    """What the kernel needs beyond a plain call, when it works in place."""

    rows: Rows
    token_state_indices: Tensor | None
    handover: Tensor | None
    norm: GatedNorm | None


def _norm_arguments(norm: GatedNorm | None) -> tuple[Any, ...]:
    return (None,) * 4 if norm is None else (norm.gate, norm.gate.stride(), norm.weight, norm.eps)


def _decode(call: DeltaCall, o: Tensor, target: Tensor | None, pooled: _Pooled | None) -> None:
    x, options, (rows, token_rows, handover, norm) = call.inputs, call.options, pooled or (Rows(), None, None, None)
    (_, T, H, K), (_, _, HV, V), N = x.q.shape, x.v.shape, sequence_count(x)
    H, HV, K, V, v_first = int(H), int(HV), int(K), int(V), options.state_v_first
    compact = _k_first((HV * K * V, K * V, state_shape(x, options)[2], 1), v_first)
    source = compact if x.initial_state is None else _k_first(x.initial_state.stride(), v_first)
    one_token = x.cu_seqlens is None and T == 1
    if norm is None:
        are_drafts = token_rows is not None and rows.final_state_indices is None
        is_mostly_one = one_token or (pooled is not None and x.cu_seqlens is not None and not are_drafts)
        tiles = tiling(call.hardware, N * HV, K, V, v_first, _loads_vectors(source, V), is_mostly_one)
    else:
        tiles = whole_head(K, V)
    launch(
        decode_kernel,
        x.q.device,
        (N * (HV * cdiv(V, tiles["BV"])),),
        *x.by_token,
        *map(dense, (x.A_log, x.dt_bias)),
        x.initial_state,
        dense(x.cu_seqlens),
        rows.dense(),
        dense(token_rows),
        handover,
        target,
        o,
        *map(_strides, x.by_token),
        _fixed_within_rows(source),
        _fixed_within_rows(source if pooled else compact),
        *_norm_arguments(norm),
        T,
        N,
        N if x.initial_state is None else x.initial_state.shape[0],
        options.scale,
        options.lower_bound,
        H=H,
        HV=HV,
        K=K,
        V=V,
        PER_CHANNEL=options.variant is Variant.KDA,
        L2NORM=options.l2norm,
        GATE_ACTIVATION=options.gate_activation,
        BETA_SIGMOID=options.beta_limit,
        NORM_ACTIVATION=None if norm is None else norm.activation,
        IN_PLACE=pooled is not None,
        ONE_TOKEN=one_token,
        **tiles,
        **dependent_launch(call.hardware),
    )


def recurrent(call: DeltaCall) -> tuple[Tensor, Tensor | None, None]:
    x, o, final = call.inputs, call.inputs.v.new_empty(call.inputs.v.shape), None
    if call.options.output_final_state:
        final = x.v.new_empty((sequence_count(x), *state_shape(x, call.options)), dtype=torch.float32)
    _decode(call, o, final, None)
    return o, final, None


def update(call: UpdateCall, o: Tensor, handover: Tensor | None = None, norm: GatedNorm | None = None) -> None:
    """`o` is dense. With `handover`, the long sequences are only written into that: see `chunk/common/pool.py`."""
    x = call.inputs
    _decode(plain_call(call), o, x.state, _Pooled(x.rows, x.token_state_indices, handover, norm))
