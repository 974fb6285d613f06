"""What a suite tells the harness."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

# call: the median device time of a plain call, with a cold L2.   graph: the same for a CUDA graph's replay.
# host: the time until a call returns.   cold: the first call in a new process with an empty Triton cache.
# wall: the time until the device is done, for a call that takes seconds.
Clock = Literal["call", "graph", "host", "cold", "wall"]
LAYERS = 8


@dataclass(frozen=True)
class Request:
    """The command line. A size that was not given is None."""

    device: torch.device
    batch: int | None = None
    length: int | None = None
    heads: int | None = None
    value_heads: int | None = None
    key_size: int | None = None
    value_size: int | None = None
    autotune: bool = False
    normalised: bool = False

    @property
    def custom(self) -> bool:
        """Whether a suite should offer the one shape that was asked for, in place of its own."""
        return any((self.batch, self.length, self.heads, self.value_heads, self.key_size, self.value_size))


@dataclass
class Trial:
    """A case's inputs, made. Contenders are "ours", "upstream" and peers; all return their result in one form."""

    contenders: dict[str, Callable[[], Any]]
    error: Callable[[Any], float]  # of a contender's result, against a reference; compute that on first use
    floor_bytes: int | None = None  # the least that must be read and written
    tolerance: float = 8e-3
    calls: int = 1  # that each contender makes; times and `floor_bytes` are for one
    reset: Callable[[], object] = lambda: None  # restores what a call changes in place, before it is checked


def in_layers(one: Callable[[], Trial]) -> Trial:
    """A step of several layers, each with its own tensors. Alone in a graph, a step is hidden by the graph's launch."""
    trials = [one() for _ in range(LAYERS)]

    def run(name: str) -> list[Any]:
        return [trial.contenders[name]() for trial in trials]

    return Trial(
        {name: functools.partial(run, name) for name in trials[0].contenders},
        lambda results: float(torch.tensor([t.error(r) for t, r in zip(trials, results, strict=True)]).max()),
        trials[0].floor_bytes,
        calls=LAYERS,
        reset=lambda: [trial.reset() for trial in trials],
    )


@dataclass(frozen=True)
class Case:
    op: str
    shape: str  # the row's label
    setup: Callable[[], Trial]
    regime: str = ""  # of a shape's regimes, the tables show the one where we do worst
    clock: Clock = "call"
    baseline: str = "upstream"  # the contender that ours is compared with, or "floor" for a share of copy speed
    headline: bool = False  # shown in the chart, and run by --headline

    @property
    def title(self) -> str:
        return f"{self.op} {self.shape}" + (f" ({self.regime})" if self.regime else "")
