"""The delta rule in plain torch, a chunk at a time, differentiated by autograd.

With D[i, j] the decay after token j up to token i, and E[i] the decay from the chunk's start up to token i:

    (I + β · strictly_lower(K D Kᵀ)) U = β · (V − (E K) S)
    O = (E Q) S + lower(Q D Kᵀ) U
    S ← E[last] S + (D[last] K)ᵀ U
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.checks import Checks
from ..runtime.eager import without_autocast
from .call import DeltaCall, Inputs, Options, Result, Variant, chunk_capacity, sequence_count

KDA_STEP = 16  # D has a value for each key channel, so its size makes longer chunks slower


def log_gate(x: Inputs, options: Options) -> Tensor:
    g = x.g.to(torch.promote_types(x.q.dtype, torch.float32))
    if not options.gate_activation:
        return g
    if x.dt_bias is not None:
        g = g + x.dt_bias.to(g.dtype).view(g.shape[2:])
    rate = (
        1 if x.A_log is None else x.A_log.to(g.dtype).exp().view((-1, 1) if options.variant is Variant.KDA else (-1,))
    )
    return -rate * F.softplus(g) if options.lower_bound is None else options.lower_bound * torch.sigmoid(rate * g)


def _chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Tensors are [B, H, group, tokens, channels]. q and k have a group of 1; beta and GDN's g have one channel."""
    size = q.shape[3]
    lower = torch.ones(size, size, dtype=torch.bool, device=q.device).tril()
    # Each span is summed by itself: a difference of running sums would lose a weak gate that follows a strong one.
    spans = torch.where(lower.tril(-1)[..., None], g[..., None, :], 0).cumsum(-3)
    decay, decay_in = spans.exp(), g.cumsum(-2).exp()
    if g.shape[-1] == 1:
        kk, qk = (k @ k.mT) * decay[..., 0], (q @ k.mT) * decay[..., 0]
    else:
        kk, qk = (torch.stack([k, q], -2) @ (decay * k[..., None, :, :]).mT).unbind(-2)
    residual = beta * (v - (k * decay_in) @ state)
    u = torch.linalg.solve_triangular(beta * kk, residual, upper=False, unitriangular=True)
    o = (q * decay_in) @ state + qk.tril() @ u
    decay_out = decay[..., -1:, :, :].sum(-3)  # the last row, written so that a chunk may be empty
    return o, g.sum(-2).exp()[..., None] * state + (k * decay_out).mT @ u


def _batch(x: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Sequences of one length. Returns the outputs, the final states, and the states that were asked for, K first."""
    (B, T, H, K), (HV, V) = x.q.shape, x.v.shape[2:]
    g = log_gate(x, options)
    q, k, v, beta = (tensor.to(g.dtype).contiguous() for tensor in (x.q, x.k, x.v, x.beta))
    if options.l2norm:
        q, k = (tensor * torch.rsqrt(tensor.square().sum(-1, keepdim=True) + 1e-6) for tensor in (q, k))
    if options.beta_sigmoid:
        beta = options.beta_limit * beta.sigmoid()
    if x.initial_state is None:
        state = v.new_zeros(B, HV, K, V)
    else:
        state = (x.initial_state.mT if options.state_v_first else x.initial_state).to(g.dtype).contiguous()

    is_kda = options.variant is Variant.KDA
    step = KDA_STEP if is_kda else options.chunk_size
    assert options.scale is not None
    tensors = q * options.scale, k, v, g if is_kda else g[..., None], beta[..., None]
    chunks = [tensor.unflatten(2, (H, -1)).permute(0, 2, 3, 1, 4).split(step, 3) for tensor in tensors]
    state = state.unflatten(1, (H, HV // H))
    outputs, states = [], [x.k.new_empty(B, 0, HV, K, V)]
    for start, (q, k, v, g, beta) in zip(range(0, T + 1, step), zip(*chunks, strict=True), strict=False):
        if options.return_intermediate_states and start % options.chunk_size == 0 and start < T:
            states.append(state.flatten(1, 2)[:, None].to(x.k.dtype))
        o, state = _chunk(q, k, v, g, beta, state)
        outputs.append(o.flatten(1, 2).transpose(1, 2))
    return torch.cat(outputs, 1).to(x.v.dtype), state.flatten(1, 2), torch.cat(states, 1)


def _one_by_one(x: Inputs, options: Options, lengths: list[int], axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sequences that lie one after another along `axis`."""
    pieces = zip(*(tensor.split(lengths, axis) for tensor in x.by_token), strict=True)
    starts = [None] * len(lengths) if x.initial_state is None else x.initial_state.split(1)
    results = [
        _batch(Inputs(q, k, v, g.contiguous(), beta, x.A_log, x.dt_bias, start), options)
        for (q, k, v, g, beta), start in zip(pieces, starts, strict=True)
    ]
    outputs, finals, states = zip(*results, strict=True)
    return torch.cat(outputs, axis), torch.cat(finals), torch.cat(states, axis)


def covered(call: DeltaCall) -> tuple[Inputs, list[int]]:
    """The tokens that a packed call's sequences cover, and its boundaries, read on the host."""
    x = call.inputs
    assert x.cu_seqlens is not None
    bounds = x.cu_seqlens.tolist()
    Checks(call.options.function).bounds(bounds, x.q.shape[1])
    q, k, v, g, beta = (tensor[:, bounds[0] : bounds[-1]] for tensor in x.by_token)
    return Inputs(q, k, v, g, beta, x.A_log, x.dt_bias, x.initial_state, x.cu_seqlens - bounds[0]), bounds


def padded(call: DeltaCall, result: Result, bounds: list[int]) -> Result:
    """The result of a `covered` call at full size: other tokens get zeros, and so do spare chunks."""
    o, final, states = result
    before, after = bounds[0], call.inputs.q.shape[1] - bounds[-1]
    if before or after:
        o = F.pad(o, (0, 0, 0, 0, before, after))
    if states is not None:
        states = F.pad(states, (0, 0, 0, 0, 0, 0, 0, chunk_capacity(call.inputs, call.options) - states.shape[1]))
    return Result(o, final, states)


def forward(call: DeltaCall) -> Result:
    x, options, bounds = call.inputs, call.options, None
    with without_autocast(x.q.device):
        if x.cu_seqlens is not None:
            x, bounds = covered(call)
        if bounds and sequence_count(x):
            o, final, states = _one_by_one(x, options, [end - start for start, end in pairwise(bounds)], axis=1)
        elif bounds:
            o, final, states = _batch(x._replace(initial_state=None), options)
            final = final[:0]
        elif not options.time_split and sequence_count(x):
            # A library's batched product may round differently from a single one.
            o, final, states = _one_by_one(x, options, [1] * sequence_count(x), axis=0)
        else:
            o, final, states = _batch(x, options)
    if options.state_v_first:
        final, states = final.mT, states.mT
    result = Result(
        o.contiguous(),
        final.contiguous() if options.output_final_state else None,
        states.contiguous() if options.return_intermediate_states else None,
    )
    return padded(call, result, bounds) if bounds else result
