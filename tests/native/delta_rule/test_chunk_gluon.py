"""The Gluon sets: their guards and compilation anywhere, and their results on a card or on the model of one."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
from fla_bundle.native.delta_rule.chunk import plan, rounds
from fla_bundle.native.runtime import launch
from support import delta_rule as cases
from support import gluon_model
from support.cards import as_card, route_of, this_card, without_replays
from support.delta_rule import BOUNDED, FUSED, GPU, TOKENS
from support.kernel_sets import FINELY_SPLIT, FUSED_PLAN, HOPPER, STAGED_PLAN, launches, use_gluon
from support.real_data import cycled, filled
from support.reference import relative_error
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


def scans_of(monkeypatch, **x):
    """Each launch of Hopper's scan for a call on meta tensors, as its programs and their rows."""
    found = []

    def note(kernel, device, grid, args, constants):
        found.extend([(grid[0], constants["BV"])] if kernel.__name__ == "fused_scan_sm90" else [])

    monkeypatch.setattr(launch, "start", note)
    with as_card(HOPPER), without_replays():
        o = cases.CHUNK["kda" if x["g"].ndim == 4 else "gdn"](**x)[0]
        if o.requires_grad:
            o.backward(torch.empty_like(o))
    return found


@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
@pytest.mark.parametrize(
    ("batch", "heads", "options", "scans"),
    [
        (4, 32, {}, [(128, 128)]),
        (4, 32, {"use_qk_l2norm_in_kernel": False, "dtype": torch.float16}, [(128, 128)]),
        (1, 64, {}, [(128, 64)]),
        (1, 48, {}, []),
        (4, 32, {"time_split": False}, []),
        (1, 32, {"cu_seqlens": meta(9, dtype=torch.int32)}, [(128, 64), (256, 128)]),
        (4, 32, {"backend": "triton"}, []),
        (4, 32, {"return_intermediate_states": True}, []),
    ],
)
def test_hoppers_scan_fills_the_gpu(kda, batch, heads, options, scans, monkeypatch):
    assert scans_of(monkeypatch, **meta_call(kda, batch=batch, length=8192, heads=(heads, heads), **options)) == scans


@pytest.mark.parametrize("options", [{}, {"cu_seqlens": meta(2, dtype=torch.int32)}], ids=["fixed", "packed"])
@pytest.mark.parametrize(("heads", "segments", "launches"), [(8, 16, 2), (16, 8, 1), (32, 5, 2), (44, 4, 2)])
def test_one_sequence_of_gdn_is_split_to_fill_the_gpu(heads, segments, launches, options, monkeypatch):
    """Where there are two launches, the first segment has one to itself."""
    x = meta_call(length=8192, heads=(heads, heads), **options)
    assert scans_of(monkeypatch, **x) == [(heads * segments, 128)] * launches


@pytest.mark.parametrize(
    ("batch", "length", "rounds"), [(4, 8192, [2, 2]), (7, 8192, [4, 3]), (4, 512, [4]), (2, 8192, [2])]
)
def test_a_large_backward_takes_two_rounds_unless_that_adds_a_wave(batch, length, rounds, monkeypatch):
    x = meta_call(batch=batch, length=length, heads=(16, 32))
    backward = scans_of(monkeypatch, **x | {"v": x["v"].requires_grad_()})[1:]
    assert backward == [(32 * size, 128) for size in rounds for _ in ("replay", "reverse")]


