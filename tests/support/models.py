"""transformers' real model classes, small and with random weights."""

import contextlib
import inspect
import os
from unittest import mock

import fla_bundle as fla
import torch
import transformers
from fla_bundle.native.hardware import describe

from support.layer_ops import DEVICE

VOCABULARY = 97
HIDDEN = 64
# On a GPU, the delta rule's float32 products may use TF32.
BOUND = 2e-3 if DEVICE == "cuda" else 1e-4

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_GROUPED = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_QWEN = {**_HYBRID, **_GROUPED, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}
_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 24}
# No mixture of experts: a rounding error could change its choice.
CONFIGS = {
    "qwen3_next": ("Qwen3NextConfig", {**_QWEN, "mlp_only_layers": [0, 1]}),
    "qwen3_5": ("Qwen3_5TextConfig", _QWEN),
    "kimi_linear": (
        "KimiLinearConfig",
        {**_HYBRID, **_LATENT, "linear_num_heads": 2, "linear_head_dim": 32, "mlp_layer_types": ["dense"] * 2},
    ),
    "olmo_hybrid": (
        "OlmoHybridConfig",
        {**_HYBRID, **_GROUPED, "linear_key_head_dim": 24, "linear_value_head_dim": 48},
    ),
    "deepseek_v3": ("DeepseekV3Config", {**_LATENT, "q_lora_rank": 24, "first_k_dense_replace": 2}),
}
LINEAR = [name for name in CONFIGS if name != "deepseek_v3"]
LATENT = ["kimi_linear", "deepseek_v3"]


def build(name, attention="sdpa", **changes):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # transformers' convolution is the reference
    kind, settings = CONFIGS[name]
    config = getattr(transformers, kind)(**{**_COMMON, **settings, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # a long memory, so that a lost state shows
            parameter.data.uniform_(-4, -1)
        elif "norm" in key:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(DEVICE).eval()


def linear_block(model):
    return next(module for module in model.modules() if hasattr(module, "conv1d"))


def cache_keyword(module):
    """transformers has renamed it."""
    return next(
        name for name in inspect.signature(type(module).forward).parameters if "cache" in name or "past" in name
    )


def tokens(*shape):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


@contextlib.contextmanager
def switched(model):
    report = fla.kernelize(model)
    try:
        yield report
    finally:
        report.undo()


@contextlib.contextmanager
def without_interpreter():
    """CPU tensors take the torch routes, as they do for users. Triton itself still sees the variable."""
    describe.cache_clear()
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        describe(torch.device("cpu"))
    try:
        yield
    finally:
        describe.cache_clear()


def parameter_gradients(module, loss):
    names, parameters = zip(*module.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
