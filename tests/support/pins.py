"""Keeps upstream from autotuning, which takes minutes for each op and head count.

`upstream_pins.json` holds the winning configuration of each of its kernels, tuned on an H200 for three shapes.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

PINS: dict[str, dict[str, dict[str, int]]] = json.loads(
    (Path(__file__).parent / "upstream_pins.json").read_text(encoding="utf-8")
)
_active: dict[str, dict[str, int]] = {}
_tuned: list[Any] = []


def select(shape: str) -> None:
    """Use the configurations that won on this shape from now on."""
    _active.clear()
    _active.update(PINS[shape])
    while _tuned:
        _tuned.pop().cache.clear()


def _fits(tuner: Any, config: Any, kwargs: dict[str, Any]) -> bool:
    """A pin can ask for too much shared memory at another head size."""
    if not torch.cuda.is_available() or torch.version.hip:
        return True
    compiled = tuner.fn.run(*tuner.nargs.values(), **{**kwargs, **config.all_kwargs(), "warmup": True})
    card: Any = torch.cuda.get_device_properties()
    return bool(compiled.metadata.shared <= card.shared_memory_per_block_optin)


@contextmanager
def pinned() -> Iterator[None]:
    """Each kernel takes, of the configurations that it allows for a call and that fit, the one nearest to its pin."""
    from triton.runtime.autotuner import Autotuner

    allowed = Autotuner.prune_configs

    def nearest(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        name = tuner.base_fn.__name__
        pin = next((pins[name] for pins in (_active, *PINS.values()) if name in pins), {"num_warps": 4})
        _tuned.append(tuner)
        tuner.cache_results = False  # a pinned choice must not pass for a tuned one later
        configs = sorted(allowed(tuner, kwargs), key=lambda config: -len(config.all_kwargs().items() & pin.items()))
        return [next((config for config in configs if _fits(tuner, config, kwargs)), configs[0])]

    with mock.patch.multiple(Autotuner, prune_configs=nearest, _bench=lambda *args, **kwargs: [0.0]):
        yield
