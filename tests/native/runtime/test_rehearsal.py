"""A first call compiles its kernels side by side."""

import threading
import warnings
from unittest import mock

import pytest
import torch
from fla_bundle.native.runtime import launch, rehearsal
from support.cards import without_replays
from support.delta_rule import CHUNK, assert_same_bits, both_kinds, make, results


@pytest.fixture(autouse=True)
def nothing_is_rehearsed(monkeypatch):
    monkeypatch.setattr(rehearsal, "_rehearsed", set())


def launch_each(*kernels):
    for kernel in kernels:
        launch.launch(kernel, torch.device("cpu"), (1,), SIZE=16)


def test_each_kernel_is_compiled_once_beside_the_others_and_none_is_started(monkeypatch):
    compiled, together = [], threading.Barrier(3, timeout=20)

    def compile_only(kernel, *_):
        together.wait()
        warnings.simplefilter("ignore", DeprecationWarning)
        return kernel

    def load(kernel, device):
        assert threading.current_thread() is caller
        compiled.append(kernel)

    caller = threading.current_thread()
    monkeypatch.setattr(launch, "load", load)
    monkeypatch.setattr(launch, "compile_only", compile_only)
    monkeypatch.setattr(launch, "start", start := mock.Mock())
    filters = list(warnings.filters)
    for _ in range(2):
        rehearsal.rehearse_once("key", launch_each, "a", "b", "a", "c")
    assert sorted(compiled) == ["a", "b", "c"] and not start.called
    assert warnings.filters == filters
    launch_each("a")
    assert start.call_count == 1


def test_without_the_shortcuts_nothing_is_rehearsed(monkeypatch):
    monkeypatch.setenv("FLA_LAUNCH_SHORTCUTS", "0")
    rehearsal.rehearse_once("key", function := mock.Mock())
    assert not function.called
    monkeypatch.delenv("FLA_LAUNCH_SHORTCUTS")
    rehearsal.rehearse_once("key", function)
    assert function.call_count == 1


def test_a_compilers_error_reaches_the_caller_and_later_launches_run(monkeypatch):
    monkeypatch.setattr(launch, "compile_only", mock.Mock(side_effect=RuntimeError("out of registers")))
    monkeypatch.setattr(launch, "start", start := mock.Mock())
    with pytest.raises(RuntimeError, match="out of registers"):
        rehearsal.rehearse_once("key", launch_each, "a")
    launch_each("a")
    assert start.call_count == 1


@pytest.mark.gpu
@both_kinds
def test_a_training_step_finds_all_of_its_kernels_ready_and_keeps_its_bits(kind):
    x = make(kind, [2100, 70])
    with (
        without_replays(),
        mock.patch.object(launch, "compile_only", wraps=launch.compile_only) as compile_only,
        mock.patch.object(launch, "start", wraps=launch.start) as start,
    ):
        first = results(CHUNK[kind], x, gradients=True)
    ahead, started = ({call.args[0].__name__ for call in spy.call_args_list} for spy in (compile_only, start))
    assert ahead == started and "chain" in ahead
    assert_same_bits(results(CHUNK[kind], x, gradients=True), first)
