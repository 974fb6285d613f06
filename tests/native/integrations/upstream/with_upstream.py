"""The tests that need flash-linear-attention on the path. `test_patch_fla.py` runs them for each release."""

import copy
import datetime
import importlib
import inspect
import itertools
import os
import random
import types
import warnings
from unittest import mock

import fla
import fla_bundle
import pytest
import torch
import torch.distributed as dist
from fla.layers import GatedDeltaNet, KimiDeltaAttention
from fla.modules import FusedRMSNormGated, RMSNorm
from fla.ops.cp import build_cp_context
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla_bundle.native.integrations.upstream import context, delta_rule, stand_in
from fla_bundle.native.integrations.upstream.redirect import is_redirected
from fla_bundle.native.runtime.hardware import Hardware
from support.cards import as_card
from support.layer_ops import DEVICE, convolution, gated_norm
from support.models import without_interpreter
from support.reference import recurrence, relative_error

_MODULE = "convolution" if fla.__version__.startswith("0.5") else "causal_conv1d"
causal_conv1d = importlib.import_module(f"fla.modules.{_MODULE}").causal_conv1d
BOUND = 1e-4 if DEVICE == "cpu" else 4e-3
LAYOUTS = ["contiguous", "zigzag"] if "layout" in inspect.signature(build_cp_context).parameters else ["contiguous"]
KINDS = {"gdn": GatedDeltaNet, "kda": KimiDeltaAttention}
both_kinds = pytest.mark.parametrize("kind", KINDS)


class Cache(list):
    """All that a layer asks of one. 0.5.1's own needs an older transformers."""

    def update(self, layer_idx, **state):
        self[layer_idx:] = [state]


@pytest.fixture(autouse=True)
def report():
    torch.manual_seed(0)
    patched = fla_bundle.patch_fla()
    with without_interpreter(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".* runs on flash-linear-attention's own code")
        yield patched
    patched.undo()


def normal(*shape):
    return torch.randn(shape, device=DEVICE)


def bounds_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)


def tokens(kind, count=9, K=16, V=8):
    gate = -normal(1, count, 2, *[K] * (kind == "kda")).abs() / 20
    return (
        normal(1, count, 2, K) / 4,
        normal(1, count, 2, K) / 4,
        normal(1, count, 2, V),
        gate,
        normal(1, count, 2).sigmoid(),
    )


def layer_of(kind, **options):
    layer = KINDS[kind](hidden_size=32, head_dim=16, num_heads=2, num_v_heads=4, layer_idx=0, conv_bias=True, **options)
    layer.A_log.data.fill_(-1)
    return layer.to(DEVICE)


def test_the_report_and_undo(report):
    assert report.version == fla.__version__ == os.environ.get("EXPECTED_FLA", fla.__version__)
    assert len(report.switched) == 8 and all(name in str(report) for name in report.switched)
    assert fla_bundle.patch_fla() is report
    signature = inspect.signature(chunk_kda)
    report.undo()
    assert not report.switched and not is_redirected(chunk_kda) and inspect.signature(chunk_kda) == signature
    again = fla_bundle.patch_fla()
    assert is_redirected(chunk_kda)
    again.undo()


@pytest.mark.parametrize(
    "op", [chunk_gated_delta_rule, chunk_kda, fused_recurrent_gated_delta_rule, fused_recurrent_kda]
)
def test_every_argument_by_position_reaches_our_op(op, calls):
    x = dict(zip(("q", "k", "v", "g", "beta"), tokens("kda" if "kda" in op.__name__ else "gdn"), strict=True))
    x |= {"scale": 0.3, "initial_state": normal(2, 2, 8, 16), "cu_seqlens": bounds_of([4, 5])}
    x |= {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "state_v_first": True}
    call = inspect.signature(op).bind(**x, output_final_state=True)
    call.apply_defaults()
    for found, expected in zip(op(*call.args), recurrence(**x), strict=True):
        assert relative_error(found, expected) < BOUND
    assert calls == {op.__name__: 1}


