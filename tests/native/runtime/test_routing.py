"""A user hears of it when a GPU call leaves our kernels, and no route is chosen that cannot finish the call."""

import dataclasses
import importlib.util
import warnings

import fla_bundle as fla
import pytest
import torch
from fla_bundle.native.delta_rule import upstream_route
from fla_bundle.native.runtime import compat, routing
from fla_bundle.native.runtime.hardware import Hardware
from support.cards import route_of
from support.kernel_sets import HOPPER
from support.mla import meta_inputs
from support.targets import meta

XPU, NEWER = Hardware("xpu", triton=(3, 6)), dataclasses.replace(HOPPER, triton=(3, 10))


def delta(card, op=fla.chunk_gated_delta_rule, V=128, dtype=torch.bfloat16, trains=False, **options):
    q, v = meta(1, 8, 2, 128, dtype=dtype), meta(1, 8, 2, V, dtype=dtype).requires_grad_(trains)
    return route_of(card, op, q, q, v, q if op is fla.chunk_kda else meta(1, 8, 2), meta(1, 8, 2), **options)


def warnings_of(choose):
    routing._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        routes = {choose() for _ in range(3)}
    return *routes, [str(warning.message) for warning in caught if " route" in str(warning.message)]


@pytest.mark.parametrize(
    ("choose", "route", "words"),
    [
        (lambda: delta(HOPPER, V=520), "upstream", "needs a value size of at most 512, got 520"),
        (lambda: delta(HOPPER, dtype=torch.float64), "torch", "got torch.float64"),
        (lambda: delta(XPU), "upstream", "needs an NVIDIA or AMD GPU, got xpu"),
        (lambda: delta(NEWER), "triton", "needs Triton 3.6 to 3.9, got 3.10. Install such a Triton"),
        (lambda: route_of(NEWER, fla.mla_decode_fwd, **meta_inputs()), "triton", "needs Triton 3.6 to 3.9"),
        (lambda: route_of(HOPPER, fla.causal_conv1d_fn, meta(1, 8, 9), meta(8, 12)), "torch", "from 1 to 9, got 11"),
        (lambda: route_of(HOPPER, fla.rms_norm_gated, *[meta(9000)] * 3), "torch", "at most 8192 channels"),
    ],
)
def test_one_warning_gives_the_reason_and_the_remedy(choose, route, words):
    chosen, (message,) = warnings_of(choose)
    assert chosen == route and words in message and f"backend={route!r}" in message


@pytest.mark.parametrize(
    "choose",
    [
        lambda: delta(HOPPER),
        lambda: delta(HOPPER, V=64),
        lambda: delta(NEWER, V=100),
        lambda: delta(dataclasses.replace(NEWER, arch="sm100")),
        lambda: delta(HOPPER, V=520, backend="upstream"),
        lambda: delta(Hardware("cpu")),
    ],
)
def test_there_is_no_warning_where_nothing_is_lost_or_the_user_chose(choose):
    assert warnings_of(choose)[1] == []


@pytest.mark.filterwarnings("ignore:chunk_kda runs on")
def test_kda_trains_on_the_torch_route_on_an_intel_gpu():
    assert [delta(XPU, fla.chunk_kda, trains=trains) for trains in (False, True)] == ["upstream", "torch"]


@pytest.mark.filterwarnings("ignore:chunk_gated_delta_rule runs on")
@pytest.mark.parametrize(
    ("has_the_kernel", "release", "has_tilelang", "route"),
    [
        (True, (3, 7, 0), False, "torch"),
        (True, (3, 7, 1), False, "upstream"),
        (True, (3, 6, 0), True, "upstream"),
        (False, (3, 6, 0), False, "upstream"),
    ],
)
def test_upstreams_gdn_backward_is_passed_over_where_it_would_raise(
    has_the_kernel, release, has_tilelang, route, monkeypatch
):
    module, find_spec = importlib.import_module("fla_bundle.ops.gated_delta_rule.chunk"), importlib.util.find_spec
    if has_the_kernel:
        monkeypatch.setattr(module, "chunk_bwd_dqkwg", print, raising=False)
    monkeypatch.setattr(compat, "triton_release", lambda: release)
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: has_tilelang if name == "tilelang" else find_spec(name)
    )
    assert (delta(HOPPER, V=520, trains=True), delta(HOPPER, V=520)) == (route, "upstream")


def test_the_upstream_route_declines_a_keyword_that_an_older_vendored_version_would_ignore(monkeypatch):
    def chunk_gated_delta_rule(q, k, v, g, beta, scale=None, output_final_state=False, **kwargs):
        return kwargs.get("use_qk_l2norm_in_kernel")

    monkeypatch.setattr(upstream_route, "_function", lambda call, is_chunked: chunk_gated_delta_rule)
    assert delta(XPU, use_qk_l2norm_in_kernel=True, backend="upstream") == "upstream"
    with pytest.raises(ValueError, match="needs a later vendored version for state_v_first"):
        delta(XPU, state_v_first=True, backend="upstream")
