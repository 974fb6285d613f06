"""Choosing among an op's routes. Each route is a pure function that says why it cannot take a call."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

Call = TypeVar("Call")
BACKENDS = ("auto", "gluon", "triton", "upstream", "torch")
logger = logging.getLogger("fla_bundle")


@functools.lru_cache(maxsize=256)
def _log_once(message: str) -> None:
    logger.info(message)


def check_backend(op: str, backend: object) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"{op}: backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")


def choose(op: str, backend: str, routes: Mapping[str, Callable[[Call], str | None]], call: Call) -> str:
    """The route that `backend` names, or for "auto" the first of `routes` that can take `call`."""
    check_backend(op, backend)
    if backend != "auto":
        reason = routes[backend](call) if backend in routes else "does not exist for this op"
        if reason:
            raise ValueError(f"{op}: backend={backend!r} {reason}")
        return backend
    refusals: list[str] = []
    for name, unsupported in routes.items():
        reason = unsupported(call)
        if not reason:
            if refusals:
                _log_once(f"{op} runs on the {name} route: {'; '.join(refusals)}")
            return name
        refusals.append(f"{name} {reason}")
    raise ValueError(f"{op}: no backend can take this call: {'; '.join(refusals)}")
