"""Training a small model of an installed flash-linear-attention, with `patch_fla` and without.

Each contender starts from the same weights, and learns to predict a sequence that repeats. Its losses are checked
against those without the patch, so they are also upstream's reference.
"""

import contextlib
import copy
import functools
import importlib
import importlib.util
from collections.abc import Iterator

import fla_bundle
import torch
from harness.cases import Case, Request, Trial
from support import pins
from torch import Tensor

OPS = {
    "pip-training": "A model of pip's `fla.models`: a training step",
    "pip-first-step": "The same model's first step, with an empty Triton cache",
}
MODELS = {"GatedDeltaNet": "gdn-4x8192-16/32", "KDA": "kda-1x8192-64/64"}  # Each with its pins.
SIZES = {"hidden_size": 2048, "num_hidden_layers": 2, "vocab_size": 4096}  # The heads are each model's default.
BATCH, TOKENS, PERIOD, STEPS = 2, 4096, 1000, 20


def _trial(request: Request, name: str, steps: int) -> Trial:
    models = importlib.import_module("fla.models")
    with request.device:
        start = getattr(models, f"{name}ForCausalLM")(getattr(models, f"{name}Config")(**SIZES)).train()
    cycle = torch.randint(SIZES["vocab_size"], (BATCH, PERIOD), device=request.device)
    ids = cycle[:, torch.arange(TOKENS) % PERIOD]
    pins.select(MODELS[name])

    def train(is_patched: bool) -> Tensor:
        model, losses = copy.deepcopy(start), []
        optimiser = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True)
        with contextlib.ExitStack() as stack:
            if is_patched:
                stack.callback(fla_bundle.patch_fla().undo)
            for _ in range(steps):
                with torch.autocast(request.device.type, torch.bfloat16):
                    loss = model(ids, labels=ids, use_cache=False).loss
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
                losses.append(loss.detach())
        return torch.stack(losses)

    expected = functools.cache(lambda: train(False))

    def error(losses: Tensor) -> float:
        """The worst of any step, as a share of that step's loss."""
        return float(((losses - expected()).abs() / expected()).max())

    return Trial({"ours": lambda: train(True), "upstream": lambda: train(False)}, error, calls=steps)


def cases(request: Request) -> Iterator[Case]:
    if importlib.util.find_spec("fla") and not request.custom:
        for name in MODELS:
            label = f"{name}, 2 layers, {BATCH}×{TOKENS}"
            yield Case("pip-training", label, functools.partial(_trial, request, name, STEPS), clock="wall")
            yield Case("pip-first-step", label, functools.partial(_trial, request, name, 1), clock="cold")
