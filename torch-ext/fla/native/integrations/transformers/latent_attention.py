"""A decode step of transformers' latent attention that leaves the cache compressed.

transformers multiplies the whole cache by the up-projection [W_k; W_v] at each step. Since q·(W_k c) = (W_kᵀ q)·c, and
Σ p (W_v c) = W_v Σ p c, we apply W_k to the query and W_v to the result instead.
"""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...mla.api import mla_decode_fwd
from ...runtime import compat
from .checked_models import LATENT_ATTENTION, LatentAttention, defining_class

MOST_TOKENS = 8  # each one reads the cache, so with many, expanding it once is cheaper
UNBIASED_MASK = "fla_unbiased_mask"  # the keyword by which a model says that its float mask only shows or hides keys


def _is_lora(linear: nn.Module) -> bool:
    return type(linear).__module__ == "peft.tuners.lora.layer" and type(linear).__name__ == "Linear"


def cannot_absorb(linear: Any) -> str | None:
    """Why the up-projection may be more than a product with a matrix that is at hand."""
    if compat.has_hooks(linear):
        return "kv_b_proj has a hook"
    if _is_lora(linear):
        if getattr(linear, "lora_variant", None) or any(b.bias is not None for b in linear.lora_B.values()):
            return "kv_b_proj has a variant of LoRA, or a LoRA with a bias"
        return cannot_absorb(linear.base_layer)
    if type(linear) is not nn.Linear or type(linear.weight) is not nn.Parameter or linear.bias is not None:
        return "kv_b_proj is quantised, sharded or adapted, and no longer a plain matrix"
    if linear.weight.is_meta and hasattr(linear, "_hf_hook"):
        return "kv_b_proj is offloaded"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Latent attention now decodes with transformers' slower code: {reason}.", stacklevel=2)


def can_decode(module: Any, hidden_states: Tensor, mask: Any, cache: Any, kwargs: dict[str, Any]) -> bool:
    tokens = hidden_states.shape[1]
    if cache is None or not 0 < tokens <= MOST_TOKENS or torch.is_grad_enabled():
        return False
    if module.training and (module.attention_dropout or _is_lora(module.kv_b_proj)):  # LoRA has a dropout too
        return False
    if kwargs.get("output_attentions", module.config.output_attentions) or kwargs.get("cu_seq_lens_q") is not None:
        return False
    if isinstance(mask, Tensor) and mask.ndim == 4:
        readable = mask.shape[1] == 1
    else:  # without a mask for each query, which keys several queries see depends on the attention backend
        readable = tokens == 1 and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
    if not readable or hidden_states.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return False
    reason = cannot_absorb(module.kv_b_proj)
    if reason and not torch.compiler.is_compiling():
        _warn_once(reason)
    return not reason and module.kv_b_proj.weight.device == hidden_states.device


def _up_projection(linear: Any) -> Tensor:
    """[heads · (nope + value), rank]. A LoRA's matrix is what it makes of the identity, whichever adapters are on."""
    weight = linear.weight
    return (
        linear(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)).mT if _is_lora(linear) else weight
    )


def _rotate(x: Tensor, rotation: Any, rope: str) -> Tensor:
    """x: [B, T, heads, R], into the order of channels that the model's cache holds."""
    half = x.shape[-1] // 2
    first, second = x.split(half, -1) if rope == "halves" else x.unflatten(-1, (half, 2)).unbind(-1)
    cos, sin = torch.view_as_real(rotation).unbind(-1) if rope == "complex" else rotation
    cos, sin = cos[:, :, None, :half].to(x.device), sin[:, :, None, :half].to(x.device)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return torch.stack(rotated, -1).flatten(-2).to(x.dtype) if rope == "complex" else torch.cat(rotated, -1)


