"""Pretending that the tensors are on another card."""

import contextlib
import dataclasses
import functools
import os
from unittest import mock

import torch

from support.bundle import import_source_tree

SHARED_KIB = {"sm80": 163, "sm86": 99, "sm89": 99, "sm120": 99}  # The cards whose code a Hopper card can run.


def _runtime():
    import_source_tree()
    from fla_bundle.native.runtime import hardware, replay

    return hardware, replay


def this_card():
    return _runtime()[0].describe(torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device)


@contextlib.contextmanager
def as_card(card):
    """Every op routes and plans for this `Hardware`."""
    hardware, replay = _runtime()
    with mock.patch.object(hardware, "describe", lambda device: card), mock.patch.dict(replay.programs, clear=True):
        yield


@contextlib.contextmanager
def without_replays():
    _, replay = _runtime()
    with mock.patch.object(replay, "enabled", False), mock.patch.dict(replay.programs, clear=True):
        yield


def pretended_arch():
    return os.environ.get("TRITON_OVERRIDE_ARCH")


def run_as(arch):
    """From now on Triton generates that card's code and assembles it for this one, whose number of SMs stays.

    With None, a process does as its parent."""
    if not (arch := arch or pretended_arch()):
        return
    if this_card().arch != "sm90":
        raise ValueError("--run-as needs a Hopper card")
    hardware, _ = _runtime()
    os.environ["TRITON_OVERRIDE_ARCH"], describe = arch, hardware.describe

    @functools.wraps(describe)
    def pretend(device):
        card = describe(device)
        return (
            dataclasses.replace(card, arch=arch, shared_bytes=SHARED_KIB[arch] * 1024) if card.kind == "cuda" else card
        )

    hardware.describe = pretend


def route_of(card, function, *args, **keywords):
    """The route that a public function chooses on that card. Nothing runs."""
    _runtime()
    from fla_bundle.native.runtime.op import Op

    class Chosen(Exception):
        pass

    def stop(op, inputs, options, needs_grad, option_types):
        raise Chosen(op.route(inputs, options, needs_grad)[0].name)

    with as_card(card), mock.patch.object(Op, "_run", stop):
        try:
            function(*args, **keywords)
        except Chosen as chosen:
            return chosen.args[0]
    raise AssertionError("no op was called")
