"""What `mla_decode_fwd` refuses, which route it takes, and how it splits the work. None of it needs a GPU."""

import dataclasses
import logging
import random
from unittest import mock

import pytest
import torch
from fla_bundle import mla_decode_fwd
from fla_bundle.native.mla import launchers, ops
from fla_bundle.native.mla.splits import plan
from fla_bundle.native.runtime import launch, routing
from fla_bundle.native.runtime.hardware import Hardware
from support.cards import as_card, route_of
from support.mla import Case, assert_right, make_inputs, meta_inputs
from support.targets import meta

GFX950 = Hardware("rocm", "gfx950", 256, 160 << 10, (3, 6))
SM90 = Hardware("cuda", "sm90", 132, 227 << 10, (3, 6))
SM80 = Hardware("cuda", "sm80", 108, 163 << 10, (3, 6))
BACKENDS = ["auto", "gluon", "triton", "torch"]


pytestmark = pytest.mark.filterwarnings("ignore:mla_decode_fwd runs on")


def route_on(card, backend="auto", **changes):
    return route_of(card, mla_decode_fwd, **meta_inputs() | changes, backend=backend)


def every_other(*shape, dtype=torch.bfloat16):
    return meta(2 * shape[0], *shape[1:], dtype=dtype)[::2]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("splits", [0, -1, 257, 1.5, "32", True, 32.0])
def test_other_splits_are_refused_with_the_range(splits, backend):
    with pytest.raises(ValueError, match=f"num_kv_splits must be None or an integer from 1 to 256, got {splits!r}"):
        mla_decode_fwd(**meta_inputs(), num_kv_splits=splits, backend=backend)


REFUSALS = [
    ({"q": meta(4, 16, 512)}, r"q must have shape \[tokens, heads, 576\], got \[4, 16, 512\]"),
    ({"q": meta(4, 1, 16, 576)}, r"q must have shape .*, got \[4, 1, 16, 576\]"),
    ({"q": meta(4, 16, 576, dtype=torch.int8)}, "q must have dtype .*, got torch.int8"),
    ({"q": None}, "q must be a tensor, got NoneType"),
    ({"q": meta(4, 16, 576).requires_grad_()}, "q requires grad, but this op has no backward pass"),
    ({"q": meta(4, 16, 576, dtype=torch.float8_e4m3fn)}, "kv_buffer must have dtype torch.float8.*got torch.bfloat16"),
    ({"kv_buffer": meta(9, 1, 1, 576).requires_grad_()}, "kv_buffer requires grad"),
    ({"kv_buffer": meta(9, 1, 576)}, r"kv_buffer must have shape \[pages, page_size, kv_heads, 576\], got \[9, 1, 576"),
    ({"kv_buffer": meta(9, 1, 1, 576, dtype=torch.float16)}, "kv_buffer must have dtype .*, got torch.float16"),
    ({"kv_buffer": meta(9, 1, 3, 576)}, "q must have a multiple of kv_buffer's 3 heads, got 16"),
    ({"kv_buffer": torch.empty(9, 1, 1, 576).bfloat16()}, "kv_buffer must be on q's device, meta, got cpu"),
    ({"kv_buffer": (meta(9, 1, 1, 512),)}, "kv_buffer must be a tensor or a pair .*, got 1 items"),
    ({"kv_buffer": (meta(9, 1, 1, 512), meta(8, 1, 1, 64))}, r"kv_buffer\[1\] must have shape \[9, 1, 1, 64\]"),
    ({"out": meta(4, 16, 576)}, r"out must have shape \[4, 16, 512\], got \[4, 16, 576\]"),
    ({"out": meta(4, 16, 512, dtype=torch.int16)}, "out must have dtype .*, got torch.int16"),
    ({"out": meta(1, 16, 512).expand(4, -1, -1)}, "out is written in place and cannot be expanded"),
    ({"cu_seqlens_q": meta(4, dtype=torch.int32)}, r"cu_seqlens_q must have shape \[5\], got \[4\]"),
    ({"seqused_k": meta(4)}, "seqused_k must have dtype torch.int32 or torch.int64, got torch.bfloat16"),
    ({"seqused_k": [1, 2, 3, 4]}, "seqused_k must be a tensor, got list"),
    ({"block_tables": meta(3, 8, dtype=torch.int32)}, r"block_tables must have shape \[4, pages per sequence\]"),
    ({"block_tables": torch.zeros(4, 8).int()}, "block_tables must be on q's device"),
    ({"max_seqlen_kv": -1}, "max_seqlen_kv must be an integer of at least 0, got -1"),
    ({"kv_lora_rank": 0}, "kv_lora_rank must be an integer of at least 1, got 0"),
    ({"softmax_scale": None}, "softmax_scale must be a number, got NoneType"),
    ({"causal": "yes"}, "causal must be True or False, got 'yes'"),
    ({"kv_descale": 0.5}, "kv_descale must be a tensor, got float"),
    ({"q_descale": meta(16, dtype=torch.float32)}, r"q_descale must have shape \[1\], got \[16\]"),
]


