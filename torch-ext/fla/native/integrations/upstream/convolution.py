"""Upstream's short convolution. Its `x` is [batch, tokens, channels], and a state holds a whole window of inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...conv import api
from ...conv.ops import MOST_SPAN
from ...conv.torch_route import moved_on
from . import context
from .stand_in import Adapter, Arguments, no_kernels, original_runs_on, parameters_of


def _continued(x: Tensor, state: Tensor, cu_seqlens: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Each packed sequence's earlier inputs are put before it in the row, where they also hide the sequence before."""
    span, sequences, starts = weight.shape[1] - 1, state.shape[0], cu_seqlens[:-1].long()
    token, tap = torch.arange(x.shape[1], device=x.device), torch.arange(span, device=x.device)
    places = token + span * torch.searchsorted(starts, token, right=True)
    gaps = (starts + span * torch.arange(sequences, device=x.device))[:, None] + tap
    row = x.new_zeros(x.shape[1] + sequences * span, x.shape[2])
    row[places], row[gaps] = x[0], state[:, :, state.shape[2] - span :].mT.to(x.dtype)
    return api.causal_conv1d_fn(row[None].mT, weight, **options).mT[:, places]


def _final_state(x: Tensor, state: Tensor | None, cu_seqlens: Tensor | None, width: int) -> Tensor:
    if cu_seqlens is None:
        return moved_on(x.new_zeros(x.shape[0], x.shape[2], width) if state is None else state.to(x.dtype), x.mT)
    starts, token = cu_seqlens[:-1, None].long(), cu_seqlens[1:, None] + torch.arange(-width, 0, device=x.device)
    latest = (x if x.shape[1] else F.pad(x, (0, 0, 0, 1)))[0, token.clamp(min=0)].mT
    earlier: Any = 0
    if state is not None:  # A sequence that is shorter than the window leaves some of its state in it.
        earlier = state.gather(2, (token - starts + width).clamp(max=width - 1)[:, None].expand_as(state)).to(x.dtype)
    return torch.where((token >= starts)[:, None], latest, earlier).contiguous()


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None,
    output_final_state: bool | None,
    activation: str | None,
    cu_seqlens: Tensor | None,
    cp_context: Any,
    backend: str | None = None,  # This and the next two only tell upstream how to get the same result.
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    if cp_context is not None:
        if output_final_state:
            raise ValueError("causal_conv1d: output_final_state=True cannot be used with cp_context")
        cu_seqlens = None  # The context has this rank's.
    if initial_state is not None and cu_seqlens is not None:
        y = _continued(x, initial_state, cu_seqlens, weight, bias=bias, activation=activation)
    else:
        before = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "cp_context": context.ours(cp_context)}
        y = api.causal_conv1d_fn(x.mT, weight, bias, activation, **before).mT  # type: ignore[arg-type]
    final_state = _final_state(x, initial_state, cu_seqlens, weight.shape[1]) if output_final_state else None
    return y if residual is None else (y + residual).to(y.dtype), final_state


def _update(
    x: Tensor, cache: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    """`x` has one token for each sequence, in any shape."""
    y = api.causal_conv1d_update(x.reshape(-1, weight.shape[0], 1), cache, weight, bias, activation).reshape(x.shape)
    return y if residual is None else (y + residual.reshape(x.shape)).to(y.dtype), cache


def _filter_unsupported(arguments: Arguments) -> str | None:
    x, weight = arguments["x"], arguments["weight"]
    if not isinstance(x, Tensor) or not isinstance(weight, Tensor) or weight.ndim != 2:
        return "needs a tensor x and a weight of [channels, width]"
    if original_runs_on(x.device) and not 1 < weight.shape[1] <= MOST_SPAN + 1:
        return f"needs a width from 2 to {MOST_SPAN + 1}"
    return no_kernels(x.device, x.dtype)  # type: ignore[no-any-return]


def _convolve_unsupported(arguments: Arguments) -> str | None:
    if reason := _filter_unsupported(arguments) or context.unsupported(arguments["cp_context"]):
        return reason
    x, state, cu_seqlens = arguments["x"], arguments["initial_state"], arguments["cu_seqlens"]
    if x.ndim != 3 or (cu_seqlens is not None and x.shape[0] != 1):
        return "needs x of [batch, tokens, channels], and with cu_seqlens a batch of 1"
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if state is not None and state.shape != (sequences, *arguments["weight"].shape):
        return "needs an initial_state of [sequences, channels, width]"
    return None


def _update_unsupported(arguments: Arguments) -> str | None:
    return _filter_unsupported(arguments) if isinstance(arguments["cache"], Tensor) else "needs a cache"


CONVOLVE = Adapter(_convolve, parameters_of(_convolve), _convolve_unsupported)
UPDATE = Adapter(_update, parameters_of(_update), _update_unsupported)
