"""What we know about transformers' model classes. The tests compare each entry with the model's own code."""

from dataclasses import dataclass
from typing import Literal

from torch import nn


@dataclass(frozen=True)
class LatentAttention:
    """How a latent attention differs from DeepSeek-V3's."""

    layer: str = "DeepseekV3Attention"  # the one in `layers` that has its parameters
    # Which channels RoPE pairs. "config" follows `rope_interleave`; "complex" pairs neighbours and leaves them there.
    rope: Literal["config", "neighbours", "halves", "complex", "none"] = "config"
    scales_low_ranks: bool = False  # the query and the latent have a constant factor each
    scales_by_position: bool = False  # the query grows with the logarithm of its position
    gates_heads: bool = False  # each head's output passes a sigmoid gate


LATENT_ATTENTION = {
    "AXK1Attention": LatentAttention(),
    "BailingHybridAttention": LatentAttention(rope="neighbours", gates_heads=True),
    "DeepseekV2Attention": LatentAttention("DeepseekV2Attention", rope="complex"),
    "DeepseekV3Attention": LatentAttention(),
    "Glm4MoeLiteAttention": LatentAttention(),
    "KimiLinearAttention": LatentAttention("KimiLinearAttention", rope="none"),
    "LongcatFlashMLA": LatentAttention(rope="neighbours", scales_low_ranks=True),
    "MiniCPM3Attention": LatentAttention(rope="halves"),
    "Mistral4Attention": LatentAttention("Mistral4Attention", scales_by_position=True),
    "YoutuAttention": LatentAttention(),
}

# In these families, every layer that mixes tokens is either ours or an attention that can be told of the packing.
_DELTA_RULE = {
    "bailing_hybrid", "glm5_next", "kimi_linear", "lara_mini", "olmo_hybrid", "qwen3_5", "qwen3_5_moe", "qwen3_next",
    "qwen4", "qwen4_exp", "qwen4_moe",
}  # fmt: skip
_LATENT = {"axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "longcat_flash", "minicpm3", "mistral4", "youtu"}
_CONVOLUTION = {"lfm2", "lfm2_moe", "lfm3"}
PACKABLE = frozenset(_DELTA_RULE | _LATENT | _CONVOLUTION)


def defining_class(module: nn.Module) -> type:
    """The class that wrote the module's `forward`. We and FSDP both give a module a subclass of it."""
    for kind in type(module).__mro__:
        if "forward" in kind.__dict__ and "unswitched_class" not in kind.__dict__:
            return kind
    return nn.Module


def family(module: nn.Module) -> str | None:
    """The folder in `transformers.models` that the module's code is from. Remote code may reuse a class's name."""
    path = defining_class(module).__module__.split(".")
    return path[2] if path[:2] == ["transformers", "models"] else None
