"""A replayed call starts the same kernels with the same arguments as the function that it stands for."""

import gc
import os
import random
import subprocess
import sys
import weakref
from unittest import mock

import fla_bundle as fla
import pytest
import torch
from fla_bundle.native.runtime import compat, launch, replay
from support.bundle import ROOT
from support.cards import without_replays
from support.delta_rule import CHUNK, FUSED, UPDATE, assert_same_bits, both_kinds, check, make, on, results
from support.stand_in_driver import StandInDriver
from support.targets import compile_elsewhere


def count_programs():
    return sum(map(len, replay.programs.values()))


@both_kinds
def test_a_replay_follows_new_values_and_lengths_and_repeats_the_bits(kind):
    op, x = on("triton", CHUNK[kind]), make(kind, [9, 4], **FUSED)
    first = results(op, x, gradients=True)
    results(op, {**x, "k": x["q"]}, gradients=True)  # It is traced with one tensor in two places.
    assert count_programs() == 3  # The checks, the forward and the backward.
    assert_same_bits(results(op, x, gradients=True), first)
    check(op, make(kind, [2, 11, 5], seed=1, **FUSED), gradients=True)
    assert count_programs() == 3


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_replayed_update_writes_the_pool_once(backend):
    def pool_after_steps():
        x = make("gdn", 1, batch=2)
        pool, _ = x.pop("initial_state"), x.pop("output_final_state")
        for rows in [0, 1], [1, 0], [0, -1], [1, 0]:
            UPDATE["gdn"](**x, state=pool, state_indices=torch.tensor(rows, device=pool.device), backend=backend)
        return pool

    with without_replays():
        expected = pool_after_steps()
    assert torch.equal(pool_after_steps(), expected) and count_programs() == 1


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def delta_step(draw, kda, packed, heads, dtype=torch.bfloat16, backend="auto"):
    B, T = 1 if packed else draw.choice([1, 1, 2, 5]), draw.choice([1, 16, 64, 2048, *draw.sample(range(2, 3000), 6)])
    q, k, v = empty(B, T, 3 * heads, 128, dtype=dtype).chunk(3, 2)
    x = [q, k, v, empty(B, T, heads, *[128] * kda), empty(B, T, heads), empty(heads), empty(heads * 128**kda)]
    x = [tensor.requires_grad_() for tensor in x]
    options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "backend": backend}
    options["cu_seqlens"] = torch.zeros(draw.randint(2, 9), dtype=torch.int32) if packed else None
    slope, op = empty(*v.shape, dtype=dtype), CHUNK["kda" if kda else "gdn"]
    return lambda: torch.autograd.grad(op(*x[:5], A_log=x[5], dt_bias=x[6], **options)[0], x, slope)


def decode_step(draw):
    B, T, offset = draw.randint(1, 80), draw.choice([1, 1, 3]), draw.choice([0, 0, 1])
    q, scalars = empty(B * T * 4 * 128 + 1)[offset:][: B * T * 4 * 128].view(B, T, 4, 128), empty(B, T, 4)
    pool, rows = empty(draw.randint(1, 3), 4, 128, 128), empty(B, dtype=torch.int32)
    return lambda: UPDATE["gdn"](q, q, q, scalars, scalars, pool, rows)


def serving_step(draw):
    T, N = draw.choice([8, 40, *draw.sample(range(64, 3000), 6)]), draw.choice([2, 3, 5])
    q, scalars, rows = empty(1, T, 4, 128), empty(1, T, 4), empty(N, dtype=torch.int32)
    pools, weights = (empty(9, 1536, 4), empty(9, 4, 128, 128)), (empty(1536, 4), empty(128), empty(4), empty(4))
    x, bounds = empty(1, T, 1536), torch.zeros(N + 1, dtype=torch.int32)
    more = {"final_state_indices": rows, "cu_seqlens": bounds}

    def step():
        fla.causal_conv1d_update(x.mT, pools[0], weights[0], state_indices=rows, **more)
        UPDATE["gdn"](q, q, q, scalars, scalars, pools[1], rows, use_qk_l2norm_in_kernel=True, **more)
        fla.gated_delta_net_step(
            *(each.transpose(0, 1)[:N] for each in (x, q, scalars, scalars)), *pools, *weights, rows
        )

    return step