@pytest.mark.parametrize(("change", "message"), REFUSALS, ids=[message[:40] for _, message in REFUSALS])
def test_bad_arguments_are_named_on_every_route(change, message):
    for backend in BACKENDS:
        with pytest.raises(ValueError, match=message):
            mla_decode_fwd(**meta_inputs() | change, backend=backend)


def test_a_misspelt_keyword_or_backend_is_refused():
    with pytest.raises(TypeError, match="num_splits"):
        mla_decode_fwd(**meta_inputs(), num_splits=4)
    with pytest.raises(ValueError, match="backend='upstream' does not exist for this op"):
        mla_decode_fwd(**meta_inputs(), backend="upstream")


def test_a_query_that_requires_grad_is_taken_under_no_grad_and_autocast_changes_nothing():
    inputs = make_inputs(Case((70,), latent=32, rope=16), torch.float32, "cpu")
    inputs["q"].requires_grad_()
    with torch.no_grad():
        with torch.autocast("cpu"):
            result = mla_decode_fwd(**inputs, return_lse=True, backend="torch")
        assert_right(inputs, *result)


def test_the_custom_op_declares_what_it_does():
    inputs = make_inputs(Case((70, 5), latent=32, rope=16), torch.float32, "cpu")
    inputs["kv_buffer"].nan_to_num_()
    names = "q", "kv_buffer", "rope", "out", "cu_seqlens_q", "seqused_k", "block_tables", "q_descale", "kv_descale"
    for out in None, inputs["out"].zero_():
        arguments = *map((inputs | {"out": out}).get, names), None, 0.1, 32, 16, True, None, "torch", "test"
        torch.library.opcheck(ops.DECODE.custom_op, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("hardware", [SM90, GFX950])
def test_auto_prefers_gluon_and_triton_runs_by_name(hardware):
    assert [route_on(hardware, backend) for backend in ("auto", "triton")] == ["gluon", "triton"]


GFX950_BREAKS = [
    ({"q": meta(4, 17, 576)}, "at most 16 query heads, got 17"),
    ({"kv_buffer": meta(9, 1, 2, 576)}, "one KV head, got 2"),
    ({"q": meta(4, 16, 576).half(), "kv_buffer": meta(9, 1, 1, 576).half()}, "bfloat16 q, got torch.float16"),
    ({"kv_buffer": meta(9, 1, 1, 576, dtype=torch.float8_e4m3fn)}, "bfloat16 kv_buffer"),
    ({"out": meta(4, 16, 512).float()}, "bfloat16 out"),
    ({"kv_buffer": meta(9, 16, 1, 576)}, "page size 1, got 16"),
    ({"q": meta(4, 16, 320), "kv_buffer": meta(9, 1, 1, 320), "kv_lora_rank": 256}, r"got 256 \+ 64"),
    ({"q": meta(4, 16, 544), "kv_buffer": meta(9, 1, 1, 544), "qk_rope_head_dim": 32}, r"got 512 \+ 32"),
    ({"q": every_other(4, 16, 576)}, "contiguous q"),
    ({"kv_buffer": every_other(9, 1, 1, 576)}, "contiguous kv_buffer"),
    ({"out": every_other(4, 16, 512)}, "contiguous out"),
    ({"cu_seqlens_q": every_other(5, dtype=torch.int32)}, "contiguous cu_seqlens_q"),
    ({"seqused_k": every_other(4, dtype=torch.int32)}, "contiguous seqused_k"),
    ({"block_tables": every_other(4, 8, dtype=torch.int32)}, "contiguous block_tables"),
    ({"q_descale": meta(1).float()}, "no q_descale"),
    ({"kv_descale": meta(1).float()}, "kv_descale"),
    ({"kv_buffer": meta(9 * 576 + 1)[1:].view(9, 1, 1, 576)}, "aligned to 16 bytes"),
]


@pytest.mark.parametrize("heads", [1, 12, 16])
@pytest.mark.parametrize("tokens", [4, 32])
def test_gfx950_takes_its_own_kernel(heads, tokens):
    assert route_on(GFX950, q=meta(tokens, heads, 576)) == "gluon"


@pytest.mark.parametrize(("change", "reason"), GFX950_BREAKS, ids=[reason for _, reason in GFX950_BREAKS])
def test_breaking_one_condition_sends_gfx950_to_triton(change, reason):
    assert route_on(GFX950, **change) == "triton"
    with pytest.raises(ValueError, match=f"backend='gluon' .*{reason}"):
        route_on(GFX950, "gluon", **change)


@pytest.mark.parametrize(
    ("hardware", "change", "route"),
    [
        (SM90, {}, "gluon"),
        (SM90, {"q": meta(4, 128, 576), "kv_buffer": meta(9, 64, 2, 576)}, "gluon"),
        (SM90, {"kv_buffer": meta(9, 1, 1, 576, dtype=torch.float8_e4m3fn)}, "gluon"),
        (SM90, {"kv_buffer": meta(9, 1, 1, 577)[..., :576]}, "triton"),
        (SM90, {"q": meta(4, 16, 576).float(), "kv_buffer": meta(9, 1, 1, 576).float()}, "triton"),
        (dataclasses.replace(SM90, triton=(3, 10)), {}, "triton"),
        (dataclasses.replace(SM90, triton=None), {}, "torch"),
        (dataclasses.replace(GFX950, arch="gfx942", shared_bytes=64 << 10), {}, "triton"),
        (SM80, {}, "gluon"),
        (SM80, {"kv_buffer": meta(9, 1, 1, 576, dtype=torch.float8_e4m3fn)}, "triton"),
        (SM80, {"q": meta(4, 16, 8256), "kv_buffer": meta(9, 1, 1, 8256), "kv_lora_rank": 8192}, "torch"),
        (Hardware("cpu"), {}, "torch"),
        (Hardware("xpu", triton=(3, 6)), {}, "torch"),
    ],
)
def test_auto_takes_the_first_route_that_can(hardware, change, route):
    assert route_on(hardware, **change) == route


def test_auto_says_once_why_it_passed_over_a_route(caplog):
    routing._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "fla_bundle"):
        for _ in range(3):
            route_on(GFX950, q=meta(4, 17, 576))
    assert len(caplog.messages) == 1 and "at most 16 query heads" in caplog.messages[0]


