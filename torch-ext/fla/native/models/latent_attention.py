"""A decode step of transformers' latent attention that leaves the cache compressed.

transformers multiplies the whole cache by the up-projection [W_k; W_v] at each step. Since q·(W_k c) = (W_kᵀ q)·c, and
Σ p (W_v c) = W_v Σ p c, we apply W_k to the query and W_v to the result instead.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..mla.api import mla_decode_fwd

MOST_TOKENS = 8  # each one reads the cache, so with many, expanding it once is cheaper


def _is_plain_linear(linear: nn.Module, hidden_states: Tensor) -> bool:
    """False once adapters, quantisation, sharding or offloading make the module do more than apply its weight."""
    return (
        type(linear) is nn.Linear
        and type(linear.weight) is nn.Parameter
        and linear.bias is None
        and linear.weight.device == hidden_states.device
        and not (linear._forward_hooks or linear._forward_pre_hooks)
    )


def can_decode(module: Any, hidden_states: Tensor, mask: Any, cache: Any, kwargs: dict[str, Any]) -> bool:
    tokens = hidden_states.shape[1]
    if cache is None or not 0 < tokens <= MOST_TOKENS or torch.is_grad_enabled():
        return False
    if module.training and module.attention_dropout:
        return False
    if kwargs.get("output_attentions", module.config.output_attentions) or kwargs.get("cu_seq_lens_q") is not None:
        return False
    if isinstance(mask, Tensor) and mask.ndim == 4:
        readable = mask.shape[1] == 1
    else:  # without a mask for each query, which keys several queries see depends on the attention backend
        readable = tokens == 1 and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
    supported = hidden_states.dtype in (torch.bfloat16, torch.float16, torch.float32)
    return readable and supported and _is_plain_linear(module.kv_b_proj, hidden_states)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x: [B, T, heads, R]. Whichever channels pair up, the cache holds all first members, then all second ones."""
    half = x.shape[-1] // 2
    first, second = x.unflatten(-1, (half, 2)).unbind(-1) if interleaved else x.split(half, -1)
    cos, sin = cos[:, :, None, :half], sin[:, :, None, :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _visible_slots(
    mask: Tensor | None, batch: int, tokens: int, slots: int, device: torch.device
) -> tuple[Tensor, ...]:
    """For each query, the cache slots that it sees, moved to the front of a row of the block table, and their count."""
    if mask is None:
        table = torch.arange(batch * slots, dtype=torch.int32, device=device).view(batch, slots)
        return table, table.new_full((batch,), slots)
    visible = mask[..., :slots] == 0 if mask.ndim == 4 and mask.is_floating_point() else mask[..., :slots] != 0
    keys = visible.shape[-1]
    seen = visible.reshape(-1, visible.shape[-2] if mask.ndim == 4 else 1, keys).expand(batch, tokens, keys)
    seen = seen.cumsum(-1, dtype=torch.int32)
    rank = torch.arange(keys, dtype=torch.int32, device=device).expand(batch, tokens, keys).contiguous()
    table = torch.searchsorted(seen, rank, right=True, out_int32=True).clamp_(max=keys - 1)
    table += torch.arange(0, batch * slots, slots, dtype=torch.int32, device=device)[:, None, None]
    return table.flatten(0, 1), seen[:, :, -1].flatten().contiguous()


def decode(
    module: Any, hidden_states: Tensor, rotation: tuple[Tensor, Tensor] | None, mask: Tensor | None, cache: Any
) -> Tensor:
    """The attention's output for `hidden_states` [B, T, hidden], whose keys join `cache`."""
    batch, tokens, _ = hidden_states.shape
    rank, rope_size, nope_size = module.kv_lora_rank, module.qk_rope_head_dim, module.qk_nope_head_dim
    if module.q_lora_rank is None:
        q = module.q_proj(hidden_states)
    else:
        q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden_states)))
    q_nope, q_rope = q.view(batch, tokens, -1, nope_size + rope_size).split([nope_size, rope_size], -1)
    latent, k_rope = module.kv_a_proj_with_mqa(hidden_states).split([rank, rope_size], -1)
    k_rope = k_rope[:, :, None]
    if rotation is not None:
        rotated = _rotate(torch.cat([q_rope, k_rope], 2), *rotation, module.config.rope_interleave)
        q_rope, k_rope = rotated[:, :, :-1], rotated[:, :, -1:]
    latents, ropes = cache.update(module.kv_a_layernorm(latent)[:, None], k_rope.transpose(1, 2), module.layer_idx)

    w_k, w_v = module.kv_b_proj.weight.view(q_nope.shape[2], -1, rank).split([nope_size, module.v_head_dim], 1)
    absorbed = torch.bmm(q_nope.flatten(0, 1).transpose(0, 1), w_k).transpose(0, 1)
    query = torch.cat([absorbed, q_rope.flatten(0, 1)], -1).to(latents.dtype)
    slots = latents.shape[2]
    table, lengths = _visible_slots(mask, batch, tokens, slots, query.device)
    pages = latents.reshape(-1, 1, 1, rank), ropes.to(latents.dtype).reshape(-1, 1, 1, rope_size)
    # Each query is a sequence of its own, so any mask is obeyed: padding, a static cache's free slots, a draft tree.
    starts = torch.arange(batch * tokens + 1, dtype=torch.int32, device=query.device)
    mixed: Any = mla_decode_fwd(query, pages, None, starts, lengths, slots, table, module.scaling, rank, rope_size)
    values = torch.bmm(mixed.transpose(0, 1).to(w_v.dtype), w_v.mT)
    return module.o_proj(values.transpose(0, 1).reshape(batch, tokens, -1))