def mla_step(draw, cache):
    count, columns, pages = draw.randint(1, 40), draw.choice([1, 16, *range(2, 9)]), draw.randint(1, 9)
    caches = {
        "one tensor": empty(pages, 64, 1, 576),
        "two tensors": (empty(pages, 64, 1, 512), empty(pages, 64, 1, 64)),
        "as bytes": empty(pages, 64, 1, 576, dtype=torch.float8_e4m3fnuz),
    }
    starts, lengths, table = (empty(*shape, dtype=torch.int32) for shape in [(count + 1,), (count,), (count, columns)])
    q = empty(count * draw.choice([1, 1, 4]), 16, 576)
    return lambda: fla.mla_decode_fwd(q, caches[cache], None, starts, lengths, columns, table, 0.1)


def layer_step(draw):
    tokens = draw.choice([1, 16, *draw.sample(range(2, 3000), 6)])
    x, weight, state = empty(1, tokens, 256).mT.requires_grad_(), empty(256, 4), empty(1, 256, 4)
    bounds, slope = torch.zeros(draw.randint(2, 9), dtype=torch.int32), empty(1, tokens, 256)

    def step():
        y = fla.causal_conv1d_fn(x, weight, None, "silu", cu_seqlens=bounds).mT
        torch.autograd.grad(fla.rms_norm_gated(y, y, weight[:, 0]), x, slope)
        fla.causal_conv1d_update(x.detach()[:, :, :3], state, weight)

    return step


STEPS = {
    "gdn": (delta_step, False, False, 2),
    "gdn packed": (delta_step, False, True, 24),
    "gdn packed and split": (delta_step, False, True, 2),
    "gdn float16": (delta_step, False, True, 2, torch.float16),
    "kda packed": (delta_step, True, True, 2),
    "kda portable": (delta_step, True, False, 2, torch.bfloat16, "triton"),
    "decode": (decode_step,),
    "layers": (layer_step,),
    "serving": (serving_step,),
    **{f"mla, {cache}": (mla_step, cache) for cache in ("one tensor", "two tensors", "as bytes")},
}


def replays_alike(hardware, name):
    draw, (make_step, *settings), replayed = random.Random(0), STEPS[name], 0
    with StandInDriver() as driver:
        for _ in range(40):
            step = make_step(draw, *settings)
            expected = driver.launches_of(step)
            with mock.patch.object(replay, "enabled", True), mock.patch.object(replay, "programs", driver.programs):
                assert driver.launches_of(step) == expected != []
            replayed += not driver.went_through_triton
    assert replayed >= 15, f"only {replayed} of the calls, nearly all with new sizes, were replayed"


@pytest.mark.targets
@pytest.mark.parametrize(("arch", "name"), [*(("sm90", name) for name in STEPS), ("sm80", "gdn"), ("gfx942", "decode")])
def test_with_any_sizes_the_driver_gets_the_kernel_and_arguments_that_triton_would_give_it(arch, name):
    compile_elsewhere(arch, replays_alike, name)


def small_then_large_pool(hardware):
    q, scalars, rows = empty(1, 1, 4, 128), empty(1, 1, 4), empty(1, dtype=torch.int32)
    with (
        StandInDriver() as driver,
        mock.patch.object(replay, "enabled", True),
        mock.patch.object(torch.version, "hip", "7"),
    ):
        found = []
        for pool in [empty(9, 4, 128, 128)] * 3 + [empty(2**14 + 1, 4, 128, 128)]:  # A CPU maps only what is touched.
            found += driver.launches_of(lambda pool=pool: UPDATE["gdn"](q, q, q, scalars, scalars, pool, rows))
            found[-1] = found[-1].specialisation, driver.went_through_triton
    assert found[2] == (found[0][0], False) and found[3][0] != found[0][0]


@pytest.mark.targets
def test_on_amd_a_pool_above_2_gib_gets_a_kernel_of_its_own():
    compile_elsewhere("gfx942", small_then_large_pool)


