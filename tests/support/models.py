"""transformers' real model classes, small and with random weights."""

import contextlib
import copy
import inspect
import itertools
import os
from unittest import mock

import fla_bundle as fla
import torch
import transformers
from fla_bundle.native.runtime import hardware, replay

from support.layer_ops import DEVICE, relative_error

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
_INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
_GROUPED = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_QWEN = {**_GROUPED, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}
_KIMI = {"linear_num_heads": 2, "linear_head_dim": 32, "mlp_layer_types": ["dense"] * 2}
_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 24}
_DEEPSEEK = {**_LATENT, "q_lora_rank": 24, "first_k_dense_replace": 2}
# Every token goes to every expert, as a rounding error could change a choice among them.
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_EXPERTS = {**_EXPERTS, "shared_expert_intermediate_size": 16}
# The same goes for an indexer's choice of keys on a GPU, so there it takes them all.
_KEY_BUDGET = 128 if DEVICE == "cuda" else 8
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_compress_ratio": 2}
_QWEN4 = {**_QWEN, **_INDEXED, **_INDEXER, "indexer_budget": _KEY_BUDGET, "hc_count": 2, "hc_lowrank": 8}
_N_GRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 16,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 4,
    "split_ngram_parts": 1,
    "eos_token_id": VOCABULARY - 1,
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 4}

