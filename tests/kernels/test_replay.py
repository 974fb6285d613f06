"""A replayed call starts the same kernels with the same arguments as the function that it stands for."""

import gc
import sys
import types
import weakref

import pytest
import torch
from fla_bundle.native import launch, replay
from fla_bundle.native.delta_rule.call import Inputs, Options
from fla_bundle.native.delta_rule.chunk import backward, forward, plan, split
from fla_bundle.native.driver_call import driver_call
from fla_bundle.native.hardware import Hardware, describe
from fla_bundle.native.mla import api as mla
from fla_bundle.native.mla import launcher  # noqa: F401 (`started` patches only what has been imported)
from support import delta_rule as cases
from support.delta_rule import CHUNK, FUSED, assert_same_bits, both_kinds, check, make, on, results

HOPPER = Hardware("cuda", "sm90", 132, 227 * 1024, (3, 6))


def replays():
    return sum(map(callable, replay._replays.values()))


@both_kinds
def test_a_replay_follows_new_values_and_repeats_the_bits(kind, monkeypatch):
    monkeypatch.setattr(plan, "_SHORTEST_SEGMENT", 1)
    op, x = on("triton", CHUNK[kind]), make(kind, [9, 4], **FUSED)
    first = results(op, x, gradients=True)
    results(op, {**x, "k": x["q"]}, gradients=True)  # recorded with one tensor in two places
    assert replays() == 2
    assert_same_bits(results(op, x, gradients=True), first)
    check(op, make(kind, [2, 11], seed=1, **FUSED), gradients=True)


@pytest.fixture
def started(monkeypatch):
    """What the driver would be given, on CPU tensors. An address stands as its tensor's number and an offset."""
    calls, allocated = [], []

    def compiled_kernel(kernel, *args, **constants):
        name = kernel.__name__
        return types.SimpleNamespace(run=lambda *args: calls.append((name, args)), function=0, packed_metadata=0)

    def kept_alive(allocate):
        return lambda *args, **options: allocated.append(allocate(*args, **options)) or allocated[-1]

    def during(function):
        calls.clear()
        returned, addresses = function(), {}

        def plain(arg):
            if isinstance(arg, (tuple, list)):
                return [plain(item) for item in arg]
            if hasattr(arg, "block_shape"):
                return type(arg), {**vars(arg), "base": plain(arg.base)}
            if torch.is_tensor(arg):
                return plain(arg.data_ptr()), arg.dtype, arg.shape
            for start, size in known if type(arg) is int else ():
                if 0 <= arg - start < size:
                    return "address", addresses.setdefault(start, len(addresses)), arg - start
            return arg

        known = {(tensor.data_ptr(), tensor.nbytes) for tensor in allocated}
        return plain(calls), plain(returned)

    for owner, name in (torch, "empty"), (torch, "zeros"), (torch.Tensor, "new_empty"), (torch.Tensor, "new_zeros"):
        monkeypatch.setattr(owner, name, kept_alive(getattr(owner, name)))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "_compiles", lambda device: True)
    monkeypatch.setattr(split, "_compiled", set())
    real = launch.launch

    class Kernel:
        def __init__(self, kernel):
            self.fn, self.params, self.__name__ = kernel.fn, (), kernel.fn.__name__

        def __getitem__(self, grid):
            return lambda *args, **constants: compiled_kernel(self)

    for name, module in list(sys.modules.items()):
        if name.startswith("fla_bundle.native.") and module is not launch and vars(module).get("launch") is real:
            monkeypatch.setattr(module, "launch", lambda kernel, *args, **rest: real(Kernel(kernel), *args, **rest))
    return during


def assert_replays_alike(started, call):
    """Each `call` makes new tensors."""
    started(call)  # compiles
    recorded = started(call)
    assert recorded[0] and replays()
    assert started(call) == recorded


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("gluon", [False, True], ids=["triton", "gluon"])
@pytest.mark.parametrize("packed", [False, True], ids=["fixed", "packed"])
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
def test_the_driver_gets_the_same_chunked_launches(started, kda, packed, gluon):
    options = Options(0.1, l2norm=True, gate_activation=True, output_final_state=True, gluon=gluon)

    def step():
        q, k, v = (empty(1, 2048, 2, 128) for _ in range(3))
        gates = empty(1, 2048, 2, *[128] * kda), empty(1, 2048, 2), empty(2), empty(2 * 128**kda)
        x = Inputs(q, k, v, *gates, cu_seqlens=empty(3, dtype=torch.int32) if packed else None)
        result, kept = forward.forward(x, options, HOPPER, keep=not kda)
        return result, kept, backward.backward(x, options, HOPPER, empty(*v.shape), None, kept)[:5]

    assert_replays_alike(started, step)
    assert replays() == 2


def mla_arguments(cache):
    cu_seqlens, lengths, table = (empty(*shape, dtype=torch.int32) for shape in [(3,), (2,), (2, 4)])
    return empty(2, 16, 576), cache, None, cu_seqlens, lengths, 9, table, 0.1


