"""Stateless layers whose `forward` stands in for a part of a transformers model, by way of `kernels` or `kernelize`.

`kernels` allows a layer no members but `forward` and the two flags, and only the parameters of what it replaces. So
packing (`cu_seq_lens_q`), `cp_context` and the ops' other options come through `**kwargs`. `self` is the module that
is replaced.
"""

from typing import Any

from torch import Tensor, nn

from .native.conv import api as _conv
from .native.delta_rule import api as _delta_rule
from .native.integrations.transformers import keywords as _keywords
from .native.integrations.transformers import latent_attention as _latent_attention
from .native.integrations.transformers.context_parallel import attention_forward as _own_forward
from .native.norm import api as _norm

__all__ = [
    "DeepseekV2Attention",
    "DeepseekV3Attention",
    "FusedRMSNormGated",
    "KimiLinearAttention",
    "Mistral4Attention",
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
        return _keywords.run_delta_rule(
            _delta_rule.chunk_gated_delta_rule,
            _CHUNK_GDN,
            (query, key, value, g, beta),
            kwargs,
            chunk_size=chunk_size,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )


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
        return _keywords.run_delta_rule(
            _delta_rule.chunk_kda,
            _CHUNK_KDA,
            (query, key, value, g, beta),
            kwargs,
            chunk_size=chunk_size,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )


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
        return _keywords.run_delta_rule(
            _delta_rule.fused_recurrent_gated_delta_rule,
            _RECURRENT_GDN,
            (query, key, value, g, beta),
            kwargs,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )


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
        return _keywords.run_delta_rule(
            _delta_rule.fused_recurrent_kda,
            _RECURRENT_KDA,
            (query, key, value, g, beta),
            kwargs,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )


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
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        mask, cache = attention_mask, kwargs.pop("past_key_values", cache)
        if _latent_attention.can_decode(self, hidden_states, mask, cache, kwargs):
            return _latent_attention.decode(self, hidden_states, position_embeddings, mask, cache, kwargs), None
        return _own_forward(self, hidden_states, position_embeddings, mask, cache, **kwargs)


class DeepseekV2Attention(nn.Module):
    """The same for DeepSeek-V2, whose rotation is a complex number."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        position_embeddings: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        mask, cache = attention_mask, kwargs.pop("past_key_values", cache)
        if _latent_attention.can_decode(self, hidden_states, mask, cache, kwargs):
            return _latent_attention.decode(self, hidden_states, position_embeddings, mask, cache, kwargs), None
        return _own_forward(self, hidden_states, mask, cache, position_embeddings, **kwargs)


class Mistral4Attention(nn.Module):
    """The same for Mistral 4, which scales a query by its position."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        position_ids: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        rotation, mask, cache = position_embeddings, attention_mask, kwargs.pop("past_key_values", cache)
        if _latent_attention.can_decode(self, hidden_states, mask, cache, kwargs):
            return _latent_attention.decode(self, hidden_states, rotation, mask, cache, kwargs, position_ids), None
        return _own_forward(self, hidden_states, rotation, mask, position_ids, cache, **kwargs)


class KimiLinearAttention(nn.Module):
    """The same for Kimi Linear, which rotates nothing."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None, cache: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop("past_key_values", cache)
        if _latent_attention.can_decode(self, hidden_states, attention_mask, cache, kwargs):
            return _latent_attention.decode(self, hidden_states, None, attention_mask, cache, kwargs), None
        return _own_forward(self, hidden_states, attention_mask, cache, **kwargs)
