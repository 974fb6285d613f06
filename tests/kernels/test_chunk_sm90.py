"""GDN's fused forward for Hopper: its guard and its compilation anywhere, and its results on that card."""

import pytest
import torch
from fla_bundle.native.delta_rule import dispatch, routes
from fla_bundle.native.delta_rule.call import Call, Inputs, Options
from fla_bundle.native.delta_rule.chunk import sm90
from fla_bundle.native.hardware import Hardware
from support import delta_rule as cases
from support import gluon_model
from support.targets import compile_elsewhere

HOPPER = Hardware("cuda", "sm90", 132, 227 * 1024, (3, 6))
on_hopper = pytest.mark.skipif(not cases.GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs sm90")
fused = cases.on("gluon", cases.CHUNK["gdn"])


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def make_call(K=128, V=128, dtype=torch.bfloat16, hardware=HOPPER, recurrent=False, options=None, **tensors):
    q, v = empty(4, 100, 16, K, dtype=dtype), empty(4, 100, 32, V, dtype=dtype)
    x = Inputs(q, q, v, empty(4, 100, 32), empty(4, 100, 32))._replace(**tensors)
    return Call("op", x, Options(0.1, **{"l2norm": True, **(options or {})}), hardware, recurrent)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hardware": Hardware("cuda", "sm100", 132, 227 * 1024, (3, 6))}, "needs sm90"),
        ({"hardware": Hardware("cuda", "sm90", 132, 227 * 1024, (3, 7))}, "needs Triton"),
        ({"g": empty(4, 100, 32, 128)}, "one gate"),
        ({"dtype": torch.float32}, "bfloat16 or float16"),
        ({"K": 64}, "K=64"),
        ({"V": 256}, "V=256"),
        ({"options": {"l2norm": False}}, "use_qk_l2norm_in_kernel"),
        ({"options": {"return_intermediate_states": True}}, "return_intermediate_states"),
        ({"cu_seqlens": empty(3, dtype=torch.int32)}, "cu_seqlens"),
        ({"k": empty(4, 100, 16, 136)[..., 4:132]}, "heads of k"),
        ({"v": empty(4, 128, 32, 100).transpose(1, 3)}, "heads of v"),
        ({"q": empty(4, 1, 16, 128).expand(-1, 100, -1, -1)}, "heads of q"),
        ({"recurrent": True}, "chunk ops"),
    ],
)
def test_each_broken_condition_is_refused(change, reason):
    assert routes.pick(make_call(), "gluon") == "gluon"
    with pytest.raises(ValueError, match=reason):
        routes.pick(make_call(**change), "gluon")


def test_it_runs_only_on_request():
    assert routes.pick(make_call(), "auto") == "triton"


def launches(hardware):
    options = {"gate_activation": True, "beta_sigmoid": 2.0}
    routes.forward("gluon", make_call(hardware=hardware, options=options, A_log=empty(32), dt_bias=empty(32)))


@pytest.mark.parametrize("newest_triton", [False, True])
def test_it_compiles_and_fits(newest_triton):
    (kernel,) = compile_elsewhere("sm90", launches, newest_triton=newest_triton)
    assert kernel.shared <= HOPPER.shared_bytes
    assert all(name in kernel.assembly for name in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg"))


@pytest.mark.skipif(cases.GPU, reason="the kernel itself runs here")
@pytest.mark.parametrize(
    ("length", "dtype", "options"),
    [(1, torch.float16, {}), (450, torch.float16, cases.FUSED), (130, torch.bfloat16, {})],
)
def test_its_source_on_a_model_of_the_card(length, dtype, options, monkeypatch):
    monkeypatch.setattr(sm90, "launch", gluon_model.run)
    monkeypatch.setattr(dispatch, "describe", lambda _: HOPPER)
    x = cases.make("gdn", length, batch=2, sizes=(128, 128), dtype=dtype, **options)
    cases.check(fused, {**x, **{name: cases.among_nans(x[name]) for name in cases.TOKENS}})


@on_hopper
@pytest.mark.parametrize("length", [1, 17, 64, 65, 129, 200, 700])
@pytest.mark.parametrize("options", [{}, {"initial_state": None, "output_final_state": False}, cases.FUSED], ids=str)
def test_results(length, options):
    cases.check(fused, cases.make("gdn", length, batch=2, **options), gradients=length == 200 and not options)


@on_hopper
def test_float16_views_among_nans():
    x = cases.make("gdn", 130, batch=2, heads=(2, 6), dtype=torch.float16)
    cases.check(fused, {**x, **{name: cases.among_nans(x[name]) for name in cases.TOKENS}})


@on_hopper
@pytest.mark.parametrize("gates", [[0.0], [-6.0], [-1000.0], [0.0, -6.0, -1000.0]], ids=str)
def test_extreme_gates(gates):
    x = cases.make("gdn", 129)
    x["g"][:] = torch.tensor(gates, device="cuda")[torch.arange(129)[:, None] // 5 % len(gates)]
    cases.check(fused, x)


@on_hopper
def test_one_key_repeated():
    x = cases.make("gdn", 200)
    x["k"][:], x["beta"][:], x["g"][:] = x["k"][:, :1].clone(), 0.996, -0.001
    cases.check(fused, x, bound=4e-2)
    x["beta"][:] = 1.98
    assert all(tensor.isfinite().all() for tensor in fused(**x))


@on_hopper
def test_bits_depend_on_neither_the_run_nor_neighbours_nor_later_tokens():
    x, other = (cases.make("gdn", 1000, batch=80, seed=seed) for seed in (0, 1))
    o, final = fused(**x)
    for _ in range(10):
        assert all(map(torch.equal, fused(**x), (o, final)))
    alone = {**x, **{name: x[name][7:8] for name in (*cases.TOKENS, "initial_state")}}
    assert torch.equal(fused(**alone)[0], o[7:8])
    for name in cases.TOKENS:
        x[name][:, 101:] = other[name][:, 101:]
    assert torch.equal(fused(**x)[0][:, :101], o[:, :101])