MLA_CACHES = {
    "one tensor": lambda: empty(9, 64, 1, 576),
    "two tensors": lambda: (empty(9, 64, 1, 512), empty(9, 64, 1, 64)),
    "as bytes": lambda: empty(9, 64, 1, 576, dtype=torch.float8_e4m3fnuz),
}


@pytest.mark.parametrize("cache", MLA_CACHES)
@pytest.mark.parametrize("route", ["triton", "gluon"])
def test_the_driver_gets_the_same_mla_launches(started, route, cache, monkeypatch):
    monkeypatch.setattr(mla, "describe", lambda _: HOPPER)

    @torch.inference_mode()
    def step():
        return mla.mla_decode_fwd(*mla_arguments(MLA_CACHES[cache]()), backend=route, return_lse=True)

    assert_replays_alike(started, step)


def test_an_empty_view_keeps_its_null_address(started, monkeypatch):
    monkeypatch.setattr(mla, "describe", lambda _: HOPPER)
    assert_replays_alike(started, lambda: mla.mla_decode_fwd(*mla_arguments(empty(9, 64, 1, 576)), 576, 0))


def test_a_replay_does_not_spare_another_call_its_checks(started, monkeypatch):
    monkeypatch.setattr(mla, "describe", lambda _: HOPPER)
    good = mla_arguments(empty(9, 64, 1, 576))
    assert_replays_alike(started, lambda: mla.mla_decode_fwd(*good))
    q, cache, *rest = good
    for message, arguments in {
        "kv_buffer must be on q's device": (q, cache.to("meta"), *rest),
        "kv_buffer must be a tensor or a pair": (q, (cache,), *rest),
        "q requires grad": (q.clone().requires_grad_(), cache, *rest),
        "causal must be True or False": (*good, 512, 64, 1),
        "kv_lora_rank must be an integer": (*good, 512.0),
    }.items():
        with pytest.raises(ValueError, match=message):
            mla.mla_decode_fwd(*arguments)


@pytest.mark.gpu
@both_kinds
def test_a_loop_repeats_the_drivers_calls_and_follows_new_values(kind):
    x, other = make(kind, [2100, 70], **FUSED), make(kind, [70, 2100], seed=1, **FUSED)
    expected = {name: tensor.cpu() for name, tensor in results(CHUNK[kind], other, gradients=True).items()}
    replay._driver_calls.clear()
    for _ in range(8):
        results(CHUNK[kind], x, gradients=True)
    assert torch.version.hip or sum(map(bool, replay._driver_calls.values())) >= 2
    for name in cases.DIFFERENTIABLE + ("cu_seqlens",):
        x[name].copy_(other[name])
    assert_same_bits({name: tensor.cpu() for name, tensor in results(CHUNK[kind], x, gradients=True).items()}, expected)


def launcher_as_triton_builds_it(last, descriptors):
    from triton.backends.nvidia.driver import CudaLauncher, wrap_handle_tensordesc

    run, signature = object.__new__(CudaLauncher), {0: "tensordesc<bf16[64, 64]>" if descriptors else "i32"}
    vars(run).update(
        dict.fromkeys(["launch_cooperative_grid", "launch_pdl", "global_scratch_size", "profile_scratch_size"], 0)
    )
    vars(run).update(
        global_scratch_align=1, profile_scratch_align=1, launch=wrap_handle_tensordesc(last, signature, None)
    )
    return run


@pytest.mark.parametrize("descriptors", [False, True])
def test_a_driver_call_is_the_one_that_tritons_launcher_makes(descriptors, capsys):
    run = launcher_as_triton_builds_it(print, descriptors)
    args = *range(9), types.SimpleNamespace(base=9, shape=[10], strides=[11], padding="zero")
    function, final = driver_call(run, args)
    assert not capsys.readouterr().out
    run(*args)
    expected = capsys.readouterr().out
    function(*final)
    assert capsys.readouterr().out == expected != ""
    run.global_scratch_size = 128
    assert driver_call(run, args) is None


def test_a_function_that_uses_another_tensor_is_never_replayed():
    x = make("gdn", 3)
    inputs, options = Inputs(*(x[name] for name in cases.TOKENS)), Options(0.1)

    def copying(tensors):
        doubled = Inputs(*tensors)._replace(v=2 * tensors[2])
        return forward._launches(doubled, options, describe(inputs.q.device), False)

    outputs = [replay.replayed(copying, inputs)[0] for _ in range(3)]
    assert not replays()
    assert torch.equal(outputs[0], outputs[2])


def test_a_recording_keeps_no_tensor_alive():
    x = make("gdn", 3)
    outputs = [on("triton", CHUNK["gdn"])(**x)[0] for _ in range(2)]
    assert replays() == 1
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x["q"], x["v"], *outputs)]
    del x, outputs
    gc.collect()
    assert [storage() for storage in storages] == [None] * 4
