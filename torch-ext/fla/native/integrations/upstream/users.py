"""Telling which modules of a model call an installed flash-linear-attention."""

import inspect
import sys
from types import CodeType

DELTA_RULE_OPS = ("chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_gated_delta_rule", "fused_recurrent_kda")
_FUNCTIONS = (*DELTA_RULE_OPS, "causal_conv1d", "causal_conv1d_update", "rms_norm_gated")


def _is_upstreams(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(("fla.ops.", "fla.modules."))


def functions_called_by(kind: type) -> list[str]:
    """Those that `patch_fla` switches, and that a method of this class names."""
    if "fla" not in sys.modules or kind.__module__ not in sys.modules:
        return []
    codes = [getattr(inspect.unwrap(member), "__code__", None) for member in vars(kind).values() if callable(member)]
    named = {name for code in codes if isinstance(code, CodeType) for name in code.co_names}
    scope = vars(sys.modules[kind.__module__])
    # Upstream's own classes may import a function inside a method.
    return [name for name in _FUNCTIONS if name in named and (_is_upstreams(kind) or _is_upstreams(scope.get(name)))]
