"""Hopper's own kernels: their guard and compilation anywhere, and their results on that card or a model of it."""

import dataclasses
import math

import pytest
import torch
from fla_bundle.native.delta_rule import routes
from fla_bundle.native.delta_rule.call import Call, Inputs, Options
from fla_bundle.native.delta_rule.chunk import plan
from support import delta_rule as cases
from support import gluon_model
from support.bfloat16 import bfloat16_arithmetic  # noqa: F401
from support.delta_rule import BOUNDED, FUSED, GPU, TOKENS
from support.kernel_sets import HOPPER, model_hopper
from support.targets import TRITONS, compile_elsewhere, meta


def make_call(kda=False, K=128, V=128, dtype=torch.bfloat16, hardware=HOPPER, recurrent=False, l2norm=True, **tensors):
    q, v = meta(1, 100, 64 if kda else 32, K, dtype=dtype), meta(1, 100, 64, V, dtype=dtype)
    x = Inputs(q, q, v, meta(1, 100, 64, *[K] * kda, dtype=torch.float32), meta(1, 100, 64))._replace(**tensors)
    fused = {"gate_activation": True, "beta_sigmoid": 2.0} if x.A_log is not None else {}
    return Call("op", x, Options(0.1, l2norm=l2norm, **fused), hardware, recurrent)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hardware": dataclasses.replace(HOPPER, arch="sm100")}, "needs sm90"),
        ({"hardware": dataclasses.replace(HOPPER, triton=(3, 10))}, "needs Triton"),
        ({"g": meta(1, 100, 64, 128), "l2norm": False}, "grouped value heads"),
        ({"g": meta(1, 100, 64, dtype=torch.float64)}, "32 bits"),
        ({"dtype": torch.float16}, "bfloat16"),
        ({"K": 64}, "K=64"),
        ({"K": 100}, "K=100"),
        ({"V": 192}, "V=192"),
        ({"recurrent": True}, "does not exist"),
    ],
)
def test_each_broken_condition_is_refused(change, reason):
    assert routes.pick(make_call(), "gluon") == routes.pick(make_call(), "auto") == "gluon"
    assert routes.pick(make_call(**change), "auto") == "triton"
    with pytest.raises(ValueError, match=reason):
        routes.pick(make_call(**change), "gluon")


@pytest.mark.parametrize(
    ("batch", "heads", "options", "fused"),
    [
        (4, 32, {}, True),
        (2, 32, {}, False),
        (1, 8, {}, False),
        (4, 32, {"time_split": False}, False),
        (4, 32, {"l2norm": False}, False),
        (4, 32, {"gluon": False}, False),
        (4, 32, {"return_intermediate_states": True}, False),
    ],
)
def test_only_a_full_gpu_takes_the_fused_kernel_whatever_the_length(batch, heads, options, fused):
    for length in 1, 100_000:
        tokens = meta(batch, length, heads, 128)
        x, chosen = Inputs(tokens, tokens, tokens, *[tokens[..., 0]] * 2), {"l2norm": True, "gluon": True, **options}
        assert plan.make_plan(x, Options(0.1, **chosen), HOPPER).fused == fused


def launches(hardware, kda):
    """The plainest call, then one with every option."""
    every = {"A_log": meta(64), "dt_bias": meta(64 * 96 if kda else 64)}
    for change in {}, {**every, "K": 96, "cu_seqlens": meta(3, dtype=torch.int32)}:
        call = make_call(kda, hardware=hardware, **change)
        routes.backward("gluon", call, call.x.v, None)
    routes.forward("gluon", call)
    if not kda:  # Few heads are split along time, and some more take the narrow scan.
        for heads in 2, 32:
            q, scalars = meta(1, 4096, heads, 128), meta(1, 4096, heads)
            call = make_call(hardware=hardware, q=q, k=q, v=q, g=scalars, beta=scalars)
            routes.forward("gluon", call)
            if heads == 2:
                routes.backward("gluon", call, q, None)


@pytest.mark.targets
@pytest.mark.parametrize("triton", TRITONS)
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
def test_they_compile_and_fit(kda, triton):
    kernels = compile_elsewhere("sm90", launches, kda, triton=triton, only="_sm90")
    own = "prepare_kda kda_gradients" if kda else "gdn_scan scan summarise gdn_gradients"
    assert {kernel.name.removesuffix("_sm90") for kernel in kernels} == set(own.split())
    for kernel in kernels:
        assert kernel.shared <= HOPPER.shared_bytes
        assert "wgmma.mma_async" in kernel.assembly


every_kernel = pytest.mark.parametrize(("kind", "fused"), [("gdn", False), ("gdn", True), ("kda", False)])
own_preparation = pytest.mark.parametrize(("kind", "fused"), [("gdn", True), ("kda", False)])


