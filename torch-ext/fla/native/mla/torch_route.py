"""MLA decode in plain torch, for any device: an online softmax over blocks of the context."""

import torch
from torch import Tensor

from ..runtime.eager import without_autocast
from .call import Attention, MlaCall, attention_of

_BLOCK_ELEMENTS = 1 << 24  # of the cache, gathered at a time


def _gather(part: Tensor, pages: Tensor, slots: Tensor, seen: Tensor) -> Tensor:
    """[tokens, kv_heads, keys, channels] in float32. A slot that is not seen may hold NaN, so it becomes zero."""
    return part[pages, slots].float().masked_fill_(~seen[:, :, None, None], 0).transpose(1, 2)


def _is_spoilt(work: Attention) -> Tensor:
    """For each sequence, whether its length or a page that it uses is out of range."""
    table, lengths, (pages, page_size) = work.block_tables, work.seqused_k, work.latent.shape[:2]
    used = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    return (lengths < 0) | (lengths > work.capacity) | (used & ((table < 0) | (table >= pages))).any(1)


def _attend(work: Attention) -> None:
    (tokens, heads, channels), (_, page_size, kv_heads, latent_size) = work.q.shape, work.latent.shape
    device, on_host = work.q.device, work.q.device.type == "cpu"
    token, bounds = torch.arange(tokens, device=device), work.cu_seqlens_q.long()
    ends, page_count = bounds[1:].contiguous(), work.latent.shape[0]
    sequence = torch.searchsorted(ends, token, right=True).clamp_(max=len(ends) - 1)
    owned = (token >= bounds[0]) & (token < ends[-1])
    visible = work.seqused_k.long()[sequence]
    spoilt = (owned & _is_spoilt(work)[sequence]) | (bounds.cummax(0).values.clamp(0, tokens) != bounds).any()
    if work.causal:
        visible -= ends[sequence] - 1 - token
    visible *= owned & ~spoilt

    q = work.q.float().reshape(tokens, kv_heads, work.group, channels) * work.scale
    for descale in work.q_descale, work.kv_descale:
        if descale is not None:
            q *= descale.reshape(())
    peak = q.new_full((*q.shape[:3], 1), torch.finfo(torch.float32).min)
    mass, acc = torch.zeros_like(peak), q.new_zeros((*q.shape[:3], latent_size))

    # Reading the lengths is free on the host. Elsewhere it would synchronise, so the whole table is walked.
    longest = int(visible.max()) if on_host else work.capacity if page_count else 0
    step = max(16, _BLOCK_ELEMENTS // (tokens * kv_heads * channels))
    for start in range(0, longest, step):
        live = token[visible > start] if on_host else slice(None)
        key = torch.arange(start, min(start + step, longest), device=device)
        seen = key < visible[live, None]
        pages = work.block_tables[sequence[live, None], key // page_size] * seen
        latent, rope = (_gather(part, pages, key % page_size, seen) for part in (work.latent, work.rope))
        scores = q[live, ..., :latent_size] @ latent.mT + q[live, ..., latent_size:] @ rope.mT
        scores.masked_fill_(~seen[:, None, None], -torch.inf)
        new_peak = torch.maximum(peak[live], scores.amax(-1, keepdim=True))
        weights, shrink = (scores - new_peak).exp(), (peak[live] - new_peak).exp()
        acc[live] = acc[live] * shrink + weights @ latent
        mass[live] = mass[live] * shrink + weights.sum(-1, keepdim=True)
        peak[live] = new_peak

    acc /= mass.clamp(min=1)  # the mass is 0 where no key was seen, and otherwise at least 1
    if work.kv_descale is not None:
        acc *= work.kv_descale.reshape(())
    if work.out_scale is not None:
        acc /= work.out_scale.reshape(())
    if work.out.itemsize == 1:
        acc.clamp_(torch.finfo(work.out.dtype).min, torch.finfo(work.out.dtype).max)
    out = acc.view(tokens, heads, latent_size).masked_fill_(spoilt[:, None, None], torch.nan)
    work.out.copy_(out if work.clears else torch.where((owned | spoilt)[:, None, None], out, work.out.float()))
    work.lse.copy_((peak + mass.log()).view(tokens, heads).masked_fill_(spoilt[:, None], torch.nan))


def decode(call: MlaCall) -> tuple[Tensor | None, Tensor]:
    work = attention_of(call)
    if work.out.numel():
        with without_autocast(work.q.device):
            _attend(work)
    return work.results
