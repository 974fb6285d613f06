"""Where each version of upstream keeps the functions that we stand in for."""

import importlib
from types import FunctionType
from typing import NamedTuple

from . import convolution, delta_rule, norms
from .stand_in import Adapter
from .users import DELTA_RULE_OPS


class Target(NamedTuple):
    name: str  # Its module's and its own, with dots.
    function: FunctionType
    adapter: Adapter


MODULES = {
    "0.5": {
        "modules.conv.causal_conv1d.causal_conv1d": convolution.CONVOLVE,
        "modules.conv.triton.ops.causal_conv1d_update": convolution.UPDATE,
        "modules.fused_norm_gate.rms_norm_gated": norms.GATED,
        "modules.layernorm.rms_norm": norms.PLAIN,
    },
    "0.6": {
        "modules.causal_conv1d.ops.causal_conv1d": convolution.CONVOLVE,
        "modules.causal_conv1d.ops.causal_conv1d_update": convolution.UPDATE,
        "modules.norm.fused_norm_gate.rms_norm_gated": norms.GATED,
        "modules.norm.layernorm.rms_norm": norms.PLAIN,
    },
}


def find(series: str) -> list[Target]:
    """`series` is a key of MODULES."""
    ops = {f"ops.{'kda' if 'kda' in op else 'gated_delta_rule'}.{op}": delta_rule.adapter(op) for op in DELTA_RULE_OPS}
    targets = []
    for path, adapter in (ops | MODULES[series]).items():
        module, _, name = f"fla.{path}".rpartition(".")
        function = getattr(importlib.import_module(module), name, None)
        if not isinstance(function, FunctionType):
            raise RuntimeError(f"patch_fla: fla.{path} should be a function, got {type(function).__name__}")
        targets.append(Target(f"fla.{path}", function, adapter))
    return targets
