"""The Gluon sets: their guards and compilation anywhere, and their results on a card or on the model of one."""

import dataclasses
from unittest import mock

import pytest
import torch
from fla_bundle.native.delta_rule.chunk import plan
from fla_bundle.native.runtime import launch
from support import delta_rule as cases
from support import gluon_model
from support.cards import as_card, route_of, this_card
from support.delta_rule import BOUNDED, FUSED, GPU, TOKENS
from support.kernel_sets import FUSED_PLAN, HOPPER, launches, use_gluon
from support.targets import TRITONS, compile_elsewhere, hardware_of, meta


def meta_call(kda=False, K=128, V=128, dtype=torch.bfloat16, batch=1, length=100, heads=None, **changes):
    H, HV = heads or (64 if kda else 32, 64)
    q, v = meta(batch, length, H, K, dtype=dtype), meta(batch, length, HV, V, dtype=dtype)
    x = {"q": q, "k": q, "v": v, "g": meta(batch, length, HV, *[K] * kda, dtype=torch.float32)}
    return x | {"beta": meta(batch, length, HV), "use_qk_l2norm_in_kernel": True, **changes}


@pytest.mark.filterwarnings("ignore:chunk_gated_delta_rule runs on")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hardware": dataclasses.replace(HOPPER, arch="sm100")}, "other than a Blackwell server"),
        ({"hardware": dataclasses.replace(HOPPER, triton=(3, 10))}, "needs Triton"),
        ({"hardware": hardware_of("sm86"), "K": 100}, "got K=100"),
        ({"hardware": hardware_of("sm120"), "dtype": torch.float32}, "bfloat16 or float16"),
        ({"K": 256}, "K=256"),
        ({"K": 100}, "K=100"),
        ({"V": 100}, "V=100"),
        ({"op": cases.RECURRENT["gdn"]}, "does not exist"),
    ],
)
def test_each_broken_condition_is_refused(change, reason):
    change = dict(change)
    card, op = change.pop("hardware", HOPPER), change.pop("op", cases.CHUNK["gdn"])
    assert route_of(HOPPER, cases.CHUNK["gdn"], **meta_call()) == "gluon"
    assert route_of(card, op, **meta_call(**change)) == "triton"
    with pytest.raises(ValueError, match=reason):
        route_of(card, op, **meta_call(**change), backend="gluon")


@pytest.mark.parametrize(
    ("batch", "heads", "options", "fused"),
    [
        (4, 32, {}, True),
        (2, 32, {}, False),
        (1, 8, {}, False),
        (4, 32, {"time_split": False}, False),
        (4, 32, {"use_qk_l2norm_in_kernel": False}, True),
        (4, 32, {"backend": "triton"}, False),
        (4, 32, {"return_intermediate_states": True}, False),
    ],
)
def test_only_a_full_gpu_takes_the_fused_kernel_whatever_the_length(batch, heads, options, fused, monkeypatch):
    monkeypatch.setattr(launch, "start", lambda *_: None)
    for length in 1, 100_000:
        with as_card(HOPPER), launches() as ran:
            cases.CHUNK["gdn"](**meta_call(batch=batch, length=length, heads=(heads, heads), **options))
        assert ("fused_scan_sm90" in ran) == fused


@pytest.mark.parametrize(
    ("call", "kernels"),
    [
        ({"K": 64, "V": 64}, {"scan_sm80", "gdn_gradients_sm80"}),
        ({"K": 96, "V": 192}, {"scan_sm90", "gdn_gradients_sm80"}),
        ({"kda": True, "K": 64}, {"prepare_kda_gluon", "scan_sm80", "gradients"}),
    ],
)
def test_hopper_borrows_the_set_for_mma_sync_for_other_head_sizes(call, kernels, monkeypatch):
    monkeypatch.setattr(launch, "start", lambda *_: None)
    x = meta_call(**call)
    with as_card(HOPPER), launches() as ran:
        cases.CHUNK["kda" if "kda" in call else "gdn"](**x | {"v": x["v"].requires_grad_()})[0].sum().backward()
    assert kernels <= set(ran) and {name for name in ran if name.endswith("_sm90")} <= kernels


def every_launch(hardware, kda):
    """A call with every option, forward and backward. For GDN, also one that is split and one that is narrow."""

    def train(**x):
        o = cases.CHUNK["kda" if kda else "gdn"](**x | {"v": x["v"].requires_grad_()})[0]
        o.backward(torch.empty_like(o))

    gates = {"A_log": meta(64), "dt_bias": meta(64 * 96 if kda else 64)}
    train(**meta_call(kda, K=96, cu_seqlens=meta(3, dtype=torch.int32), **gates, **FUSED))
    if kda:
        train(**meta_call(kda))
    else:
        train(**meta_call(length=4096, heads=(2, 2)))
        cases.CHUNK["gdn"](**meta_call(heads=(16, 32)))