@pytest.mark.parametrize("splits", [None, 32])
@pytest.mark.parametrize("route", ["gluon", "triton"])
def test_neither_the_launch_nor_the_workspace_depends_on_the_context(route, splits, monkeypatch):
    monkeypatch.setattr(launchers, "_gluon_kernel", lambda _: None)

    def launches(length):
        table = meta(4, length, dtype=torch.int32)
        changes = {"kv_buffer": meta(4 * length, 1, 1, 576), "block_tables": table}
        with as_card(SM90), mock.patch.object(launch, "start") as start:
            mla_decode_fwd(**meta_inputs() | changes, num_kv_splits=splits, backend=route)
        attend, combine = (call.args for call in start.call_args_list)
        return attend[2], attend[4], combine[2], [x.shape for x in combine[3][0][2:]]

    assert launches(100) == launches(1_000_000)


def test_a_plan_has_room_for_any_share_of_the_query_tokens():
    draw = random.Random(0)
    for _ in range(2000):
        queries = [draw.choice([0, 1, 1, 2, 8, 50]) for _ in range(draw.randint(0, 40))] + [1]
        group, kv_heads, rows = draw.randint(1, 128), draw.choice([1, 2, 200]), draw.choice([16, 64])
        shape = {"tokens": sum(queries), "sequences": len(queries), "group": group, "kv_heads": kv_heads}
        splits = draw.randint(1, 256)
        explicit, automatic = (plan(n, **shape, block_rows=rows, resident=132) for n in (splits, None))
        assert explicit.programs >= splits * sum(-(-n * group // (explicit.lanes * rows)) for n in queries)
        assert 1 <= automatic.programs * automatic.lanes <= max(1, 132 // kv_heads)
