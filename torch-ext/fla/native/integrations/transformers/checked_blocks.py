"""The linear-attention blocks of transformers that we can run whole, and where each keeps its parts."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .checked_models import defining_class, family


class Projected(NamedTuple):
    """What a block's input projections give, before any activation."""

    qkv: tuple[Tensor, ...]  # One tensor with all three, or one for each.
    z: Tensor
    g: Tensor
    beta: Tensor


class Layout(NamedTuple):
    project: Callable[[Any, Tensor], Projected]
    norm: str
    output: str
    reads: str  # Beside those two and `_SETTINGS`, the attributes that the model's own code may read.
    per_channel: bool = False  # It is KDA, with A_log and dt_bias in a `forget_gate`.


def _qwen3_5(block: Any, x: Tensor) -> Projected:
    return Projected((block.in_proj_qkv(x),), block.in_proj_z(x), block.in_proj_a(x), block.in_proj_b(x))


def _qwen3_next(block: Any, x: Tensor) -> Projected:
    q, k, v, z, beta, g = block.fix_query_key_value_ordering(block.in_proj_qkvz(x), block.in_proj_ba(x))
    return Projected((torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2),), z, g, beta)


def _apart(block: Any, x: Tensor) -> tuple[Tensor, ...]:
    return block.q_proj(x), block.k_proj(x), block.v_proj(x)


def _olmo(block: Any, x: Tensor) -> Projected:
    return Projected(_apart(block, x), block.g_proj(x), block.a_proj(x), block.b_proj(x))


def _kimi(block: Any, x: Tensor) -> Projected:
    gate = block.forget_gate
    return Projected(
        _apart(block, x), block.g_b_proj(block.g_a_proj(x)), gate.f_b_proj(gate.f_a_proj(x)), block.b_proj(x)
    )


def _bailing(block: Any, x: Tensor) -> Projected:
    return Projected(_apart(block, x), block.g_proj(x), block.forget_gate.f_proj(x), block.b_proj(x))


_SETTINGS = (
    "A_log dt_bias activation conv1d conv_kernel_size layer_idx head_dim head_k_dim head_v_dim key_dim value_dim "
    "qkv_dim num_heads num_k_heads num_v_heads"
)
_KDA = "q_proj k_proj v_proj b_proj forget_gate"
_QWEN3_5 = Layout(_qwen3_5, "norm", "out_proj", "in_proj_qkv in_proj_z in_proj_a in_proj_b")
_KIMI = Layout(_kimi, "o_norm", "o_proj", f"{_KDA} g_a_proj g_b_proj f_a_proj f_b_proj safe_gate_lower_bound", True)
LAYOUTS = {
    **dict.fromkeys(["lara_mini", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"], _QWEN3_5),
    "qwen3_next": Layout(_qwen3_next, "norm", "out_proj", "in_proj_qkvz in_proj_ba"),
    "olmo_hybrid": Layout(_olmo, "o_norm", "o_proj", "q_proj k_proj v_proj a_proj b_proj g_proj allow_neg_eigval"),
    "kimi_linear": _KIMI,
    "glm5_next": _KIMI,
    "bailing_hybrid": Layout(_bailing, "o_norm", "o_proj", f"{_KDA} g_proj f_proj safe_gate lower_bound", True),
}


def lower_bound_of(gate: Any) -> float | None:
    """Of a KDA block's log-gate."""
    return gate.lower_bound if getattr(gate, "safe_gate", False) else getattr(gate, "safe_gate_lower_bound", None)


def _is_foreign(function: Any) -> bool:
    """`functools.wraps` changes a function's module, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in ("transformers", "kernels")


def _runs_known_code(module: nn.Module, names: set[str]) -> bool:
    """Whether its `forward` is still the one from transformers' files, and reads no attribute but these."""
    kind: Any = defining_class(module)
    forward = inspect.unwrap(kind.forward, stop=_is_foreign)
    if _is_foreign(forward):
        return False
    held = {name for name in dir(module) if not hasattr(type(module), name)}
    return held.intersection(forward.__code__.co_names) <= names


def is_checked(block: Any) -> bool:
    """For a module that calls a delta rule."""
    if (layout := LAYOUTS.get(family(block) or "")) is None:
        return False
    names = {layout.norm, layout.output, *layout.reads.split(), *_SETTINGS.split()}
    parts = [block, getattr(block, "forget_gate", block)]
    return all(_runs_known_code(part, names) for part in parts) and block.activation in ("silu", "swish")
