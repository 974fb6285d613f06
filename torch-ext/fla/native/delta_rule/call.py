"""A checked delta-rule call, as every route receives it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..hardware import Hardware


class Inputs(NamedTuple):
    """N is the number of sequences: B, or with `cu_seqlens` its length less one (and then B is 1)."""

    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, HV, V]
    g: Tensor  # [B, T, HV] for GDN, [B, T, HV, K] for KDA
    beta: Tensor  # [B, T, HV]
    A_log: Tensor | None = None  # [HV]; None stands for 0
    dt_bias: Tensor | None = None  # HV elements for GDN, HV * K for KDA; None stands for 0
    initial_state: Tensor | None = None  # [N, HV, K, V], or [N, HV, V, K] with `state_v_first`
    cu_seqlens: Tensor | None = None  # [N + 1], int32 or int64


@dataclass(frozen=True)
class Options:
    scale: float
    l2norm: bool = False  # q and k become x / sqrt(sum(x²) + 1e-6)
    # The log-gate is -exp(A_log) softplus(g + dt_bias), or lower_bound sigmoid(exp(A_log) (g + dt_bias)).
    gate_activation: bool = False
    lower_bound: float | None = None
    safe_gate: bool = False  # the caller promises log-gates of at least -5
    beta_sigmoid: float = 0.0  # if not 0, beta becomes beta_sigmoid * sigmoid(beta)
    state_v_first: bool = False
    output_final_state: bool = False
    return_intermediate_states: bool = False
    chunk_size: int = 64  # matters only as the spacing of intermediate states
    time_split: bool = True  # False makes a sequence's bits independent of what it is batched with
    disable_recompute: bool = False  # spend memory to spare the backward some work
    unit_keys: bool = False  # q and k have been normalised on the way to the kernels
    gluon: bool = False  # set by the route of that name


class Result(NamedTuple):
    o: Tensor  # [B, T, HV, V] in v's dtype
    final_state: Tensor | None = None  # laid out as `initial_state`
    states: Tensor | None = None  # the state before each chunk, [B, `chunk_capacity`, HV, ...] in k's dtype


class Pool(NamedTuple):
    """The rows of `Inputs.initial_state` that a serving update uses. A row that is not there is padding."""

    state_indices: Tensor | None = None  # [N]; None stands for row n
    token_state_indices: Tensor | None = None  # [B, T]; if given, the only rows that are written


class Call(NamedTuple):
    op: str  # the public function's name
    x: Inputs
    options: Options
    hardware: Hardware
    recurrent: bool = False  # token by token, with no gradients
    context_parallel: bool = False


def sequence_count(x: Inputs) -> int:
    return x.q.shape[0] if x.cu_seqlens is None else x.cu_seqlens.shape[0] - 1


def state_shape(x: Inputs, options: Options) -> tuple[int, int, int]:
    """The shape of one sequence's state."""
    K, (HV, V) = x.k.shape[3], x.v.shape[2:]
    return (HV, V, K) if options.state_v_first else (HV, K, V)


def chunk_capacity(x: Inputs, options: Options) -> int:
    """The most chunks that one row of the batch can hold, wherever its sequences end."""
    chunks = (x.q.shape[1] + options.chunk_size - 1) // options.chunk_size
    return chunks if x.cu_seqlens is None else max(chunks + sequence_count(x) - 1, 0)
