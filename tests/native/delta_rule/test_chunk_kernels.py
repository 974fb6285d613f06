"""What the public functions' tests cannot reach in the chunked kernels, or cannot reach without a GPU."""

import dataclasses
import math
import random
from itertools import accumulate, pairwise

import pytest
import torch
from fla_bundle.native.delta_rule.call import Inputs, Options, Variant
from fla_bundle.native.delta_rule.chunk import pipeline, plan, split, tables
from fla_bundle.native.runtime.routing import Call
from support.bfloat16 import bfloat16_arithmetic  # noqa: F401
from support.cards import this_card
from support.delta_rule import (
    CHUNK,
    DEVICE,
    GPU,
    assert_close,
    assert_same_bits,
    both_kinds,
    exact,
    make,
    results,
)
from support.kernel_sets import FINELY_SPLIT, HOPPER, launches

pytestmark = pytest.mark.usefixtures("bfloat16_arithmetic")


def direct(**x):
    return CHUNK["kda" if x["g"].ndim == 4 else "gdn"](**x, backend="triton")


def plan_for(like, cu_seqlens):
    inputs = Inputs(like, like, like, like, like, cu_seqlens=cu_seqlens)
    return plan.make_plan(Call(inputs, Options("test", Variant.GDN), HOPPER))


@both_kinds
def test_float16_with_many_value_heads_to_a_key_head(kind):
    """16 bits take the one-warp preparation, and a large group sums its gradients in a wider buffer."""
    x = make(kind, 70, heads=(1, 5), sizes=(96, 32), dtype=torch.float16)
    assert_close(results(direct, x, gradients=True), results(exact, x, gradients=True), 2e-3)


@pytest.mark.parametrize(
    ("kind", "gate"), [("gdn", 0.001), ("gdn", 1), *[("kda", size) for size in (0.001, 1, 1.35, 2.5, 5, 10, 20)]]
)
def test_bfloat16_at_each_depth_of_levels(kind, gate):
    """KDA's backward takes one more level each time the gates double, and at 1.35 only just stays in range."""
    x = make(kind, 100, dtype=torch.bfloat16)
    x["g"] = torch.full_like(x["g"], -gate)
    x["g"][..., ::2] /= 100
    assert_close(results(direct, x, gradients=True), results(exact, x, gradients=True), 8e-3)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_kda_leaves_room_for_the_size_of_the_outputs_gradient(size):
    x = make("kda", 64, initial_state=None)
    x["g"][:] = -1.35
    power = 2.0 ** round(math.log2(size))
    plain, scaled = (results(direct, x, True, sources=["o"], gradient_size=factor) for factor in (1, power))
    gradients = [name for name in plain if name.startswith("d_")]
    assert_close({name: scaled[name] / power for name in gradients}, {name: plain[name] for name in gradients}, 1e-5)


def test_the_chain_of_segments_keeps_16_bits(monkeypatch):
    new_maps = split.new_maps
    monkeypatch.setattr(split, "new_maps", lambda *args: new_maps(*args).bfloat16())
    x = make("gdn", 256, dtype=torch.float32)
    x["g"] /= 100
    with plan.override(**FINELY_SPLIT), launches() as ran:
        assert_close(results(direct, x), results(exact, x), 1e-4 if GPU else 2e-5)
    assert "chain" in ran


@both_kinds
def test_what_the_forward_saves_changes_no_bit_and_is_not_found_again(kind, monkeypatch):
    def step():
        with plan.override(**FINELY_SPLIT), launches() as ran:
            found = results(direct, make(kind, [200, 9], disable_recompute=kind == "kda"), gradients=True)
        return found, sum(name.startswith("prepare") for name in ran)

    saving, preparations = step()
    monkeypatch.setattr(pipeline, "forward_saving", lambda call: (pipeline.forward(call), ()))
    recomputing, more_preparations = step()
    assert (preparations, more_preparations) == (1, 2)
    assert_same_bits(saving, recomputing)