# By the name of its folder in transformers: a model's configuration class and settings.
_DELTA_RULE = {
    "qwen3_next": ("Qwen3NextConfig", {**_HYBRID, **_QWEN, "mlp_only_layers": [0, 1]}),
    "qwen3_5": ("Qwen3_5TextConfig", {**_HYBRID, **_QWEN}),
    "kimi_linear": ("KimiLinearConfig", {**_HYBRID, **_LATENT, **_KIMI}),
    "olmo_hybrid": (
        "OlmoHybridConfig",
        {**_HYBRID, **_GROUPED, "linear_key_head_dim": 24, "linear_value_head_dim": 48},
    ),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", {**_HYBRID, **_QWEN, **_QWEN_EXPERTS}),
    "qwen4": ("Qwen4TextConfig", _QWEN4),
    "qwen4_moe": ("Qwen4MoeTextConfig", {**_QWEN4, **_QWEN_EXPERTS, **_N_GRAMS}),
    "qwen4_exp": ("Qwen4ExpTextConfig", {**_QWEN4, **_QWEN_EXPERTS, **_N_GRAMS}),
    "lara_mini": (
        "LaraMiniConfig",
        {
            **_QWEN,
            **_QWEN_EXPERTS,
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "sliding_attention", "full_attention"],
            "sliding_window": 6,
        },
    ),
    "glm5_next": (
        "Glm5NextTextConfig",
        {
            **_INDEXED,
            **_LATENT,
            **_KIMI,
            "qk_rope_head_dim": 0,
            "q_lora_rank": 24,
            "index_topk": _KEY_BUDGET,
            "index_kpool": 2,
            "index_n_heads": 16,
            "index_head_dim": 16,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 2,
        },
    ),
    "bailing_hybrid": ("BailingHybridConfig", {**_HYBRID, **_LATENT, **_KIMI, "head_dim": 32}),
}
_LATENT_ONLY = {
    "deepseek_v3": ("DeepseekV3Config", _DEEPSEEK),
    "deepseek_v2": ("DeepseekV2Config", _DEEPSEEK),
    "glm4_moe_lite": ("Glm4MoeLiteConfig", {**_LATENT, "q_lora_rank": 24, "mlp_layer_types": ["dense"] * 2}),
    "youtu": ("YoutuConfig", {**_LATENT, "q_lora_rank": 24}),
    "axk1": ("AXK1Config", _DEEPSEEK),
    "minicpm3": ("MiniCPM3Config", {**_LATENT, "q_lora_rank": 24}),
    "mistral4": (
        "Mistral4Config",
        {**_DEEPSEEK, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.5, "partial_rotary_factor": 0.5}},
    ),
    "longcat_flash": (
        "LongcatFlashConfig",
        {
            **_LATENT,
            "q_lora_rank": 24,
            "head_dim": 16,
            "num_layers": 1,
            "ffn_hidden_size": 32,
            "expert_ffn_hidden_size": 16,
            "n_routed_experts": 2,
            "zero_expert_num": 1,
            "moe_topk": 3,
        },
    ),
}
_CONVOLUTION_ONLY = {
    "lfm2": ("Lfm2Config", _CONVOLUTION),
    "lfm2_moe": ("Lfm2MoeConfig", {**_CONVOLUTION, "num_dense_layers": 2}),
    "lfm3": ("Lfm3Config", {**_CONVOLUTION, "head_dim": 16}),
}
_UNPACKABLE = {
    "mamba": ("MambaConfig", {}),
    "falcon_mamba": ("FalconMambaConfig", {}),
    "mamba2": ("Mamba2Config", {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 8, "chunk_size": 8}),
    "bamba": ("BambaConfig", {**_MAMBA2, "attn_layer_indices": [1]}),
    "jamba": ("JambaConfig", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
    "falcon_h1": ("FalconH1Config", {**_MAMBA2, "mamba_d_ssm": 128}),
    "granitemoehybrid": ("GraniteMoeHybridConfig", {**_MAMBA2, "shared_intermediate_size": 16}),
    "nemotron_h": (
        "NemotronHConfig",
        {"hybrid_override_pattern": "M*", "mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "chunk_size": 8},
    ),
    "zamba": ("ZambaConfig", {"num_hidden_layers": 5, "attn_layer_period": 1, "attn_layer_offset": 0}),
    "zamba2": ("Zamba2Config", {"layers_block_type": ["mamba", "hybrid"], "chunk_size": 8}),
    "inkling": ("InklingTextConfig", {"mlp_layer_types": ["dense"] * 2}),
}
_SPARSE = {"deepseek_v32": ("DeepseekV32Config", {**_DEEPSEEK, "index_n_heads": 2, "index_head_dim": 32})}
CONFIGS = _DELTA_RULE | _LATENT_ONLY | _CONVOLUTION_ONLY | _UNPACKABLE | _SPARSE
IS_OLD_STACK = transformers.__version__.startswith("5.17.")


def _installed(names):
    """The oldest transformers lacks some of the models."""
    return [name for name in names if not IS_OLD_STACK or hasattr(transformers, CONFIGS[name][0])]


DELTA_RULE = _installed(_DELTA_RULE)
LATENT = _installed(["kimi_linear", "bailing_hybrid", *_LATENT_ONLY])
KDA = ["kimi_linear", "glm5_next", "bailing_hybrid"]
_OLD_INDEXERS = ["qwen4_exp", "glm5_next"] if IS_OLD_STACK else []
PACKABLE = [name for name in _installed(_DELTA_RULE | _LATENT_ONLY | _CONVOLUTION_ONLY) if name not in _OLD_INDEXERS]
UNPACKABLE = _installed(_UNPACKABLE) + _OLD_INDEXERS
# One of each kind of block, for the tests that are too slow to run on all.
LINEAR = ["qwen3_next", "qwen3_5", "kimi_linear", "olmo_hybrid"]
# transformers 5.17 calls the cache `past_key_values`.
CACHE = "past_key_values" if IS_OLD_STACK else "cache"

_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "temporal_patch_size": 1,
    "spatial_merge_size": 2,
    "out_hidden_size": HIDDEN,
}
IMAGE_TOKEN = VOCABULARY - 2


def _ready(model):
    torch.backends.cudnn.allow_tf32 = False  # transformers' convolution is the reference
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # a long memory, so that a lost state shows
            parameter.data.uniform_(-4, -1)
        elif "norm" in key or not parameter.any():
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(DEVICE).eval()


def _config(name, **changes):
    kind, settings = CONFIGS[name]
    config = getattr(transformers, kind)
    settings = copy.deepcopy({**_COMMON, **settings, **changes})
    if IS_OLD_STACK and "indexed_attention" in settings.get("layer_types", ()):
        settings["layer_types"] = _HYBRID["layer_types"]
    return config(**settings)


def build(name, attention="sdpa", **changes):
    torch.manual_seed(0)
    if name == "glm5_next":  # It has no class for text alone.
        return build_vision_language(name, attention, **changes)
    if name == "mistral4":  # The Auto class does not list it.
        return _ready(transformers.Mistral4ForCausalLM(_config(name, attn_implementation=attention, **changes)))
    attention = None if name in _UNPACKABLE else attention
    return _ready(
        transformers.AutoModelForCausalLM.from_config(_config(name, **changes), attn_implementation=attention)
    )


def build_vision_language(name="qwen3_5", attention="sdpa", **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, CONFIGS[name][0].replace("Text", ""))
    config = kind(text_config=_config(name, **changes).to_dict(), vision_config=_VISION, image_token_id=IMAGE_TOKEN)
    return _ready(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention))


