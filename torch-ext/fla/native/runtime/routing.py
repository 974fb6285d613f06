"""An op's routes, and choosing among them. A route is a pure function that says why it cannot take a call."""

import contextlib
import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from . import compat
from .checks import Checks
from .hardware import Hardware, gluon_unsupported

Inputs = TypeVar("Inputs")
Options = TypeVar("Options")
BACKENDS = ("auto", "gluon", "triton", "upstream", "torch")
OUR_KERNELS = ("gluon", "triton")
logger = logging.getLogger("fla_bundle")
_listeners: list[list[str]] = []


@dataclasses.dataclass(frozen=True)
class Call(Generic[Inputs, Options]):
    """A checked call. Every op's options have the public function's name in `function`, and the user's `backend`."""

    inputs: Inputs
    options: Options
    hardware: Hardware
    needs_grad: bool = False
    route: str = ""  # Empty until one is chosen.


def takes_anything(call: Call[Any, Any]) -> None:
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """`forward` returns the op's results. Autograd differentiates it, unless the route has our kernels."""

    name: str
    unsupported: Callable[[Any], str | None]
    forward: Callable[..., Any]
    # From the call, the gradient of each result and what was saved, it finds the gradient of each input.
    backward: Callable[..., Any] | None = None
    # It takes the place of `forward` when gradients are needed, and returns the results and some tensors to save.
    forward_saving: Callable[..., Any] | None = None

    @property
    def has_kernels(self) -> bool:
        return self.name in OUR_KERNELS


def choose(routes: Sequence[Route], call: Call[Any, Any]) -> Route:
    """The route that the call's `backend` names, or for "auto" the first that can take it."""
    checks, backend = Checks(call.options.function), call.options.backend
    checks.one_of("backend", backend, BACKENDS)
    refusals: dict[str, str] = {}
    for route in routes:
        if backend in ("auto", route.name):
            if reason := route.unsupported(call):
                refusals[route.name] = reason
                continue
            if refusals:
                _explain(routes, route, call, refusals)
            for listener in _listeners:
                listener.append(route.name)
            return route
    checks.fail(f"backend={backend!r} {refusals.get(backend, 'does not exist for this op')}")


def _explain(routes: Sequence[Route], chosen: Route, call: Call[Any, Any], refusals: dict[str, str]) -> None:
    opening, hardware = f"{call.options.function} runs on the {chosen.name} route", call.hardware
    _log_once(f"{opening}: {'; '.join(f'{name} {reason}' for name, reason in refusals.items())}")
    silence = f"Passing backend={chosen.name!r} keeps this route without the warning."
    if not chosen.has_kernels and hardware.is_accelerator:
        _warn_once(
            f"{opening}, which is slower than our kernels: the triton route {refusals['triton']}. "
            f"Meet that need to get them. {silence}"
        )
    elif "gluon" in refusals and gluon_unsupported(hardware):
        with_gluon = dataclasses.replace(call, hardware=dataclasses.replace(hardware, triton=compat.NEWEST_TRITON))
        if not routes[0].unsupported(with_gluon):
            _warn_once(
                f"{opening}, without this card's fastest kernels: the gluon route {refusals['gluon']}. "
                f"Install such a Triton, or a newer version of this bundle. {silence}"
            )


@functools.lru_cache(maxsize=256)
def _log_once(message: str) -> None:
    logger.info(message)


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@contextlib.contextmanager
def chosen_routes() -> Iterator[list[str]]:
    """Yields a list that receives the name of each route that is chosen. A replayed call chooses none."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()
