"""Stateless layers whose `forward` stands in for a part of a transformers model, by way of `kernels` or `kernelize`.

`kernels` allows a layer no members but `forward` and the two flags, and only the parameters of what it replaces. So
packing (`cu_seq_lens_q`), `cp_context` and the ops' other options come through `**kwargs`. `self` is the module that
is replaced.
"""

from typing import Any

from torch import Tensor, nn

from .native.conv import api as _conv
from .native.delta_rule import api as _delta_rule
from .native.models import keywords as _keywords
from .native.models import latent_attention as _latent_attention
from .native.norm import api as _norm

__all__ = [
    "DeepseekV3Attention",
    "FusedRMSNormGated",
    "KimiLinearAttention",
    "causal_conv1d_fn",
    "causal_conv1d_fn_without_dilation",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_gated_delta_rule",
    "recurrent_kimi_delta_attention",
]

_CHUNK_GDN = _keywords.keywords_of(_delta_rule.chunk_gated_delta_rule)
_CHUNK_KDA = _keywords.keywords_of(_delta_rule.chunk_kda)
_RECURRENT_GDN = _keywords.keywords_of(_delta_rule.fused_recurrent_gated_delta_rule)
_RECURRENT_KDA = _keywords.keywords_of(_delta_rule.fused_recurrent_kda)


class chunk_gated_delta_rule(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        options = _keywords.for_delta_rule(
            _CHUNK_GDN, kwargs, initial_state, output_final_state, use_qk_l2norm_in_kernel
        )
        return _delta_rule.chunk_gated_delta_rule(query, key, value, g, beta, chunk_size=chunk_size, **options)


class chunk_kimi_delta_attention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        options = _keywords.for_delta_rule(
            _CHUNK_KDA, kwargs, initial_state, output_final_state, use_qk_l2norm_in_kernel
        )
        return _delta_rule.chunk_kda(query, key, value, g, beta, chunk_size=chunk_size, **options)


class recurrent_gated_delta_rule(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        options = _keywords.for_delta_rule(
            _RECURRENT_GDN, kwargs, initial_state, output_final_state, use_qk_l2norm_in_kernel
        )
        return _delta_rule.fused_recurrent_gated_delta_rule(query, key, value, g=g, beta=beta, **options)


class recurrent_kimi_delta_attention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        options = _keywords.for_delta_rule(
            _RECURRENT_KDA, kwargs, initial_state, output_final_state, use_qk_l2norm_in_kernel
        )
        return _delta_rule.fused_recurrent_kda(query, key, value, g=g, beta=beta, **options)


class FusedRMSNormGated(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor, gate: Any = None) -> Tensor:
        return _norm.rms_norm_gated(hidden_states, gate, self.weight, None, self.activation, eps=self.variance_epsilon)


class causal_conv1d_fn(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        options = _keywords.for_convolution(kwargs, hidden_states, weight)
        return _conv.causal_conv1d_fn(hidden_states, weight, bias, activation, dilation=dilation, **options)


class causal_conv1d_fn_without_dilation(nn.Module):
    """For the releases of transformers, such as 5.17, whose `causal_conv1d_fn` has one parameter less."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        options = _keywords.for_convolution(kwargs, hidden_states, weight)
        return _conv.causal_conv1d_fn(hidden_states, weight, bias, activation, **options)


class causal_conv1d_update(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        return _conv.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


class DeepseekV3Attention(nn.Module):
    """Decodes on the latent cache. Prefill and training are left to the model's own `forward`."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop("past_key_values", cache)
        if _latent_attention.can_decode(self, hidden_states, attention_mask, cache, kwargs):
            return _latent_attention.decode(self, hidden_states, position_embeddings, attention_mask, cache), None
        return type(self).forward(self, hidden_states, position_embeddings, attention_mask, cache, **kwargs)


class KimiLinearAttention(nn.Module):
    """The same for Kimi Linear, which rotates nothing."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None, cache: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop("past_key_values", cache)
        if _latent_attention.can_decode(self, hidden_states, attention_mask, cache, kwargs):
            return _latent_attention.decode(self, hidden_states, None, attention_mask, cache), None
        return type(self).forward(self, hidden_states, attention_mask, cache, **kwargs)