def reloaded(model, folder):
    """The model as a user gets it: from files, with transformers' defaults."""
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder).to(DEVICE)


def linear_block(model):
    return next(module for module in model.modules() if hasattr(module, "conv1d"))


def cache_keyword(module):
    """transformers has renamed it."""
    return next(
        name for name in inspect.signature(type(module).forward).parameters if "cache" in name or "past" in name
    )


def tokens(*shape):
    return torch.randint(1, IMAGE_TOKEN, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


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
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        cpu = inspect.unwrap(hardware.describe)(torch.device("cpu"))
    describe = hardware.describe
    with (
        mock.patch.object(hardware, "describe", lambda device: cpu if device.type == "cpu" else describe(device)),
        mock.patch.dict(replay.programs, clear=True),
    ):
        yield


def parameter_gradients(module, loss):
    """Some parameters, such as an indexer's, have none."""
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    gradients = zip(trained, torch.autograd.grad(loss, list(trained.values()), allow_unused=True), strict=True)
    return {name: gradient for name, gradient in gradients if gradient is not None}


def assert_all_close(got, expected, bound=BOUND):
    assert got.keys() == expected.keys()
    errors = {key: relative_error(got[key], expected[key]) for key in expected}
    assert not {key: error for key, error in errors.items() if not error < bound}


def training_step(model, ids, counted=None, run=None, **kwargs):
    """The logits of the `counted` tokens, by default all, and their loss's gradients."""
    logits = (model if run is None else run)(ids, **kwargs).logits
    logits, ids = (logits.flatten(0, 1), ids.flatten()) if counted is None else (logits[counted], ids[counted])
    loss = torch.nn.functional.cross_entropy(logits.float(), ids, reduction="sum")
    return {"logits": logits.detach(), **parameter_gradients(model, loss)}


def joined(steps):
    """What one step on all of the `steps`' sequences should give."""
    sums = {key: sum(step[key] for step in steps if key in step) for key in set().union(*steps) - {"logits"}}
    return sums | {"logits": torch.cat([step["logits"] for step in steps])}


def one_by_one(model, ids, lengths):
    return joined([training_step(model, sequence[None], use_cache=False) for sequence in ids.flatten().split(lengths)])


def packing(lengths, rows=1):
    """Everything that `DataCollatorWithFlattening` can give, for `rows` rows of equal length."""
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    return {
        "position_ids": torch.cat([torch.arange(length) for length in lengths]).view(rows, -1).to(DEVICE),
        "seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).view(rows, -1).int().to(DEVICE),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


def ops_of(name):
    """The op for prefill and the one for decoding."""
    return ("chunk_kda", "kda_step") if name in KDA else ("chunk_gated_delta_rule", "gated_delta_net_step")


def compile_recording(module, backend=None):
    """`module` compiled as one graph, and the set that receives the names of our custom ops in it."""
    torch.compiler.reset()
    # Inductor spends most of a minute in the C++ compiler for each block.
    backend, ops = backend or ("inductor" if DEVICE == "cuda" else "aot_eager"), set()

    def record(graph, inputs):
        ops.update(str(node.target).split(".")[1] for node in graph.graph.nodes if "fla_bundle." in str(node.target))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return torch.compile(module, fullgraph=True, backend=record), ops
