"""A delta-rule call: its variant, inputs, options and results."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.pool import Rows
from ..runtime.routing import Call


class Variant(str, enum.Enum):
    GDN = "gdn"  # Gated DeltaNet has one gate for each value head.
    KDA = "kda"  # Kimi Delta Attention has one for each of a head's key channels.

    __hash__ = str.__hash__  # Each call hashes it, and an enum's own hash is slow.


class Inputs(NamedTuple):
    """N is the number of sequences: B, or with `cu_seqlens` its length less one (and then B is 1)."""

    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, HV, V]
    g: Tensor  # [B, T, HV] for GDN, [B, T, HV, K] for KDA
    beta: Tensor  # [B, T, HV]
    A_log: Tensor | None = None  # [HV]; None stands for 0
    dt_bias: Tensor | None = None  # HV elements for GDN, HV * K for KDA; None stands for 0
    initial_state: Tensor | None = None  # [N, HV, K, V], or [N, HV, V, K] with `state_v_first`; or an update's pool
    cu_seqlens: Tensor | None = None  # [N + 1], int32 or int64

    @property
    def by_token(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v, self.g, self.beta


class UpdateInputs(NamedTuple):
    """The fields of `Inputs`, with a pool for the initial state, then those of `Rows`, and two more."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    state: Tensor
    cu_seqlens: Tensor | None
    state_indices: Tensor | None = None
    has_initial_state: Tensor | None = None
    final_state_indices: Tensor | None = None
    checkpoint_offsets: Tensor | None = None
    checkpoint_indices: Tensor | None = None
    token_state_indices: Tensor | None = None  # [B, T]
    out: Tensor | None = None

    @property
    def plain(self) -> Inputs:
        return Inputs(*self[:9])

    @property
    def rows(self) -> Rows:
        return Rows(*self[9:14])


class Options(NamedTuple):
    function: str
    variant: Variant
    backend: str = "auto"
    scale: float | None = None  # The checks fill in the default.
    l2norm: bool = False  # q and k become x / sqrt(sum(x²) + 1e-6).
    # The log-gate is -exp(A_log) softplus(g + dt_bias), or lower_bound sigmoid(exp(A_log) (g + dt_bias)).
    gate_activation: bool = False
    lower_bound: float | None = None
    safe_gate: bool = False  # The caller promises log-gates of at least -5.
    beta_sigmoid: bool = False
    allow_neg_eigval: bool = False  # It doubles that sigmoid.
    state_v_first: bool = False
    output_final_state: bool = False
    return_intermediate_states: bool = False
    chunk_size: int = 64  # It matters only as the spacing of intermediate states.
    time_split: bool = True  # False makes a sequence's bits independent of what it is batched with.
    disable_recompute: bool = False  # Spend memory to spare the backward some work.

    @property
    def beta_limit(self) -> float:
        """The factor of beta's sigmoid, or 0 if there is none."""
        return (2.0 if self.allow_neg_eigval else 1.0) if self.beta_sigmoid else 0.0


class Result(NamedTuple):
    o: Tensor  # [B, T, HV, V] in v's dtype
    final_state: Tensor | None = None  # It is laid out as `initial_state`.
    states: Tensor | None = None  # The state before each chunk, [B, `chunk_capacity`, HV, ...] in k's dtype.


DeltaCall = Call[Inputs, Options]
UpdateCall = Call[UpdateInputs, Options]
MOST_RECURRENT_TOKENS = 16  # In an update, a longer sequence is quicker on the chunked kernels.


def plain_call(call: UpdateCall) -> DeltaCall:
    return Call(call.inputs.plain, call.options, call.hardware, route=call.route)


def sequence_count(x: Inputs) -> int:
    return x.q.shape[0] if x.cu_seqlens is None else x.cu_seqlens.shape[0] - 1


def may_be_long(x: UpdateInputs) -> bool:
    """Whether the chunked kernels are worth starting. The host does not know the lengths of packed sequences."""
    if x.token_state_indices is not None and x.final_state_indices is None:
        return False
    return x.q.shape[1] > MOST_RECURRENT_TOKENS + (0 if x.cu_seqlens is None else sequence_count(x.plain) - 1)


def state_shape(x: Inputs, options: Options) -> tuple[int, int, int]:
    """The shape of one sequence's state."""
    K, (HV, V) = x.k.shape[3], x.v.shape[2:]
    return (HV, V, K) if options.state_v_first else (HV, K, V)


def chunk_capacity(x: Inputs, options: Options) -> int:
    """The most chunks that one row of the batch can hold, wherever its sequences end."""
    chunks = (x.q.shape[1] + options.chunk_size - 1) // options.chunk_size
    return chunks if x.cu_seqlens is None else max(chunks + sequence_count(x) - 1, 0)


def empty_results(x: Inputs, options: Options) -> Result:
    shape, final, states = state_shape(x, options), None, None
    if options.output_final_state:
        final = x.v.new_empty((sequence_count(x), *shape), dtype=torch.promote_types(x.v.dtype, torch.float32))
    if options.return_intermediate_states:
        states = x.k.new_empty((x.q.shape[0], chunk_capacity(x, options), *shape))
    return Result(x.v.new_empty(x.v.shape), final, states)
