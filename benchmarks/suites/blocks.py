"""Whole blocks of transformers' models at their real widths, projections included, with random weights.

The contenders are one module with different hooks: transformers' torch code, upstream's kernels, and ours.
"""

import copy
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import fla_bundle
import torch
from harness.cases import Case, Clock, Request, Trial
from harness.delta_rule import worst_error
from harness.upstream_layers import upstream
from support import pins
from torch import Tensor, nn

OPS = {
    "block-prefill": "A model's linear-attention block: prefill",
    "block-train": "A model's linear-attention block: forward + backward",
    "block-decode": "A model's linear-attention block: decode step",
    "model": "A whole model's prefill, and its forward + backward",
    "generate": "A whole model's `generate`, for each token",
    "block-mla": "A model's latent attention: decode step",
}
# Against float32, a block in bfloat16 rounds a dozen times where an op rounds once or twice.
TOLERANCE = 2e-2
MODEL_TOLERANCE = 0.1  # Those errors add up over 32 layers.
TRAINING_TOKENS = 4096  # the backward of transformers' KDA is quadratic in them, and is also the reference
NEW_TOKENS = 16
_reports: dict[nn.Module, Any] = {}


@dataclass(frozen=True)
class Block:
    label: str
    package: str
    config: str  # its defaults are the real widths
    module: str
    pins: str = ""


LINEAR = [
    Block("Qwen3.5", "qwen3_5", "Qwen3_5TextConfig", "Qwen3_5GatedDeltaNet", "gdn-4x8192-16/32"),
    Block("Kimi Linear", "kimi_linear", "KimiLinearConfig", "KimiLinearDeltaAttention", "kda-1x8192-64/64"),
]
LATENT = [
    Block("DeepSeek-V3", "deepseek_v3", "DeepseekV3Config", "DeepseekV3Attention"),
    Block("Kimi Linear", "kimi_linear", "KimiLinearConfig", "KimiLinearAttention"),
]


def _source(block: Block) -> Any:
    return importlib.import_module(f"transformers.models.{block.package}.modeling_{block.package}")


def _build(block: Block, request: Request) -> tuple[Any, Any, torch.dtype]:
    """The module, its config and its dtype."""
    config = getattr(_source(block), block.config)(attn_implementation="sdpa")
    if request.heads:
        config.num_attention_heads = config.num_key_value_heads = config.linear_num_heads = request.heads
        config.linear_num_key_heads = request.heads
        config.linear_num_value_heads = request.value_heads or 2 * request.heads
    with request.device:
        module = getattr(_source(block), block.module)(config, 0)
    return _ready(module, block, request), config, next(module.parameters()).dtype


def _ready(module: nn.Module, block: Block, request: Request) -> nn.Module:
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(1, 16).log_()
        elif name.endswith("dt_bias"):
            parameter.data.uniform_(-7, -2)  # time steps of 0.001 to 0.1, as these models start with
    if block.pins:
        pins.select(block.pins)
    while _reports:  # An earlier row's module would stay in memory.
        _reports.popitem()[1].undo()
    return module.to(torch.bfloat16 if request.device.type == "cuda" else torch.float32)


def _new_cache(config: Any = None) -> Any:
    return importlib.import_module("transformers").DynamicCache(config=config)


def _bind(module: nn.Module, name: str) -> None:
    if report := _reports.pop(module, None):
        report.undo()
    for part in module.modules():
        for target in part, *getattr(part, "_kernel_funcs", {}).values():
            vars(target).pop("forward", None)
            if name == "upstream" and (forward := upstream().get(getattr(target, "kernel_layer_name", ""))):
                target.forward = MethodType(forward, target)
    if name == "ours":
        _reports[module] = fla_bundle.kernelize(module)


def _trial(module: nn.Module, step: Callable[[Any, torch.dtype], Any], with_upstream: bool = True) -> Trial:
    """`step(module, dtype)` is timed. The reference is transformers' code on a float32 copy of the module."""
    weight, bound = next(module.parameters()), [""]

    def run(name: str) -> Any:
        if bound[0] != name:
            _bind(module, name)
            bound[0] = name
        return step(module, weight.dtype)

    @functools.cache
    def expected() -> Any:
        _bind(module, "transformers")  # older releases of `kernels` share the hooks with the copy
        bound[0] = ""
        return step(copy.deepcopy(module).float(), torch.float32)

    names = ["ours", *(["upstream"] if with_upstream and weight.is_cuda else []), "transformers"]
    contenders: dict[str, Any] = {name: functools.partial(run, name) for name in names}
    return Trial(contenders, lambda result: worst_error(result, expected()), tolerance=TOLERANCE)


