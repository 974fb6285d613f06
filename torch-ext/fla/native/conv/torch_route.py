"""The convolution in plain torch, differentiated by autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.checks import Checks
from ..runtime.pool import delivered, visits
from ..runtime.routing import Call
from .call import INVALID, PADDING, ConvCall, Inputs, UpdateCall, empty_channels_last, span_of


def number_sequences(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """`seq_idx` as [1, tokens], worked out on the device."""
    token = torch.arange(tokens, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    if torch.compiler.is_compiling():  # On a GPU, torch 2.11's Inductor searches a slice from its base's start.
        passed = (cu_seqlens <= token[:, None]).sum(1, dtype=torch.int32)
    else:
        passed = torch.searchsorted(cu_seqlens.contiguous(), token, right=True, out_int32=True)
    seq_idx = passed.masked_fill_(passed % cu_seqlens.shape[0] == 0, PADDING)
    # Valid bounds are their own running maximum, and need no clamping.
    return seq_idx.masked_fill_((cu_seqlens.cummax(0).values.clamp_(0, tokens) != cu_seqlens).any(), INVALID)[None]


def forward(call: ConvCall) -> tuple[Tensor]:
    (x, weight, bias, state, cu_seqlens, seq_idx), dilation = call.inputs, call.options.dilation
    tokens, span = x.shape[2], span_of(call.inputs, call.options)
    if cu_seqlens is not None:
        seq_idx = number_sequences(cu_seqlens, tokens)
    rows = x.to(torch.promote_types(x.dtype, torch.float32)).mT
    if state is None:
        joined = F.pad(rows, (0, 0, span, 0))
    else:
        joined = torch.cat([state[:, :, state.shape[2] - span :].mT.to(rows.dtype), rows], 1)
    sequence = None
    if seq_idx is not None and tokens > 0:
        sequence = F.pad((seq_idx[:, 1:] != seq_idx[:, :-1]).cumsum(1), (span + 1, 0))[..., None]
        is_real = seq_idx[..., None] != PADDING
    taps = weight.to(rows.dtype).mT.contiguous()
    z = rows.new_zeros(rows.shape)
    for j, tap in enumerate(taps.unbind()):
        under = slice(j * dilation, j * dilation + tokens)
        inputs = joined[:, under]
        if sequence is not None:
            inputs = torch.where((sequence[:, under] == sequence[:, span:]) & is_real, inputs, 0)
        z = torch.addcmul(z, inputs, tap)
    if bias is not None:
        z = z + bias.to(z.dtype)
    y = F.silu(z) if call.options.activation else z
    if seq_idx is not None:
        y = torch.where(seq_idx[..., None] == PADDING, 0, y) * torch.where(seq_idx[..., None] == INVALID, torch.nan, 1)
    return (y.to(x.dtype).contiguous().mT,)


def _continued(call: UpdateCall, x: Tensor, state: Tensor) -> Tensor:
    return forward(Call(Inputs(x, call.inputs.weight, call.inputs.bias, state), call.options, call.hardware))[0]


def update(call: UpdateCall) -> tuple[Tensor | None]:
    inputs = call.inputs
    if inputs.reads_indices:
        return delivered(_update_pool(call), inputs.out)
    y = _continued(call, inputs.x, inputs.state)
    inputs.state.copy_(moved_on(inputs.state, inputs.x))
    return delivered(y, inputs.out)


def _update_pool(call: UpdateCall) -> Tensor:
    """One sequence at a time, with the indices read on the host."""
    inputs, pool, checks = call.inputs, call.inputs.state, Checks(call.options.function)
    found = visits(checks, inputs.rows, pool, (inputs.x.shape[0], inputs.x.shape[2]), inputs.cu_seqlens)
    accepted = None if inputs.num_accepted_tokens is None else inputs.num_accepted_tokens.tolist()
    states = []
    for visit in found:
        kept = inputs.room if accepted is None or visit.read is None else accepted[visit.sequence]
        if not 1 <= kept <= inputs.room:
            checks.refuse(f"num_accepted_tokens[{visit.sequence}]", f"be from 1 to {inputs.room}", kept)
        row = pool.new_zeros(pool.shape[1:]) if visit.read is None else pool[visit.read]
        states.append(F.pad(row, (inputs.room - kept, 0))[None, :, : pool.shape[2]])
    x, y = inputs.x.mT.flatten(0, 1), empty_channels_last(inputs.x).zero_()
    for visit, state in zip(found, states, strict=True):
        tokens = x[visit.start : visit.end].mT[None]
        y.mT.flatten(0, 1)[visit.start : visit.end] = _continued(call, tokens, state)[0].mT
        if visit.checkpoint is not None:
            pool[visit.checkpoint] = moved_on(state, tokens[:, :, : visit.offset])[0]
        if visit.write is not None:
            spare = 0 if accepted is None else max(inputs.room - tokens.shape[2], 0)
            pool[visit.write] = F.pad(moved_on(state, tokens)[0, :, spare:], (0, spare))
    return y


def moved_on(state: Tensor, x: Tensor) -> Tensor:
    """The state after the tokens of `x`."""
    tokens, length = x.shape[2], state.shape[2]
    return torch.cat([state[:, :, tokens:], x[:, :, max(0, tokens - length) :].to(state.dtype)], 2)
