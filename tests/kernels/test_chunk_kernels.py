"""What the public functions' tests cannot reach in the chunked kernels, or cannot reach without a GPU."""

import math
import random
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
from fla_bundle.native.delta_rule.call import Inputs, Options
from fla_bundle.native.delta_rule.chunk import backward, forward, pieces, plan, scan, summaries
from fla_bundle.native.hardware import Hardware, describe
from support.bfloat16 import bfloat16_arithmetic  # noqa: F401
from support.delta_rule import (
    CHUNK,
    DEVICE,
    GPU,
    assert_close,
    assert_same_bits,
    both_kinds,
    exact,
    make,
    on,
    results,
)

HARDWARE = describe(torch.empty(0, device=DEVICE).device)


class Direct(torch.autograd.Function):
    """The kernels without the router, which in the interpreter allows only float32."""

    @staticmethod
    def forward(ctx, *tensors):
        ctx.x = Inputs(*tensors[:5], initial_state=tensors[5], cu_seqlens=tensors[6])
        ctx.options = Options(ctx.x.q.shape[3] ** -0.5, l2norm=True, output_final_state=True)
        return forward.forward(ctx.x, ctx.options, HARDWARE)[0][:2]

    @staticmethod
    def backward(ctx, d_o, d_final):
        gradients = backward.backward(ctx.x, ctx.options, HARDWARE, d_o, d_final)
        return *gradients[:5], gradients.initial_state, None


def direct(q, k, v, g, beta, initial_state, cu_seqlens=None, **_):
    return Direct.apply(q, k, v, g, beta, initial_state, cu_seqlens)


@both_kinds
def test_float16_with_many_value_heads_to_a_key_head(kind):
    """16 bits take the one-warp preparation, and a large group sums its gradients in a wider buffer."""
    x = make(kind, 70, heads=(1, 5), sizes=(96, 32), dtype=torch.float16)
    assert_close(results(direct, x, gradients=True), results(exact, x, gradients=True), 2e-3)


@pytest.mark.usefixtures("bfloat16_arithmetic")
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
    inputs, options = Inputs(*(x[name] for name in Inputs._fields[:5])), Options(0.1, l2norm=True)
    power = 2.0 ** round(math.log2(size))
    plain, scaled = (backward.backward(inputs, options, HARDWARE, x["v"] * factor, None) for factor in (1, power))
    assert_close({n: (scaled[n] / power) for n in range(5)}, dict(enumerate(plain[:5])), 1e-5)


@pytest.mark.usefixtures("bfloat16_arithmetic")
def test_the_chain_of_segments_keeps_16_bits(monkeypatch):
    monkeypatch.setattr(plan, "_SHORTEST_SEGMENT", 1)
    empty_maps = summaries.empty_maps
    monkeypatch.setattr(summaries, "empty_maps", lambda *args: empty_maps(*args).bfloat16())
    x = make("gdn", 256, dtype=torch.float32)
    x["g"] /= 100
    assert_close(results(direct, x), results(exact, x), 1e-4 if GPU else 2e-5)


@both_kinds
def test_what_the_forward_keeps_changes_no_bit_and_is_not_found_again(kind, monkeypatch):
    monkeypatch.setattr(plan, "_SHORTEST_SEGMENT", 1)
    x, prepared = make(kind, [200, 9]), mock.Mock(wraps=scan.prepare)
    monkeypatch.setattr(scan, "prepare", prepared)
    keeping = results(on("triton", CHUNK[kind]), {**x, "disable_recompute": kind == "kda"}, gradients=True)
    assert prepared.call_count == 1
    assert_same_bits(keeping, results(direct, x, gradients=True))


@both_kinds
def test_beta_of_zero_has_a_gradient(kind):
    x = make(kind, 70)
    x["beta"][:, ::3] = 0
    actual, expected = results(direct, x, gradients=True), results(exact, x, gradients=True)
    at_zero = ({"d_beta": found["d_beta"][:, ::3]} for found in (actual, expected))
    assert_close(*at_zero, 8e-3 if GPU else 1e-4)


@both_kinds
def test_a_packed_batch_is_split_along_time(kind, monkeypatch):
    monkeypatch.setattr(plan, "_SHORTEST_SEGMENT", 1)
    x = make(kind, [3, 0, 200, 70])
    inputs = Inputs(*(x[name] for name in Inputs._fields[:5]), cu_seqlens=x["cu_seqlens"])
    assert plan.make_plan(inputs, Options(1.0), HARDWARE).split
    assert_close(results(direct, x, gradients=True), results(exact, x, gradients=True), 8e-3 if GPU else 1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_the_tables_cover_each_token_once(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 63, 64, 65, 128, rng.randrange(3000)]) for _ in range(rng.choice([1, 7, 150]))]
    bounds = list(accumulate(lengths, initial=rng.randrange(3)))
    T = bounds[-1] + rng.randrange(1, 100)
    cu_seqlens = torch.tensor(bounds, device=DEVICE)
    like = torch.empty(1, T, 1, 64, device="meta")
    inputs = Inputs(like, like, like, like, like, cu_seqlens=cu_seqlens)
    call_plan = plan.make_plan(inputs, Options(1.0), Hardware("cuda", "sm90", 132, 1 << 20))
    tables = pieces.make_tables(call_plan, cu_seqlens, T)

    chunks, segments = [], []
    for n, (start, end) in enumerate(pairwise(bounds)):
        for place, first in enumerate(range(start, end, 64 * call_plan.span) or [start]):
            segments.append([n, first, end - first, len(chunks) + place * call_plan.span, place])
        chunks += [[n, first, end - first, len(chunks) + c, c] for c, first in enumerate(range(start, end, 64))]
    split = {row[0] for row in segments if row[4] > 0}
    segments.sort(key=lambda row: row[0] not in split)
    assert sum(row[0] in split for row in segments) <= call_plan.summaries
    for table, expected in ((tables.chunks, chunks), (tables.segments, segments)):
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
    like, card = torch.empty(1, 32768, 16, 128, device="meta"), Hardware("cuda", "sm90", 132, 1 << 20)
    for sequences in 8, 4096:
        inputs = Inputs(like, like, like, like, like, cu_seqlens=torch.empty(sequences + 1))
        assert 0 < plan.make_plan(inputs, Options(1.0), card).summaries <= 2 * card.processors // 16


@both_kinds
def test_rounding_does_not_add_up_in_the_gradients_of_a_strong_gates_parameters(kind):
    """They sum the gate's gradient over all tokens, while a pair of tokens counts for only the few between them."""
    x = make(kind, 128, dtype=torch.float16, initial_state=None, use_gate_in_kernel=True)
    x["g"] += 4
    expected = results(exact, x, gradients=True, sources=["o"])
    inputs = Inputs(*(x[name] for name in Inputs._fields[:7]))
    options = Options(x["q"].shape[3] ** -0.5, l2norm=True, gate_activation=True)
    d_o = torch.randn(x["v"].shape, generator=torch.Generator(DEVICE).manual_seed(1), device=DEVICE).bfloat16()
    actual = backward.backward(inputs, options, HARDWARE, d_o, None)
    assert_close({"d_dt_bias": actual.dt_bias}, {"d_dt_bias": expected["d_dt_bias"]}, 2e-3)