@pytest.mark.targets
@pytest.mark.parametrize("triton", TRITONS)
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
def test_hoppers_compile_and_fit(kda, triton):
    own = ["prepare_kda_gluon", "kda_gradients_sm90"]
    own = own if kda else ["fused_scan_sm90", "scan_sm90", "summarise_sm90", "gdn_gradients_sm90"]
    kernels = compile_elsewhere("sm90", every_launch, kda, triton=triton, only=own, once=triton is not None)
    assert {kernel.name for kernel in kernels} == set(own)
    for kernel in kernels:
        assert kernel.shared <= HOPPER.shared_bytes
        assert "wgmma.mma_async" in kernel.assembly and not kernel.is_serialised, kernel.name


@pytest.mark.targets
@pytest.mark.parametrize(("arch", "triton"), [("sm80", "3.7"), ("sm89", "3.8"), ("sm120", "3.9")])
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
def test_the_set_for_mma_sync_compiles_with_later_tritons(kda, arch, triton):
    own = ["prepare_kda_gluon"] if kda else ["scan_sm80", "summarise_sm80", "gdn_gradients_sm80"]
    kernels = compile_elsewhere(arch, every_launch, kda, triton=triton, only=own, once=True)
    assert {kernel.name for kernel in kernels} == set(own)
    for kernel in kernels:
        assert kernel.shared <= hardware_of("sm86").shared_bytes and "mma.sync" in kernel.assembly


def on_sets(*kernels):
    """Each is GDN or KDA, and "sm80", "sm90", or "fused" for Hopper's fused kernel."""
    return lambda test: pytest.mark.gluon_model(pytest.mark.parametrize(("kind", "name"), kernels)(test))


every_kernel = on_sets(("gdn", "sm90"), ("gdn", "fused"), ("kda", "fused"), ("kda", "sm90"), ("gdn", "sm80"), ("kda", "sm80"))
own_preparation = on_sets(("gdn", "fused"), ("kda", "fused"), ("kda", "sm90"), ("kda", "sm80"))


@pytest.fixture
def op(kind, name, monkeypatch):
    """The op on the Gluon route. Without a GPU, the model takes those kernels and the interpreter the others."""
    use_gluon(monkeypatch, "sm80" if name == "sm80" else "sm90")
    with plan.override(**FUSED_PLAN if name == "fused" else {"fills_gpu": False}):
        yield cases.on("gluon", cases.CHUNK[kind])


def make(kind, lengths, **options):
    H = 16 if GPU else 1
    options = {"heads": (H, H if kind == "kda" else 2 * H), "sizes": (128, 128), **options}
    return cases.make(kind, lengths, **{"dtype": torch.bfloat16, **options})


@every_kernel
@pytest.mark.parametrize(
    ("lengths", "options"),
    [(130, {"batch": 2}), ([65, 0, 7, 64], FUSED), (70, cases.BARE), (1, {"batch": 8})],
    ids=["batch", "packed and fused", "bare", "one token"],
)
def test_gradients(kind, op, lengths, options):
    cases.check(op, make(kind, lengths, **options), gradients=True)


@pytest.mark.gluon_model
@pytest.mark.parametrize(
    ("kind", "name", "heads"),
    [
        *(("gdn", name, (2, 6)) for name in ("sm90", "fused", "sm80")),
        ("kda", "sm90", (3, 3)),
        *(("kda", name, (1, 2)) for name in ("sm90", "sm80")),
    ],
)
def test_smaller_heads_as_views_among_nans(kind, op, heads):
    x = make(kind, 67, heads=heads, sizes=(96, 72))
    x["g"] = x["g"].bfloat16()
    x.update({name: cases.among_nans(x[name]) for name in TOKENS})
    x["q"] = torch.nn.functional.pad(x["q"], (1, 0))[..., 1:]  # which the copy engine cannot address
    cases.check(op, x, gradients=True)


@on_sets(("gdn", "sm90"), ("gdn", "fused"))
@pytest.mark.parametrize("values", [40, 192, 256])
def test_hoppers_scan_takes_any_number_of_values(kind, op, values):
    with launches() as ran:
        cases.check(op, make(kind, 70, heads=(1, 1), sizes=(96, values)), gradients=True)
    assert "scan_sm90" in ran