@both_kinds
def test_beta_of_zero_has_a_gradient(kind):
    x = make(kind, 70)
    x["beta"][:, ::3] = 0
    actual, expected = results(direct, x, gradients=True), results(exact, x, gradients=True)
    at_zero = ({"d_beta": found["d_beta"][:, ::3]} for found in (actual, expected))
    assert_close(*at_zero, 8e-3 if GPU else 1e-4)


@both_kinds
def test_a_packed_batch_is_split_along_time(kind):
    x = make(kind, [3, 0, 200, 70])
    with plan.override(**FINELY_SPLIT), launches() as ran:
        assert_close(results(direct, x, gradients=True), results(exact, x, gradients=True), 8e-3 if GPU else 1e-4)
    assert "chain" in ran


@pytest.mark.parametrize("seed", range(6))
def test_the_tables_cover_each_token_once(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 63, 64, 65, 128, rng.randrange(3000)]) for _ in range(rng.choice([1, 7, 150]))]
    bounds = list(accumulate(lengths, initial=rng.randrange(3)))
    T = bounds[-1] + rng.randrange(1, 100)
    cu_seqlens = torch.tensor(bounds, device=DEVICE)
    call_plan = plan_for(torch.empty(1, T, 1, 64, device="meta"), cu_seqlens)
    card = dataclasses.replace(this_card(), sm_count=call_plan.hardware.sm_count)
    made = tables.make_tables(call_plan._replace(hardware=card), cu_seqlens, T)

    chunks, segments = [], []
    for n, (start, end) in enumerate(pairwise(bounds)):
        for place, first in enumerate(range(start, end, 64 * call_plan.span) or [start]):
            segments.append([n, first, end - first, len(chunks) + place * call_plan.span, place])
        chunks += [[n, first, end - first, len(chunks) + c, c] for c, first in enumerate(range(start, end, 64))]
    long_chunks = call_plan.span if call_plan.split else call_plan.span // (2 * call_plan.hardware.sm_count)
    segments.sort(key=lambda row: lengths[row[0]] <= 64 * long_chunks)
    are_split = {row[0] for row in segments if row[4] > 0}
    assert all(row[0] not in are_split for row in segments[call_plan.summaries :])
    for table, expected in ((made.chunks, chunks), (made.segments, segments)):
        rows = table.view(-1, 8)[:, :5]
        assert rows[: len(expected)].tolist() == expected
        assert (rows[len(expected) :, 2] == 0).all()
        assert (rows[len(expected) :, 4] == -1).all()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("lengths", [[64] * 512, [8] * 4096, [4096] * 8 + [0] * 1016], ids=["64", "8", "empty"])
def test_short_and_empty_sequences_cost_no_more_with_the_time_split(lengths):
    from triton.testing import do_bench

    x = make("gdn", lengths, heads=(16, 16), initial_state=None, output_final_state=False)

    def cost(time_split):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        time = do_bench(lambda: CHUNK["gdn"](**x, time_split=time_split), return_mode="median")
        return torch.tensor([time, torch.cuda.max_memory_allocated() - before])

    ratios = cost(True) / cost(False)
    assert (ratios <= 1.2).all(), ratios


def test_the_summaries_do_not_grow_with_the_number_of_sequences():
    for sequences in 8, 4096:
        call_plan = plan_for(torch.empty(1, 32768, 16, 128, device="meta"), torch.empty(sequences + 1))
        assert 0 < call_plan.summaries <= 2 * HOPPER.sm_count // 16


@both_kinds
def test_rounding_does_not_add_up_in_the_gradients_of_a_strong_gates_parameters(kind):
    """They sum the gate's gradient over all tokens, while a pair of tokens counts for only the few between them."""
    x = make(kind, 128, dtype=torch.float16, initial_state=None, use_gate_in_kernel=True)
    x["g"] += 4
    actual, expected = (results(op, x, gradients=True, sources=["o"])["d_dt_bias"] for op in (direct, exact))
    assert_close({"d_dt_bias": actual}, {"d_dt_bias": expected}, 2e-3)
