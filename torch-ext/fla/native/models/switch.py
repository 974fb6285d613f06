"""`kernelize`: switching a loaded transformers model to our layers.

It binds `forward` as `kernels.kernelize` does. That function would also reset every layer missing from our mapping,
needs to be told where this bundle came from, and cannot reach latent attention, which has no hook.
"""

import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from torch import nn

from ... import layers

BY_HOOK: dict[str, type[nn.Module]] = {
    "chunk_gated_delta_rule": layers.chunk_gated_delta_rule,
    "fused_recurrent_gated_delta_rule": layers.recurrent_gated_delta_rule,
    "chunk_kda": layers.chunk_kimi_delta_attention,
    "fused_recurrent_kda": layers.recurrent_kimi_delta_attention,
    "RMSNormGated": layers.FusedRMSNormGated,
    "causal_conv1d_fn": layers.causal_conv1d_fn,
    "causal_conv1d_update": layers.causal_conv1d_update,
}
BY_CLASS: dict[str, type[nn.Module]] = {
    "DeepseekV3Attention": layers.DeepseekV3Attention,
    "KimiLinearAttention": layers.KimiLinearAttention,
}
_RENAMED = {"past_key_values": "cache"}


@dataclass
class Report:
    """What `kernelize` did."""

    replaced: dict[str, list[str]] = field(default_factory=dict)  # a module's name: the layers that now run in it
    process_wide: bool = False  # older releases of `kernels` share a hooked function among all models of a class
    _originals: list[tuple[nn.Module, str, Any]] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        counts = Counter(layer for names in self.replaced.values() for layer in names)
        lines = [f"{count:>5} × {layer}" for layer, count in counts.items()]
        if self.process_wide:
            lines.append("This release of `kernels` switches the functions for every model of this class.")
        return "\n".join([f"Switched {len(self.replaced)} modules to these layers:", *lines])

    def undo(self) -> None:
        """Put back what ran before."""
        while self._originals:
            target, slot, original = self._originals.pop()
            if original is None:
                vars(target).pop(slot, None)
            else:
                vars(target)[slot] = original
        self.replaced, self.process_wide = {}, False


def _is_from_transformers(module: nn.Module) -> bool:
    """A model's remote code may use the same class names for something else."""
    return type(module).__module__.startswith("transformers.models.")


def _is_shared(target: nn.Module, module: nn.Module) -> bool:
    """Whether `target` is the very function that the model's source file defines, and not the module's own copy."""
    sources = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return any(value is target for source in sources if source for value in vars(source).values())


def _parameters(kind: type[nn.Module]) -> list[str]:
    return [_RENAMED.get(name, name) for name in inspect.signature(kind.forward).parameters]


def _fitting(layer: type[nn.Module], target: nn.Module, name: str) -> type[nn.Module]:
    wanted = _parameters(type(target))
    if layer is layers.causal_conv1d_fn and "dilation" not in wanted:
        layer = layers.causal_conv1d_fn_without_dilation
    if _parameters(layer) != wanted:
        raise ValueError(
            f"kernelize: {layer.__name__} takes ({', '.join(_parameters(layer)[1:])}), but {name or 'the model'} "
            f"expects ({', '.join(wanted[1:])}); this release of transformers is not supported"
        )
    return layer


def _targets(module: nn.Module) -> Iterator[tuple[nn.Module, type[nn.Module]]]:
    """The module and the hooked functions that it calls, each with our layer for it."""
    for target in module, *getattr(module, "_kernel_funcs", {}).values():
        if (hook := getattr(type(target), "kernel_layer_name", None)) in BY_HOOK:
            yield target, BY_HOOK[hook]
    if type(module).__name__ in BY_CLASS and _is_from_transformers(module) and hasattr(module, "expand_kv"):
        yield module, BY_CLASS[type(module).__name__]


def kernelize(model: nn.Module) -> Report:
    """Switch a transformers model, or a part of one, to this bundle's layers, in place.

    They serve every device, training, inference and `torch.compile`, so one call is enough. Other modules are left as
    they are. Nothing is changed if this raises.

    Returns:
        A report: print it, read its `replaced`, or call its `undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"kernelize: model must be a torch.nn.Module, got {type(model).__name__}")
    plan, report = [], Report()
    for name, module in model.named_modules():
        found = [(name, target, _fitting(layer, target, name)) for target, layer in _targets(module)]
        is_delta_rule = type(module).__name__.endswith(("GatedDeltaNet", "DeltaAttention"))
        if is_delta_rule and not found and _is_from_transformers(module):
            raise RuntimeError(
                f"kernelize: {type(module).__name__} has no kernel hooks. They need transformers 5.17 or later, "
                "a release of `kernels` that it supports, and USE_HUB_KERNELS not turned off"
            )
        plan += found
        report.process_wide |= any(_is_shared(target, module) for _, target, _ in found)
    if not plan:
        raise ValueError(
            f"kernelize: {type(model).__name__} has no delta rule, causal convolution, gated norm or latent attention "
            "that this bundle can replace"
        )
    if getattr(model, "use_kernels", False):
        warnings.warn(
            "This model was loaded with use_kernels=True, so transformers puts its own choice of kernels back whenever "
            "train() or eval() changes its mode. Call kernelize again after that, or load the model without it.",
            stacklevel=2,
        )
    for name, target, layer in plan:
        slot = "_old_forward" if "_hf_hook" in vars(target) else "forward"  # accelerate's hook must stay outermost
        report._originals.append((target, slot, vars(target).get(slot)))
        vars(target)[slot] = MethodType(layer.forward, target)
        report.replaced.setdefault(name, []).append(layer.__name__)
    return report