@on_sets(("gdn", "fused"))
@pytest.mark.parametrize(("lengths", "is_even"), [([60, 130, 0, 70], True), ([5, 300, 0, 9], False)])
def test_the_device_chooses_the_fused_kernel_only_for_an_even_batch(kind, op, lengths, is_even):
    """With the other kind of kernel left out, the results keep their bits."""
    x, start = make(kind, lengths), launch.start
    unused = {"prepare_gdn_in_a_warp", "narrow"} if is_even else {"fused_scan_sm90", "wide"}

    def leaving_out(kernel, device, grid, args, constants):
        name = ("narrow" if constants["BV"] == 64 else "wide") if kernel.__name__ == "scan_sm90" else kernel.__name__
        return start(kernel, device, (0,) if name in unused else grid, args, constants)

    with plan.override(sm_count=x["v"].shape[2] * 5 // 2), launches() as ran:
        found = cases.check(op, x, gradients=True)
        assert {"fused_scan_sm90", "prepare_gdn_in_a_warp"} <= set(ran)
        with mock.patch.object(launch, "start", leaving_out):
            cases.assert_same_bits(cases.results(op, x, gradients=True), found)


@on_sets(("gdn", "fused"))
def test_the_fused_kernel_goes_round_its_rings_with_no_state_given_or_asked_for(kind, op):
    cases.check(op, make(kind, 450, initial_state=None, output_final_state=False), gradients=True)


@on_sets(("kda", "sm90"))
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
@pytest.mark.parametrize("sizes", [(64, 512), (256, 512)])
def test_the_widest_values_on_the_cards_own_choice(sizes):
    if sizes[0] > 128 and this_card().arch != "sm90":
        pytest.skip("needs sm90")
    with launches() as ran:
        cases.check(cases.CHUNK["gdn"], make("gdn", 130, heads=(24, 24), sizes=sizes), gradients=True)
    assert ("gdn_gradients_sm80" if sizes[0] == 64 else "gradients") in ran


def with_odd_tokens(x):
    """Unit keys, as a caller's norm leaves them, but for a few that the preparations in float16 cannot take."""
    x |= {name: torch.nn.functional.normalize(x[name].float(), dim=-1).bfloat16() for name in "qk"}
    x["k"][:, 21] *= 300
    x["beta"][:, 21] *= 1e-5
    x["q"][:, 40] *= 1e3
    x["k"][:, 135] *= 1e-3
    return x


@every_kernel
def test_keys_that_the_caller_normalised_are_prepared_quickly_and_any_others_exactly(kind, name, op):
    x = with_odd_tokens(make(kind, 140, use_qk_l2norm_in_kernel=False))
    with launches() as ran:
        o = cases.check(op, x, gradients=True)["o"]
    quick = "prepare_gdn_in_a_warp" if kind == "gdn" else "prepare_kda_gluon"
    assert ({"fused_scan_sm90"} if name == "fused" else {quick, f"prepare_{kind}"}) <= set(ran)
    errors = (o - cases.exact(**x)[0]).flatten(2).norm(dim=2) / o.float().flatten(2).norm(dim=2)
    assert errors.max() < 1.5e-2, "the long query must not hide the other tokens' errors"
    x["k"][:, 21] = x["k"][:, 20]
    assert torch.equal(op(**x)[0][:, :21], o[:, :21])


@on_sets(("gdn", "fused"), ("kda", "fused"), ("kda", "sm90"))
def test_float16_with_strong_gates_and_keys_that_are_not_ordinary(kind, op):
    x = make(kind, 70, dtype=torch.float16, use_qk_l2norm_in_kernel=False)
    x["g"][:, 20:30] = -6
    cases.check(op, x, gradients=True)


@on_sets(("gdn", "sm90"), ("gdn", "fused"))
def test_float16_values_at_the_end_of_their_range(kind, op):
    x = make(kind, 70, dtype=torch.float16, initial_state=None)
    x["k"][:, 1::2] = x["k"][:, ::2]  # The second of each pair then has an error of twice its value.
    x["v"][:, ::2], x["v"][:, 1::2], x["beta"][:] = 6e4, -6e4, 1
    cases.check(op, x)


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
@on_sets(("gdn", "sm90"), ("gdn", "fused"))
@pytest.mark.parametrize("omitted", ["fence", "barrier", "store_wait", "wait_group"])
def test_the_model_notices_a_missing_wait(kind, op, omitted, monkeypatch):
    monkeypatch.setattr(gluon_model.Program, omitted, lambda *_: None)
    with pytest.raises(AssertionError, match="races"):
        cases.results(op, make(kind, 1, batch=3, heads=(1, 1)), gradients=True)


@pytest.mark.skipif(GPU, reason="tests the model")
@on_sets(("gdn", "fused"))
def test_the_model_notices_a_missing_arrival(kind, op, monkeypatch):
    monkeypatch.setattr(gluon_model.Program, "arrive", lambda *_: None)
    with pytest.raises(AssertionError, match="deadlock"):
        op(**make(kind, 1, heads=(1, 1)))


@pytest.mark.skipif(GPU, reason="tests the model")
@on_sets(("gdn", "sm80"))
@pytest.mark.parametrize("omitted", ["barrier", "wait_group"])
def test_the_model_notices_a_missing_wait_for_a_copy(kind, op, omitted, monkeypatch):
    monkeypatch.setattr(gluon_model.Program, omitted, lambda *_: None)
    with pytest.raises(AssertionError, match="races"):
        op(**make(kind, 70, heads=(1, 1)))