def test_a_call_that_we_cannot_take_goes_to_the_original_whole_with_one_warning():
    def original(q, k, v, g, beta, brand_new=False, **kwargs):
        return brand_new, kwargs

    op, x = stand_in.stand_in(original, "chunk_kda", delta_rule.adapter("chunk_kda")), tokens("kda")
    assert op(*x, False)[0].shape == x[2].shape
    with pytest.warns(UserWarning) as warned:
        for _ in range(2):
            assert op(*x, True) == (True, {})
            assert op(*x, scale=2, strange=3) == (False, {"scale": 2, "strange": 3})
    assert [str(each.message).rpartition("ours ")[2] for each in warned] == [
        "does not take brand_new",
        "does not take strange",
    ]
    with pytest.raises(TypeError, match="multiple values for argument 'q'"):
        op(*x, q=x[0])


def test_the_installed_original_gets_an_unknown_keyword():
    with pytest.warns(UserWarning, match="does not take head_first"), pytest.raises(DeprecationWarning):
        chunk_gated_delta_rule(*tokens("gdn"), head_first=True)


def test_a_gpu_call_beyond_our_kernels_goes_to_the_original():
    def reason(K, V):
        arguments = dict(zip(("q", "k", "v", "g", "beta"), tokens("gdn", K=K, V=V), strict=True))
        return delta_rule.adapter("chunk_gated_delta_rule").unsupported(arguments)

    with as_card(Hardware("cuda", "sm80", 108, 166912, (3, 6))), mock.patch.object(delta_rule, "original_runs_on"):
        assert reason(128, 128) is None and "key size of at most 128" in reason(256, 128)