@pytest.fixture
def op(kind, fused, monkeypatch, bfloat16_arithmetic):  # noqa: F811
    """The op on the Gluon route. Without a GPU, the model takes those kernels and the interpreter the others."""
    if GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm90")
    monkeypatch.setattr(plan, "_is_crowded", lambda *_: fused)
    if fused:
        monkeypatch.setattr(plan, "_FEWEST_SEGMENTS", math.inf)
    if not GPU:
        model_hopper(monkeypatch)
    return cases.on("gluon", cases.CHUNK[kind])


def make(kind, lengths, **options):
    H = 16 if GPU else 1
    options = {"heads": (H, H if kind == "kda" else 2 * H), "sizes": (128, 128), **options}
    return cases.make(kind, lengths, dtype=torch.bfloat16, **options)


@every_kernel
@pytest.mark.parametrize(
    ("lengths", "options"),
    [(130, {"batch": 2}), ([65, 0, 7, 64], FUSED), (70, cases.BARE), (1, {"batch": 8})],
    ids=["batch", "packed and fused", "bare", "one token"],
)
def test_gradients(kind, op, lengths, options):
    cases.check(op, make(kind, lengths, **options), gradients=True)


@pytest.mark.parametrize(
    ("kind", "fused", "heads"),
    [("gdn", False, (2, 6)), ("gdn", True, (2, 6)), ("kda", False, (3, 3)), ("kda", False, (1, 2))],
)
def test_smaller_heads_as_views_among_nans(kind, op, heads):
    x = make(kind, 67, heads=heads, sizes=(96, 72))
    x["g"] = x["g"].bfloat16()
    x.update({name: cases.among_nans(x[name]) for name in TOKENS})
    x["q"] = torch.nn.functional.pad(x["q"], (1, 0))[..., 1:]  # which the copy engine cannot address
    cases.check(op, x, gradients=True)


@pytest.mark.parametrize(("kind", "fused"), [("gdn", True)])
def test_the_fused_kernel_goes_round_its_rings_with_no_state_given_or_asked_for(kind, op):
    cases.check(op, make(kind, 450, initial_state=None, output_final_state=False), gradients=True)


@pytest.mark.parametrize(("kind", "fused"), [("kda", False)])
def test_kda_on_its_lower_bound(kind, op):
    x = make(kind, 70, heads=(16, 16) if GPU else (4, 4), **BOUNDED)  # one head's d_A_log is too few numbers
    x["g"][:, 16:40, :, ::2] += 12
    cases.check(op, x, gradients=True)


@every_kernel
@pytest.mark.parametrize("gates", [[0], [-1.35], [-2.5, -0.01], [-10, -0.01], [-1000], [0, -6, -1000]], ids=str)
def test_gates_of_every_strength(kind, op, gates):
    x = make(kind, 80)
    pattern = torch.arange(128) if kind == "kda" else torch.arange(80)[:, None] // 5
    x["g"][:] = torch.tensor(gates)[pattern % len(gates)]
    x["beta"][:, ::3] = 0
    cases.check(op, x, gradients=True, vanishing=["d_g", "d_initial_state"] if -1000 in gates else [])


@own_preparation
def test_a_token_leaves_earlier_outputs_bit_for_bit(kind, op):
    x, other = make(kind, 64), make(kind, 64, seed=1)
    other["g"] *= 300
    o = op(**x)[0]
    for t in 1, 9, 16, 37, 63:
        again = op(**{**x, **{name: torch.cat([x[name][:, :t], other[name][:, t:]], 1) for name in TOKENS}})[0]
        assert torch.equal(again[:, :t], o[:, :t])
        assert not torch.equal(again[:, t], o[:, t])


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize("lengths", [9000, [5000, 1, 3000, 70]], ids=["fixed", "packed"])
def test_more_items_than_processors_give_the_portable_kernels_result_and_repeat(kind, op, lengths):
    x = make(kind, lengths, **(FUSED if isinstance(lengths, list) else {}))
    first = cases.results(op, x, gradients=True)
    cases.assert_close(first, cases.results(cases.on("triton", cases.CHUNK[kind]), x, gradients=True), 8e-3)
    for _ in range(5):
        cases.assert_same_bits(first, cases.results(op, x, gradients=True))


@pytest.mark.skipif(GPU, reason="tests the model")
@pytest.mark.parametrize(("kind", "fused"), [("gdn", False), ("gdn", True)])
@pytest.mark.parametrize("omitted", ["fence", "barrier", "store_wait", "wait_group"])
def test_the_model_notices_a_missing_wait(kind, op, omitted, monkeypatch):
    monkeypatch.setattr(gluon_model.Program, omitted, lambda *_: None)
    with pytest.raises(AssertionError, match="races"):
        cases.results(op, make(kind, 1, batch=3, heads=(1, 1)), gradients=True)


@pytest.mark.skipif(GPU, reason="tests the model")
@pytest.mark.parametrize(("kind", "fused"), [("gdn", True)])
def test_the_model_notices_a_missing_arrival(kind, op, monkeypatch):
    monkeypatch.setattr(gluon_model.Program, "arrive", lambda *_: None)
    with pytest.raises(AssertionError, match="deadlock"):
        op(**make(kind, 1, heads=(1, 1)))
