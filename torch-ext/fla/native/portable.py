"""Routing for the ops that have one portable Triton kernel and a torch twin."""

import functools

import torch

from .hardware import Hardware, describe, triton_unsupported
from .routing import choose


def choose_route(op: str, backend: str, hardware: Hardware, dtype: torch.dtype, too_large: str | None) -> str:
    """`too_large` is the op's own reason, if it has one, why the kernel cannot take these sizes."""
    routes = {"triton": lambda _: triton_unsupported(hardware, dtype) or too_large, "torch": lambda _: None}
    return choose(op, backend, routes, None)


_remembered_route = functools.lru_cache(maxsize=256)(choose_route)


def runs_triton(op: str, backend: str, device: torch.device, dtype: torch.dtype, too_large: str | None) -> bool:
    return _remembered_route(op, backend, describe(device), dtype, too_large) == "triton"


# All that `torch.compiler.assume_constant_result` does, but for importing the compiler, which takes seconds.
runs_triton._dynamo_marked_constant = True  # type: ignore[attr-defined]