@pytest.mark.parametrize(
    ("call", "kernels"),
    [
        ({"K": 64, "V": 64}, {"scan_sm80", "gdn_gradients_sm80"}),
        ({"K": 96, "V": 192}, {"fused_scan_sm90", "gdn_gradients_sm80"}),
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
    """A call with every option, forward and backward. Then one that is split, one that is narrow, and a staged one."""
    from fla_bundle.native.delta_rule.chunk.sm90 import launchers as sm90

    def train(**x):
        o = cases.CHUNK["kda" if kda else "gdn"](**x | {"v": x["v"].requires_grad_()})[0]
        o.backward(torch.empty_like(o))

    gates = {"A_log": meta(64), "dt_bias": meta(64 * 96 if kda else 64)}
    train(**meta_call(kda, K=96, cu_seqlens=meta(3, dtype=torch.int32), **gates, **FUSED))
    with mock.patch.object(sm90, "_fused_scan"), mock.patch.object(sm90, "launch_gradients"):  # The first had those.
        train(**meta_call(kda, length=4096, heads=(2, 2)))
    cases.CHUNK["kda" if kda else "gdn"](**meta_call(kda))
    cases.CHUNK["kda" if kda else "gdn"](**meta_call(kda, time_split=False))


@pytest.mark.targets
@pytest.mark.parametrize("triton", TRITONS)
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
def test_hoppers_compile_and_fit(kda, triton):
    own = ["prepare_kda_gluon", "kda_gradients_sm90"] if kda else ["fused_summarise_sm90", "gdn_gradients_sm90"]
    if triton != ("3.7" if kda else "3.8"):  # The variants share the scans' source, which is slow to compile.
        own += ["fused_scan_sm90", "scan_sm90"]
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
    """Each is GDN or KDA, and "sm80", "sm90" for Hopper's fused scan, or "staged" for its other one."""
    return lambda test: pytest.mark.gluon_model(pytest.mark.parametrize(("kind", "name"), kernels)(test))


every_kernel = on_sets(*itertools.product(["gdn", "kda"], ["sm90", "staged", "sm80"]))
own_preparation = on_sets(("gdn", "sm90"), ("kda", "sm90"), ("kda", "sm80"))
on_hopper = on_sets(("gdn", "sm90"), ("kda", "sm90"))


@pytest.fixture
def op(kind, name, monkeypatch):
    """The op on the Gluon route. Without a GPU, the model takes those kernels and the interpreter the others."""
    use_gluon(monkeypatch, "sm80" if name == "sm80" else "sm90")
    with plan.override(**FUSED_PLAN if name == "sm90" else STAGED_PLAN | {"may_split": name == "sm80"}):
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
        *(("gdn", name, (2, 6)) for name in ("sm90", "staged", "sm80")),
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


@on_sets(("gdn", "sm90"))
@pytest.mark.parametrize(
    ("values", "choices"), [(40, {}), (192, {}), (256, {"fills_gpu": False}), (136, FINELY_SPLIT)], ids=str
)
def test_hoppers_scan_takes_any_number_of_values(kind, op, values, choices):
    is_split = choices is FINELY_SPLIT
    with plan.override(**{"may_split": is_split} | choices), launches() as ran:
        cases.check(op, make(kind, 200 if is_split else 70, heads=(1, 1), sizes=(96, values)), gradients=True)
    assert "fused_scan_sm90" in ran and ("fused_summarise_sm90" in ran) == is_split


@on_sets(("gdn", "sm90"))
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (200, {"batch": 2, "initial_state": None}),
        ([100, 0, 30, 200], {"state_v_first": True}),
        (260, {"dtype": torch.float16}),
    ],
    ids=["batch", "packed", "float16"],
)
def test_leads_are_scanned_while_the_other_segments_are_summarised(kind, op, lengths, options):
    x = make(kind, lengths, heads=(1, 1), **options)
    with plan.override(**FINELY_SPLIT, may_split=True, leads=True), launches() as ran:
        found = cases.check(op, x, gradients=True)
        assert ran[ran.index("fused_summarise_sm90") - 1] == "fused_scan_sm90"
        assert torch.equal(op(**x)[0], found["o"]), "inference must have the bits of training"


@on_hopper
def test_narrow_tiles_give_the_bits_of_wide_ones(kind, op):
    x = make(kind, [70, 0, 9], **FUSED)
    wide = cases.results(op, x, gradients=True)
    with plan.override(fills_gpu=False):
        cases.assert_same_bits(cases.results(op, x, gradients=True), wide)


@on_sets(("gdn", "sm90"))
@pytest.mark.parametrize(
    ("lengths", "stragglers"), [([60, 130, 0, 70], []), ([5, 300, 0, 9], [1]), ([190, 0, 190], [0, 2])]
)
def test_the_device_sets_apart_the_sequences_that_would_keep_the_gpu_waiting(kind, op, lengths, stragglers):
    """With the narrow launch left out, theirs are the only final states that nothing writes."""
    x, start = make(kind, lengths), launch.start

    def leaving_out(kernel, device, grid, args, constants):
        if constants.get("BV") != 64:
            return start(kernel, device, grid, args, constants)
        args[kernel.arg_names.index("End")].fill_(torch.nan)

    with plan.override(sm_count=x["v"].shape[2] * 4 + (stragglers == [0, 2])), without_replays():
        cases.check(op, x)
        with mock.patch.object(launch, "start", leaving_out):
            final = op(**x)[1]
    assert final.isnan().flatten(1).any(1).nonzero().flatten().tolist() == stragglers


@on_hopper
def test_a_repeated_token_settles_even_where_its_rounded_writes_would_cancel(kind, op):
    """At this beta, a write differs from the one before it by about half of bfloat16's last digit."""
    x = filled(cycled(make(kind, 1024, heads=(1, 1), initial_state=None), 1), g=0)
    x["beta"] = torch.full(x["beta"].shape, 1.997, device=x["g"].device)
    assert relative_error(op(**x)[1], cases.exact(**x)[1]) < 4e-2