def hooked_launches(hardware):
    from triton import knobs

    step = decode_step(random.Random(0))
    with StandInDriver() as driver, mock.patch.object(replay, "enabled", True):

        def goes_through_triton():
            assert driver.launches_of(step)
            return driver.went_through_triton

        assert [goes_through_triton() for _ in range(3)] == [True, True, False]
        knobs.runtime.launch_enter_hook.add(print)
        assert goes_through_triton() and goes_through_triton() and count_programs() == 1
        knobs.runtime.launch_enter_hook.remove(print)
        assert not goes_through_triton()


@pytest.mark.targets
def test_replays_step_aside_while_a_launch_hook_is_set():
    compile_elsewhere("sm90", hooked_launches)


@pytest.mark.gpu
def test_a_launch_hook_sees_our_kernels(monkeypatch):
    from triton import knobs

    x, names = make("gdn", 70), []
    for _ in range(3):
        CHUNK["gdn"](**x)
    monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", [lambda launch: names.append(launch.get()["name"])])
    CHUNK["gdn"](**x)
    assert any("scan" in name for name in names)


@pytest.mark.gpu
@both_kinds
def test_on_a_gpu_a_replay_does_not_go_through_triton(kind, monkeypatch):
    if compat.triton_version() > compat.NEWEST_TRITON:
        pytest.skip("this Triton's launcher is not known")
    x, other = make(kind, [2100, 70], **FUSED), make(kind, [70, 2150, 3], seed=1, **FUSED)
    with without_replays():
        expected = results(CHUNK[kind], other, gradients=True)
    for _ in range(2):
        results(CHUNK[kind], x, gradients=True)
    monkeypatch.setattr(compat, "settle_cache_key", None)  # Each launch through Triton calls it.
    assert_same_bits(results(CHUNK[kind], other, gradients=True), expected)


@pytest.mark.parametrize(("value", "programs"), [("0", 0), ("1", 1)])
def test_an_environment_variable_turns_replays_off(value, programs):
    code = """if True:
        import torch
        from support.bundle import import_source_tree
        fla, x = import_source_tree(), torch.ones(4)
        [fla.rms_norm_gated(x, x, x) for _ in range(3)]
        print(sum(map(len, fla.native.runtime.replay.programs.values())))
    """
    env = {**os.environ, "FLA_LAUNCH_SHORTCUTS": value, "TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "tests")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{programs}\n"


def test_a_replay_does_not_spare_another_call_its_checks():
    indices = (torch.tensor(values, dtype=torch.int32) for values in ([0, 1], [3], [[0]]))
    starts, lengths, table = indices
    good = q, cache, *rest = torch.ones(1, 2, 48), torch.ones(1, 4, 1, 48), None, starts, lengths, 3, table, 0.1, 32, 16
    for _ in range(3):
        fla.mla_decode_fwd(*good)
    assert count_programs() == 1
    for message, arguments in {
        "kv_buffer must be on q's device": (q, cache.to("meta"), *rest),
        "kv_buffer must have shape": (q, cache[..., :40], *rest),
        "q requires grad": (q.clone().requires_grad_(), cache, *rest),
        "causal must be True or False": (*good, 1),
        "kv_lora_rank must be an integer": (*good[:-2], 32.0, 16),
    }.items():
        with pytest.raises(ValueError, match=message):
            fla.mla_decode_fwd(*arguments)


def test_a_program_keeps_no_tensor_alive():
    x = make("gdn", 3)
    outputs = [on("triton", CHUNK["gdn"])(**x)[0] for _ in range(2)]
    assert count_programs() == 1
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x["q"], x["v"], *outputs)]
    del x, outputs
    gc.collect()
    assert [storage() for storage in storages] == [None] * 4


def test_a_traced_call_frees_its_tensors_without_the_garbage_collector(monkeypatch):
    monkeypatch.setattr(launch, "start", lambda *_: None)  # The interpreter makes cycles of its own.
    x = make("gdn", 3)
    on("triton", CHUNK["gdn"])(**x)
    gc.disable()
    try:
        storage = weakref.ref(on("triton", CHUNK["gdn"])(**x)[0].untyped_storage())
        assert count_programs() == 1 and storage() is None
    finally:
        gc.enable()