def _prefill(block: Block, request: Request, batch: int, tokens: int) -> Trial:
    module, config, dtype = _build(block, request)
    hidden = torch.randn(batch, tokens, config.hidden_size, device=request.device, dtype=dtype)

    @torch.no_grad()
    def step(module: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        cache = _new_cache(config)
        return module(hidden.to(dtype), cache), cache.layers[0].recurrent_states[0]

    return _trial(module.eval(), step)


def _train(block: Block, request: Request, batch: int, tokens: int) -> Trial:
    module, config, dtype = _build(block, request)
    hidden, cotangent = torch.randn(2, batch, tokens, config.hidden_size, device=request.device, dtype=dtype)

    def step(module: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        x = hidden.to(dtype).detach().requires_grad_()
        output = module(x)
        gradients = torch.autograd.grad(output, [x, *module.parameters()], cotangent.to(dtype))
        return output.detach(), *(gradient for gradient in gradients if gradient.ndim in (2, 3))

    return _trial(module.train(), step)


def _decode(block: Block, request: Request, batch: int) -> Trial:
    module, config, dtype = _build(block, request)
    prompt, hidden = torch.randn(batch, 9, config.hidden_size, device=request.device, dtype=dtype).split(8, 1)
    hidden, start = hidden.contiguous(), _new_cache(config)
    _bind(module.eval(), "transformers")
    with torch.no_grad():
        module(prompt, start)
    timed, exact = copy.deepcopy(start), copy.deepcopy(start)
    exact.layers[0].conv_states[0] = exact.layers[0].conv_states[0].float()

    def states(cache: Any) -> tuple[Tensor, ...]:
        return cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0]

    @torch.no_grad()
    def step(runner: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        cache = timed if runner is module else exact
        return runner(hidden.to(dtype), cache), *states(cache)

    trial = _trial(module, step)
    trial.reset = lambda: [state.copy_(first) for state, first in zip(states(timed), states(start), strict=True)]
    return trial


def _whole_model(request: Request) -> Any:
    """Qwen3.5 in the shape of its 4B model."""
    source = _source(LINEAR[0])
    config = source.Qwen3_5TextConfig(hidden_size=2560, intermediate_size=9216, tie_word_embeddings=True)
    with request.device:
        return _ready(source.Qwen3_5ForCausalLM(config), LINEAR[0], request)


def _model(request: Request, tokens: int, training: bool) -> Trial:
    """The last tokens' logits are checked. The gradients are checked in the rows of one block."""
    model = _whole_model(request).train(training)
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=request.device)

    def step(runner: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        if training and runner is model:
            output = runner(ids, labels=ids, use_cache=False)
            torch.autograd.grad(output.loss, list(runner.parameters()))
            return (output.logits[:, -NEW_TOKENS:].detach(),)
        with torch.no_grad():
            return (runner(ids, use_cache=not training, logits_to_keep=NEW_TOKENS).logits,)

    trial = _trial(model, step)
    del trial.contenders["transformers"]
    return replace(trial, tolerance=MODEL_TOLERANCE)


def _generate(request: Request, batch: int) -> Trial:
    """The tokens are forced, so that the contenders' logits can be compared."""
    model = _whole_model(request).eval()
    ids = torch.randint(model.config.vocab_size, (batch, 8 + NEW_TOKENS), device=request.device)

    def forced(so_far: Tensor, scores: Tensor) -> Tensor:
        return scores.scatter(1, ids[:, so_far.shape[1], None], torch.inf)

    def step(runner: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        done = runner.generate(ids[:, :8], max_new_tokens=NEW_TOKENS, logits_processor=[forced], **settings)
        return (torch.stack(done.logits),)

    trial = _trial(model, step)
    del trial.contenders["transformers"]
    return replace(trial, calls=NEW_TOKENS, tolerance=MODEL_TOLERANCE)


def _latent(block: Block, request: Request, batch: int, context: int) -> Trial:
    module, config, dtype = _build(block, request)
    hidden = torch.randn(batch, 1, config.hidden_size, device=request.device, dtype=dtype)
    past = [
        hidden.new_empty(batch, 1, context - 1, size).normal_()
        for size in (module.kv_lora_rank, module.qk_rope_head_dim)
    ]
    rotation = []
    if rotary := getattr(_source(block), "DeepseekV3RotaryEmbedding", None):
        positions = torch.full((batch, 1), context - 1, device=request.device)
        rotation = [rotary(config).to(request.device)(hidden, positions)]
    cache = _new_cache()
    cache.update(past[0], past[1], 0)

    @torch.no_grad()
    def step(module: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        cache.layers[0].keys, cache.layers[0].values = (tensor.to(dtype) for tensor in past)
        return (module(hidden.to(dtype), *rotation, None, cache)[0],)

    return _trial(module.eval(), step, with_upstream=False)


def cases(request: Request) -> Iterator[Case]:
    if not importlib.util.find_spec("transformers"):
        return
    batch, context = request.batch or 1, request.length or 32768
    steps: list[tuple[int, str, Clock]] = [(batch, "eager", "host"), (request.batch or 64, "graph", "graph")]
    for block in LINEAR:
        for op, setup, length in ("block-prefill", _prefill, 8192), ("block-train", _train, TRAINING_TOKENS):
            tokens = request.length or length
            yield Case(op, f"{block.label} {batch}×{tokens}", functools.partial(setup, block, request, batch, tokens))
        for size, label, clock in steps:
            decode = functools.partial(_decode, block, request, size)
            yield Case("block-decode", f"{block.label}, batch {size}, {label}", decode, clock=clock)
    if not request.custom:
        for label, tokens, training in ("prefill", 8192, False), ("forward + backward", TRAINING_TOKENS, True):
            yield Case(
                "model", f"Qwen3.5, 4B, {label}, 1×{tokens}", functools.partial(_model, request, tokens, training)
            )
        yield Case("generate", "Qwen3.5, 4B, batch 1", functools.partial(_generate, request, 1), clock="wall")
    for block in LATENT:
        latent = functools.partial(_latent, block, request, batch, context)
        yield Case("block-mla", f"{block.label} {batch}×{context}", latent, baseline="transformers")