@on_hopper
def test_two_rounds_give_the_bits_of_one(kind, op, monkeypatch):
    x = make(kind, 70 if GPU else 9, batch=3, heads=(8, 8), **FUSED)
    whole = cases.results(op, x, gradients=True)
    monkeypatch.setattr(rounds, "_FEWEST_RECORDS", 1)
    with launches() as ran:
        cases.assert_same_bits(cases.results(op, x, gradients=True), whole)
    assert ran.count(f"{kind}_gradients_sm90") == 2


@on_hopper
def test_the_fused_kernel_goes_round_its_rings_with_no_state_given_or_asked_for(kind, op):
    cases.check(op, make(kind, 450, initial_state=None, output_final_state=False), gradients=True)


@own_preparation
@pytest.mark.parametrize("gate", [-17, -19, -float("inf")])
def test_a_strong_gate_hides_much_larger_values_before_it(kind, op, gate):
    """KDA holds such gates at a floor between the tokens of a tile."""
    x = make(kind, 64, initial_state=None)
    x["v"][:, 2::16] *= 1e4
    x["g"][:, 3::16] = gate
    after = torch.arange(64) % 16 != 2
    assert relative_error(op(**x)[0][:, after], cases.exact(**x)[0][:, after]) < 8e-3


@on_hopper
@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_keys_of_any_size_keep_their_digits_beside_the_strongest_gates(kind, op, size):
    x = make(kind, 40, initial_state=None)
    x["g"][..., ::2] = -1000
    cases.check(op, x | {"q": x["q"] * size, "k": x["k"] * size})


@on_sets(("kda", "sm90"))
def test_kda_on_its_lower_bound(kind, op):
    x = make(kind, 70, heads=(16, 16) if GPU else (4, 4), **BOUNDED)  # one head's d_A_log is too few numbers
    x["g"][:, 16:40, :, ::2] += 12
    cases.check(op, x, gradients=True)


@(every_kernel if GPU else on_sets(*itertools.product(["gdn", "kda"], ["sm90", "sm80"])))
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
    assert ({"fused_scan_sm90"} if name == "sm90" else {quick, f"prepare_{kind}"}) <= set(ran)
    errors = (o - cases.exact(**x)[0]).flatten(2).norm(dim=2) / o.float().flatten(2).norm(dim=2)
    assert errors.max() < 1.5e-2, "the long query must not hide the other tokens' errors"
    x["k"][:, 21] = x["k"][:, 20]
    assert torch.equal(op(**x)[0][:, :21], o[:, :21])


@own_preparation
def test_float16_with_strong_gates_and_keys_that_are_not_ordinary(kind, op):
    x = make(kind, 70, dtype=torch.float16, use_qk_l2norm_in_kernel=False)
    x["g"][:, 20:30] = -6
    cases.check(op, x, gradients=True)


@on_hopper
def test_float16_values_at_the_end_of_their_range(kind, op):
    x = make(kind, 70, dtype=torch.float16, initial_state=None)
    x["k"][:, 1::2] = x["k"][:, ::2]  # The second of each pair then has an error of twice its value.
    x["v"][:, ::2], x["v"][:, 1::2], x["beta"][:] = 6e4, -6e4, 1
    cases.check(op, x)


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize("lengths", [9000, [5000, 1, 3000, 70]], ids=["fixed", "packed"])
def test_more_items_than_processors_are_right_and_repeat(kind, op, lengths):
    """The recurrence would take too much memory, so the reference is the torch route in float32. Another set of kernels
    is no reference, as its errors are as large as those under test."""
    x = make(kind, lengths, **(FUSED if isinstance(lengths, list) else {}))
    in_float32 = x | {name: x[name].float() for name in TOKENS}
    expected = cases.results(cases.on("torch", cases.CHUNK[kind]), in_float32, gradients=True)
    first = cases.results(op, x, gradients=True)
    cases.assert_close(first, expected, 8e-3)
    cases.assert_close(cases.results(cases.on("triton", cases.CHUNK[kind]), x, gradients=True), expected, 8e-3)
    for _ in range(5):
        cases.assert_same_bits(first, cases.results(op, x, gradients=True))


@pytest.mark.skipif(GPU, reason="tests the model")
@on_sets(("gdn", "sm90"), ("gdn", "staged"))
@pytest.mark.parametrize("omitted", ["fence", "barrier", "store_wait"])
def test_the_model_notices_a_missing_wait(kind, op, omitted, monkeypatch):
    monkeypatch.setattr(gluon_model.Program, omitted, lambda *_: None)
    with pytest.raises(AssertionError, match="races"):
        cases.results(op, make(kind, 1, batch=3, heads=(1, 1)), gradients=True)


@pytest.mark.skipif(GPU, reason="tests the model")
@on_sets(("gdn", "sm90"))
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