def _project(
    module: Any, form: LatentAttention, hidden_states: Tensor, rotation: Any, positions: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The query's two parts, each [B, T, heads, channels], and the new keys' two, each [B, 1, T, channels]."""
    rope_size, nope_size = module.qk_rope_head_dim, module.qk_nope_head_dim
    if module.q_lora_rank is None:
        q = module.q_proj(hidden_states)
    else:
        q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden_states)))
    q = q.unflatten(-1, (-1, nope_size + rope_size))
    latent, k_rope = module.kv_a_proj_with_mqa(hidden_states).split([module.kv_lora_rank, rope_size], -1)
    latent, k_rope = module.kv_a_layernorm(latent), k_rope[:, :, None]
    if form.scales_low_ranks:
        q, latent = q * module.mla_scale_q_lora, latent * module.mla_scale_kv_lora
    if form.scales_by_position:
        settings = module.config.rope_parameters
        periods = (positions / settings["original_max_position_embeddings"]).floor()
        q = q * (1 + settings["llama_4_scaling_beta"] * periods.log1p())[:, :, None, None].to(q.dtype)
    q_nope, q_rope = q.split([nope_size, rope_size], -1)
    if rotation is not None:
        rope = form.rope if form.rope != "config" else "neighbours" if module.config.rope_interleave else "halves"
        rotated = _rotate(torch.cat([q_rope, k_rope], 2), rotation, rope)
        q_rope, k_rope = rotated[:, :, :-1], rotated[:, :, -1:]
    return q_nope, q_rope, latent[:, None], k_rope.transpose(1, 2)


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


def _attend(query: Tensor, latents: Tensor, ropes: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """query: [B, T, heads, rank + rope]; the cache's parts: [B, 1, slots, channels]. Returns [B · T, heads, rank]."""
    (batch, tokens, _, _), (slots, rank), rope_size = query.shape, latents.shape[2:], ropes.shape[3]
    table, lengths = _visible_slots(mask, batch, tokens, slots, query.device)
    pages = latents.reshape(-1, 1, 1, rank), ropes.reshape(-1, 1, 1, rope_size)
    # Each query is a sequence of its own, so any mask is obeyed: padding, a static cache's free slots, a draft tree.
    starts = torch.arange(batch * tokens + 1, dtype=torch.int32, device=query.device)
    mixed: Any = mla_decode_fwd(query.flatten(0, 1), pages, None, starts, lengths, slots, table, scale, rank, rope_size)
    return mixed  # type: ignore[no-any-return]


def _attend_with_bias(query: Tensor, latents: Tensor, ropes: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`_attend` in torch, for a mask that may add any number to a score. The kernel only shows or hides a key."""
    (_, tokens, heads, _), (slots, rank) = query.shape, latents.shape[2:]
    rows = query.flatten(1, 2)[:, None]
    bias = (rows[..., rank:] @ ropes.mT).float().unflatten(2, (tokens, heads)) * scale + mask[..., None, :slots]
    scores = (rows[..., :rank] @ latents.mT).float() * scale + bias.flatten(2, 3)
    return (F.softmax(scores, -1).to(latents.dtype) @ latents).view(-1, heads, rank)


def decode(
    module: Any,
    hidden_states: Tensor,
    rotation: Any,
    mask: Tensor | None,
    cache: Any,
    kwargs: dict[str, Any],
    positions: Tensor | None = None,
) -> Tensor:
    """The attention's output for `hidden_states` [B, T, hidden], whose keys join `cache`."""
    form = LATENT_ATTENTION.get(defining_class(module).__name__, LatentAttention())
    q_nope, q_rope, latent, k_rope = _project(module, form, hidden_states, rotation, positions)
    latents, ropes = cache.update(latent, k_rope, module.layer_idx)
    batch, tokens, heads, nope_size = q_nope.shape

    weight = _up_projection(module.kv_b_proj).unflatten(0, (heads, -1))
    w_k, w_v = weight.split([nope_size, module.v_head_dim], 1)
    absorbed = torch.bmm(q_nope.flatten(0, 1).transpose(0, 1), w_k).transpose(0, 1).unflatten(0, (batch, tokens))
    query, ropes = torch.cat([absorbed, q_rope], -1).to(latents.dtype), ropes.to(latents.dtype)
    if mask is not None and mask.ndim == 4 and mask.is_floating_point() and not kwargs.get(UNBIASED_MASK):
        mixed = _attend_with_bias(query, latents, ropes, mask, module.scaling)
    else:
        mixed = _attend(query, latents, ropes, mask, module.scaling)
    values = torch.bmm(mixed.transpose(0, 1).to(w_v.dtype), w_v.mT).transpose(0, 1).unflatten(0, (batch, tokens))
    if form.gates_heads:
        values = values * module.g_proj(hidden_states).float().sigmoid().to(values.dtype)[..., None]
    return module.o_proj(values.flatten(2))