@pytest.mark.parametrize("seed", range(24))
def test_the_convolution_and_its_state(seed):
    draw = random.Random(seed)
    is_packed, has_state, width = seed % 2, seed % 4 > 1, draw.choice([2, 4, 5])
    lengths = [draw.choice([0, 1, 2, 3, 7]) for _ in range(3)] + [2] if is_packed else [draw.choice([1, 3, 7])] * 4
    leaves = [normal(sum(lengths), 6), normal(6, width), normal(6), normal(sum(lengths), 6), normal(4, 6, width)]
    x, weight, bias, residual, state = (leaf.requires_grad_() for leaf in leaves)
    parts, states = [part.T[None] for part in x.split(lengths)], (state * has_state).split(1)
    y = torch.cat([convolution(part, weight, bias, s, "silu") for part, s in zip(parts, states, strict=True)], 2)
    final = torch.cat([torch.cat([s, part], 2)[:, :, -width:] for part, s in zip(parts, states, strict=True)])
    shape, bounds = (1 if is_packed else 4, -1, 6), bounds_of(lengths) if is_packed else None
    found = causal_conv1d(
        x.view(shape), weight, bias, residual.view(shape), state if has_state else None, True, "silu", cu_seqlens=bounds
    )
    expected, slopes = ((y[0].T + residual).view(shape), final), [normal(*each.shape) for each in found]
    found, expected = (
        [*results, *torch.autograd.grad(results, leaves, slopes, materialize_grads=True)]
        for results in (found, expected)
    )
    torch.testing.assert_close(found, expected, atol=10 * BOUND, rtol=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, these are the original's")
def test_the_norms_with_a_residual():
    x, g, residual = normal(3, 8).bfloat16(), normal(3, 8).bfloat16(), normal(3, 8)
    gated, plain = FusedRMSNormGated(8, activation="sigmoid", eps=0.1), RMSNorm(8, eps=0.1)
    gated.weight.data = plain.weight.data = normal(8)
    expected = gated_norm(x + residual, g.float(), gated.weight, None, "sigmoid", 0.1)
    torch.testing.assert_close(gated(x, g, residual, prenorm=True), (expected.bfloat16(), x + residual))
    expected = torch.nn.functional.rms_norm(x.float(), [8], plain.weight, 0.1)
    torch.testing.assert_close(plain(x, prenorm=True, residual_in_fp32=True), (expected.bfloat16(), x.float()))


def by_definition(layer, hidden):
    """The layer's output for one sequence, from its weights and our references."""
    is_kda, heads = isinstance(layer, KimiDeltaAttention), (layer.num_v_heads, -1)

    def convolved(name, size):
        conv, projection = getattr(layer, f"{name}_conv1d"), getattr(layer, f"{name}_proj")
        return convolution(projection(hidden).mT, conv.weight[:, 0], conv.bias, None, "silu").mT.unflatten(
            2, (-1, size)
        )

    q, k, v = convolved("q", layer.head_k_dim), convolved("k", layer.head_k_dim), convolved("v", layer.head_v_dim)
    gate = layer.f_proj(hidden).unflatten(2, heads) if is_kda else layer.a_proj(hidden)
    options = dict.fromkeys(["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)
    o = recurrence(q, k, v, gate, layer.b_proj(hidden), A_log=layer.A_log, dt_bias=layer.dt_bias, **options)[0]
    norm, g = layer.o_norm, layer.g_proj(hidden).unflatten(2, heads)
    return layer.o_proj(gated_norm(o, g, norm.weight, None, norm.activation, norm.eps).flatten(2))


@both_kinds
@pytest.mark.parametrize("lengths", [[70], [3, 66, 1]], ids=["plain", "packed"])
def test_a_layer_trains(kind, lengths, calls):
    layer, hidden, slope = layer_of(kind), normal(1, 70, 32), normal(1, 70, 32)
    twin = copy.deepcopy(layer).double()
    found = layer(hidden, cu_seqlens=bounds_of(lengths) if len(lengths) > 1 else None)[0]
    expected = torch.cat([by_definition(twin, part) for part in hidden.double().split(lengths, 1)], 1)
    ((found + expected) * slope).sum().backward()
    assert relative_error(found, expected) < BOUND
    for (name, ours), theirs in zip(layer.named_parameters(), twin.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < BOUND, name
    assert calls.keys() == {
        "chunk_kda" if kind == "kda" else "chunk_gated_delta_rule",
        "causal_conv1d_fn",
        "rms_norm_gated",
    }


@both_kinds
@pytest.mark.parametrize("padding", [0, 5])
@torch.no_grad()
def test_a_layer_decodes_from_its_cache(kind, padding, calls):
    layer, hidden, cache, mask = layer_of(kind).eval(), normal(2, 75, 32), Cache(), torch.ones(2, 75, device=DEVICE)
    mask[1, :padding] = 0
    steps = [
        layer(hidden[:, start:end], mask[:, :end] if padding else None, cache, use_cache=True)[0]
        for start, end in itertools.pairwise([0, 70, 71, 73, 74, 75])
    ]
    for row, first in enumerate([0, padding]):
        expected = by_definition(copy.deepcopy(layer).double(), hidden[row, None, first:].double())
        assert relative_error(torch.cat(steps, 1)[row, None, first:], expected) < BOUND
    assert (
        calls["causal_conv1d_update"] == 9
        and calls[f"fused_recurrent_{'kda' if kind == 'kda' else 'gated_delta_rule'}"] == 4
    )


def test_a_layer_with_no_output_gate_runs():
    layer, hidden = layer_of("gdn", use_gate=False), normal(1, 9, 32)
    layer.o_proj = torch.nn.Identity()
    sizes = layer(hidden * 10)[0].unflatten(2, (4, -1)).square().mean(3)
    assert 0.9 < sizes.max() <= 1.001


def test_a_layer_compiles_as_one_graph():
    layer, hidden = layer_of("gdn"), normal(1, 70, 32)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    assert relative_error(compiled(hidden)[0], layer(hidden)[0]) < BOUND


@pytest.mark.parametrize("layout", LAYOUTS)
def test_upstreams_context_gives_the_chains_that_ours_does(layout):
    def chains(view):
        """Each part's sequences, how far back its first one goes, and whether its last one goes on."""
        for part in view.parts:
            yield part, view.tokens_before(part.slot), view.tokens_before(part.slot + 1) > 0

    draw, options = random.Random(0), {"layout": layout} if layout == "zigzag" else {}
    for _ in range(300):
        ranks = draw.randint(1, 5)
        rank, bounds = (
            draw.randrange(ranks),
            [0, *sorted(draw.choices(range(6 * ranks), k=draw.randint(0, 5))), 6 * ranks],
        )
        with (
            mock.patch.object(dist, "get_rank", return_value=rank),
            mock.patch.object(dist, "get_world_size", return_value=ranks),
        ):
            theirs, ours = (
                build(torch.tensor(bounds), "group", **options)
                for build in (build_cp_context, fla_bundle.build_cp_context)
            )
            assert list(chains(context.ours(theirs))) == list(chains(ours)), (bounds, rank, ranks)


def on_a_rank(rank, store):
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2, timeout=datetime.timedelta(minutes=1)
    )
    torch.manual_seed(0)
    q, k, v, g, beta = tokens("kda", 40)
    weight, bounds = normal(16, 4), bounds_of([3, 28, 9])

    def run(v, *others, **where):
        v = causal_conv1d(v.flatten(2), weight, activation="silu", **where)[0].view(v.shape)
        return chunk_kda(*others[:2], v, *others[2:], **where)[0]

    whole = run(v.requires_grad_(), q, k, g, beta, cu_seqlens=bounds)
    expected = whole, *torch.autograd.grad(whole.square().sum(), v)
    for layout in LAYOUTS:
        theirs = build_cp_context(bounds, dist.group.WORLD, 4, **({"layout": layout} if layout == "zigzag" else {}))
        shard = fla_bundle.build_cp_context(bounds, None, layout=layout).shard
        mine = [shard(tensor).detach().requires_grad_() for tensor in (v, q, k, g, beta)]
        o = run(*mine, cp_context=theirs)
        for found, right in zip((o, *torch.autograd.grad(o.square().sum(), mine[0])), expected, strict=True):
            assert relative_error(found, shard(right)) < BOUND


@pytest.mark.skipif(DEVICE != "cpu", reason="it forks")
def test_two_ranks_with_upstreams_context(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(on_a_rank, (str(tmp_path / "store"),), nprocs=2, start_method="fork")


@both_kinds
def test_kernelize_switches_a_model_of_upstreams_and_refuses_packing_that_it_ignores(kind, report, calls):
    report.undo()
    config = {"gdn": fla.models.GatedDeltaNetConfig, "kda": fla.models.KDAConfig}[kind]
    sizes = {"hidden_size": 32, "head_dim": 16, "num_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}
    backbone = {"gdn": fla.models.GatedDeltaNetModel, "kda": fla.models.KDAModel}[kind]
    model = backbone(config(**sizes, fuse_swiglu=False)).to(DEVICE)
    model.layers[0].mlp.forward = lambda hidden, **_: hidden  # Its activation is a kernel that needs a GPU.
    ids, switched = torch.randint(50, (1, 9), device=DEVICE), fla_bundle.kernelize(model)
    try:
        assert "whole process" in str(switched) and switched.upstream == fla.__version__
        assert switched.replaced["layers.0.attn.o_norm"] == ["rms_norm_gated"] and len(switched.replaced) == 5
        apart = torch.cat([model(part)[0] for part in ids.split(5, 1)], 1)
        assert relative_error(model(ids, cu_seqlens=bounds_of([5, 4]))[0], apart) < BOUND
        assert calls["rms_norm_gated"] == 3
        with pytest.raises(ValueError, match="only if they get cu_seqlens"):
            model(ids, position_ids=torch.arange(9, device=DEVICE)[None] % 5)
    finally:
        switched.undo()
    assert type(model) is backbone and not is_redirected(chunk_kda)


def test_kernelize_finds_remote_code_and_leaves_an_earlier_patch_in_place(report, calls):
    class Remote(torch.nn.Module):
        def forward(self, *x):
            return chunk_kda(*x)[0]

    with mock.patch.dict("sys.modules", {Remote.__module__: types.SimpleNamespace(chunk_kda=chunk_kda)}):
        switched = fla_bundle.kernelize(Remote())
    assert switched.replaced == {"": ["chunk_kda"]}
    switched.undo()
    Remote()(*tokens("kda"))
    assert calls == {"chunk_kda": 1}
