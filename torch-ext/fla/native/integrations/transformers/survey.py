"""What `kernelize` can do with each module of a model. Nothing here changes the model."""

import inspect
import re
from dataclasses import dataclass, field

from torch import nn

from .... import layers
from ..upstream.users import functions_called_by
from . import latent_attention
from .checked_blocks import is_checked
from .checked_models import LATENT_ATTENTION, PACKABLE, defining_class, family
from .guards import Backbone
from .hooked_functions import functions_of, hook_of, shared_functions, source_of

Layer = type[nn.Module]

BY_HOOK: dict[str | None, Layer] = {
    "chunk_gated_delta_rule": layers.chunk_gated_delta_rule,
    "fused_recurrent_gated_delta_rule": layers.recurrent_gated_delta_rule,
    "chunk_kda": layers.chunk_kimi_delta_attention,
    "fused_recurrent_kda": layers.recurrent_kimi_delta_attention,
    "RMSNormGated": layers.FusedRMSNormGated,
    "causal_conv1d_fn": layers.causal_conv1d_fn,
    "causal_conv1d_update": layers.causal_conv1d_update,
}
_DELTA_RULE_HOOKS = ("chunk_gated_delta_rule", "chunk_kda")
_DELTA_RULE_CLASSES = ("GatedDeltaNet", "DeltaAttention", "Glm5NextTextLinearAttention")
_RENAMED = {"past_key_values": "cache"}


@dataclass
class Finding:
    name: str
    module: nn.Module
    layer: Layer | None = None  # replaces the module's `forward`
    functions: list[tuple[nn.Module, Layer]] = field(default_factory=list)  # each hooked function that it calls
    upstream_functions: list[str] = field(default_factory=list)  # those of pip's `fla` that it calls, and we have
    is_whole_block: bool = False  # we run all of it but its projections
    left_alone: str | None = None
    obstacle: str | None = None  # names the module, if packed sequences would mix in it

    @property
    def title(self) -> str:
        kind = defining_class(self.module).__name__
        return f"{self.name} ({kind})" if self.name else kind

    @property
    def layers(self) -> list[Layer]:
        return [*([self.layer] if self.layer else []), *(layer for _, layer in self.functions)]

    @property
    def is_attention(self) -> bool:
        return hasattr(self.module, "is_causal") and not self.functions

    @property
    def is_plain_attention(self) -> bool:
        """Whether it is a causal attention that we know, and that has no layer of ours or of another hub kernel's."""
        module = self.module
        is_free = not hasattr(module, "kv_b_proj") and not hasattr(defining_class(module), "kernel_layer_name")
        return self.is_attention and is_free and module.is_causal is True and family(module) in PACKABLE

    @property
    def is_checked_latent_attention(self) -> bool:
        return family(self.module) is not None and defining_class(self.module).__name__ in LATENT_ATTENTION


def _parameters(kind: type) -> list[str]:
    return [_RENAMED.get(name, name) for name in inspect.signature(kind.forward).parameters]  # type: ignore[attr-defined]


def _fitting(layer: Layer, target: nn.Module, name: str) -> Layer:
    wanted = _parameters(type(target))
    if layer is layers.causal_conv1d_fn and "dilation" not in wanted:
        layer = layers.causal_conv1d_fn_without_dilation
    if _parameters(layer) != wanted:
        raise ValueError(
            f"kernelize: {layer.__name__} takes ({', '.join(_parameters(layer)[1:])}), but {name or 'the model'} "
            f"expects ({', '.join(wanted[1:])}); this release of transformers is not supported"
        )
    return layer


def _why_not_latent_decode(finding: Finding) -> str | None:
    module = finding.module
    if hasattr(module, "indexer"):
        return "it attends sparsely, and our latent decode reads the whole cache"
    if not finding.is_checked_latent_attention:
        return f"our latent decode has not been checked against {defining_class(module).__name__}"
    if not hasattr(module, "expand_kv"):
        return "this release of transformers does not cache its latents"
    return latent_attention.cannot_absorb(module.kv_b_proj)


def examine(name: str, module: nn.Module) -> Finding:
    finding, kind = Finding(name, module), defining_class(module).__name__
    functions = functions_of(module)
    finding.functions = [(f, _fitting(BY_HOOK[hook_of(f)], f, name)) for f in functions if hook_of(f) in BY_HOOK]
    finding.upstream_functions = functions_called_by(defining_class(module))
    has_delta_rule = any(hook_of(function) in _DELTA_RULE_HOOKS for function in functions)
    finding.is_whole_block = has_delta_rule and is_checked(module)
    if hook_of(module) in BY_HOOK:
        finding.layer = _fitting(BY_HOOK[hook_of(module)], module, name)
    elif hasattr(module, "kv_b_proj"):
        finding.left_alone = _why_not_latent_decode(finding)
        if finding.left_alone is None:
            finding.layer = _fitting(getattr(layers, LATENT_ATTENTION[kind].layer), module, name)
    elif kind.endswith(_DELTA_RULE_CLASSES) and not has_delta_rule:
        if family(module):
            raise RuntimeError(
                f"kernelize: {kind} has no kernel hooks. They need transformers 5.17 or later, "
                "a release of `kernels` that it supports, and USE_HUB_KERNELS not turned off"
            )
        finding.left_alone, finding.obstacle = "its delta rule has no kernel hook", finding.title
    elif finding.functions and not has_delta_rule and family(module) not in PACKABLE:
        finding.obstacle = finding.title
        if hasattr(module, "A_log"):
            finding.left_alone = "its state-space scan, for which the bundle has no kernel"
    if kind.endswith("Indexer") and "create_compression_mask" not in source_of(module):
        finding.obstacle = finding.title  # Older releases of transformers pick a token's keys from the whole row.
    return finding


def is_backbone(module: nn.Module) -> bool:
    return hasattr(module, "config") and "inputs_embeds" in _parameters(type(module))


def has_loss(module: nn.Module) -> bool:
    return hasattr(module, "config") and "labels" in _parameters(type(module))


def guard_for(backbone: Finding, within: list[Finding]) -> Backbone:
    """`within` holds the findings for all of the backbone's modules."""

    def first(*suffixes: str) -> str | None:
        return next((f.title for f in within if defining_class(f.module).__name__.endswith(suffixes)), None)

    obstacle = next((f.obstacle for f in within if f.obstacle), None)
    if obstacle is None and family(backbone.module) not in PACKABLE:
        obstacle = f"{backbone.title}, whose layers we have not checked"
    shared = shared_functions(backbone.module)
    hooks = {hook_of(function) for f in within for function, _ in f.functions if function in shared.values()}
    attention = [f.title for f in within if f.is_attention and not f.layer and not f.is_plain_attention]
    # These rotations depend on the largest position that they are given, which differs among the ranks.
    rotations = [f.title for f in within if re.search("dynamic|longrope", str(getattr(f.module, "rope_type", "")))]
    without_keywords = [f.title for f in within if f.functions and "kwargs" not in _parameters(type(f.module))]
    return Backbone(
        obstacle=obstacle,
        attention=attention[0] if attention else None,
        unshardable=first("Indexer", "NGramEmbedding") or next(iter(rotations + without_keywords), None),
        is_recurrent=any(f.functions for f in within),
        has_latent_decode=any(f.is_checked_latent_attention for f in within),
        needs_one_row=first("Indexer") is not None,
        shared_hooks=tuple(sorted(map(str, hooks))),
    )
