"""Padding, and bounds, lengths and pages that are out of range. The host never reads them on a GPU.

All new memory starts as NaN or as a number, whichever a test does not expect, so an element that is not written shows.
`test_sanitizer.py` runs this file under memcheck.
"""

import contextlib
import math
from unittest import mock

import fla_bundle as fla
import pytest
import torch
from fla_bundle.native.conv import call, launchers, torch_route
from fla_bundle.native.runtime.checks import Checks
from support import mla
from support.cards import this_card
from support.delta_rule import CHUNK, DEVICE, DTYPE, FUSED, GPU, RECURRENT, UPDATE, both_kinds, make, on, results
from support.kernel_sets import EVERY_SET, gluon_set_of, kernel_set
from support.layer_ops import convolution, relative_error, sample, with_gradients

BAD_BOUNDS = [[0, 200, 100, 300], [0, 300, 0, 300], [-5, 60, 100, 300], [0, 60, 100, 301], [0, 2**31 - 1, -(2**31), 9]]
bad_bounds = pytest.mark.parametrize("bounds", BAD_BOUNDS if GPU else BAD_BOUNDS[1:4:2], ids=str)
NARROW = {} if GPU else {"latent": 32, "rope": 16}


@contextlib.contextmanager
def new_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def unread_bounds(monkeypatch):
    """On a CPU the host reads the bounds and raises. This leaves them to the kernels, as on a GPU."""
    monkeypatch.setattr(Checks, "bounds_on_host", mock.Mock())


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def all_nan(*tensors):
    return all(tensor.isnan().all() for tensor in tensors)


@pytest.mark.usefixtures("unread_bounds")
@pytest.mark.parametrize("bounds", BAD_BOUNDS if GPU else BAD_BOUNDS[1:2], ids=str)  # The sets share the check itself.
@pytest.mark.parametrize(("kind", "name"), [each for each in EVERY_SET if "context parallel" not in each.values[1]])
def test_chunked_results_and_gradients_are_nan_with_bad_bounds(kind, name, bounds):
    x = make(kind, [100] * 3, heads=(2, 2) if GPU else (1, 1), sizes=(128, 128), dtype=torch.bfloat16)
    with kernel_set(kind, name) as op:
        found = results(op, x | {"cu_seqlens": int32(bounds)}, gradients=True)
    assert [name for name in found if not all_nan(found[name])] == []


@pytest.mark.usefixtures("unread_bounds")
@bad_bounds
@both_kinds
def test_decoding_gives_nan_with_bad_bounds_and_leaves_the_pool(kind, bounds):
    x = make(kind, [100] * 3, **FUSED) | {"cu_seqlens": int32(bounds)}
    assert all_nan(*results(on("triton", RECURRENT[kind]), x).values())
    del x["output_final_state"]
    pool = x.pop("initial_state")
    before = pool.clone()
    assert all_nan(UPDATE[kind](**x, state=pool, state_indices=int32([2, 0, 1]), backend="triton"))
    assert torch.equal(pool, before)


@pytest.mark.skipif(GPU, reason="the host reads only a CPU's bounds")
@bad_bounds
def test_bad_bounds_on_a_cpu_are_named(bounds):
    with pytest.raises(ValueError, match="cu_seqlens"):
        CHUNK["gdn"](**make("gdn", [100] * 3) | {"cu_seqlens": int32(bounds)})
    with pytest.raises(ValueError, match="cu_seqlens"):
        fla.causal_conv1d_fn(sample(1, 8, 300), sample(8, 4), cu_seqlens=int32(bounds))


@both_kinds
def test_spare_intermediate_states_are_zero(kind):
    x = make(kind, [64, 0, 66], **FUSED, return_intermediate_states=True)
    with new_memory_is_nan():
        states = CHUNK[kind](**x, use_graph=True, max_num_seqs=3, backend="triton")[2]
    assert states[:, :3].isfinite().all() and states.shape[1] == 5 and not states[:, 3:].any()


def convolve(backend, inputs, slope, bounds):
    def op(**x):
        return fla.causal_conv1d_fn(**x, activation="silu", cu_seqlens=int32(bounds), backend=backend)

    with new_memory_is_nan():
        return with_gradients(op, inputs, slope)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_convolution_takes_tokens_outside_the_bounds_for_padding(backend):
    inputs, slope = {"x": sample(1, 8, 20), "weight": sample(8, 4), "bias": sample(8)}, sample(1, 8, 20)
    for tensor in inputs["x"], slope:
        tensor[..., :5] = tensor[..., 15:] = math.nan
    found = convolve(backend, inputs, slope, [5, 10, 15])

    def reference(**x):
        return convolution(**x, activation="silu", lengths=[5, 5])

    expected = with_gradients(reference, inputs | {"x": inputs["x"][..., 5:15]}, slope[..., 5:15], torch.float64)
    for name in "output", "x":
        assert not found[name][..., :5].any() and not found[name][..., 15:].any()
        found[name] = found[name][..., 5:15]
    assert all(relative_error(found[name], expected[name]) < 1e-5 for name in expected)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 8, 33, 300])
def test_both_routes_give_each_token_its_sequence(count):
    bounds = torch.randint(3, 280, (count + 1,), generator=torch.Generator().manual_seed(count)).sort().values
    expected = (bounds <= torch.arange(290)[:, None]).sum(1)
    expected[: bounds[0]] = expected[bounds[-1] :] = call.PADDING
    for module in launchers, torch_route:
        assert module.number_sequences(bounds.to(DEVICE), 290).tolist() == [expected.tolist()]


@pytest.mark.usefixtures("unread_bounds")
@bad_bounds
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_convolution_gives_nan_with_bad_bounds(backend, bounds):
    inputs = {"x": sample(1, 8, 300), "weight": sample(8, 4), "bias": sample(8)}
    assert all_nan(*convolve(backend, inputs, sample(1, 8, 300), bounds).values())


@pytest.fixture(params=["torch", "triton", pytest.param("gluon", marks=pytest.mark.gpu)])
def attend(request):
    if request.param == "gluon" and gluon_set_of(this_card()) not in ("sm80", "sm90"):
        pytest.skip("needs one of NVIDIA's Gluon sets")

    def run(inputs):
        if request.param == "gluon" and this_card().has_mma_sync and inputs["kv_buffer"].itemsize == 1:
            pytest.skip("that kernel takes no FP8")
        return fla.mla_decode_fwd(**inputs, return_lse=True, backend=request.param)

    return run


def latent_inputs(lengths, fp8=False, **case):
    inputs = mla.make_inputs(mla.Case(lengths, **case, **NARROW), DTYPE, DEVICE)
    return inputs | ({"kv_buffer": inputs["kv_buffer"].to(torch.float8_e4m3fn)} if fp8 else {})


@pytest.mark.parametrize("fp8", [False, True], ids=["16 bits", "fp8"])
@pytest.mark.parametrize(("heads", "splits"), [(16, None), (16, 1), (4, 3)])
@pytest.mark.parametrize(("length", "spoilt"), [(200, 2), (129, 2), (130, 1), (3, 1)])
def test_nan_in_a_draft_tokens_slot_does_not_reach_the_queries_before_it(attend, fp8, heads, splits, length, spoilt):
    inputs = latent_inputs((length, 70), fp8, queries=3, heads=heads, splits=splits) | {"out": None}
    before = attend(inputs)
    inputs["kv_buffer"][inputs["block_tables"][0, length - 3 + spoilt].item()].fill_(math.nan)
    for found, expected in zip(attend(inputs), before, strict=True):
        assert torch.equal(found[:spoilt], expected[:spoilt]) and torch.equal(found[3:], expected[3:])
        assert all_nan(found[spoilt:3])


@pytest.mark.parametrize("splits", [None, 4])
def test_rows_outside_the_query_bounds_are_zero_in_a_new_output(attend, splits):
    inputs = latent_inputs((70, 300), splits=splits)
    padded = torch.nn.functional.pad(inputs["q"], (0, 0, 0, 0, 1, 3), value=math.nan)
    with new_memory_is_nan():
        out, lse = attend(inputs | {"q": padded, "out": None, "cu_seqlens_q": inputs["cu_seqlens_q"] + 1})
    mla.assert_right(inputs, out[1:3], lse[1:3])
    assert not out[[0, 3, 4, 5]].any() and (lse[[0, 3, 4, 5]] == -math.inf).all()


@pytest.mark.parametrize("splits", [None, 4])
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("bounds", [[0, 8, 0, 8, 0, 8, 0, 8, 8], [-1, *range(1, 9)], [*range(8), 9]], ids=str)
def test_attention_is_nan_with_bad_query_bounds(attend, bounds, heads, splits):
    inputs = latent_inputs((130,) * 8, heads=heads, splits=splits)
    inputs["out"].zero_()
    assert all_nan(*attend(inputs | {"cu_seqlens_q": int32(bounds)}))


@pytest.mark.parametrize(("heads", "splits"), [(16, None), (16, 1), (64, None), (64, 3)])
@pytest.mark.parametrize(
    ("fault", "value"), [("page", -1), ("page", "pages"), ("page", 2**31 - 1), ("length", -1), ("length", 302)]
)
def test_a_bad_page_or_length_gives_nan_to_its_sequence_alone(attend, fault, value, heads, splits):
    inputs = latent_inputs((70, 300, 9), heads=heads, splits=splits) | {"out": None}
    inputs["kv_buffer"].nan_to_num_()  # so that no NaN comes from reading an unused slot
    expected = mla.attention(inputs)[0]
    for key in [0, 150, 299] if fault == "page" else [None]:
        table, lengths = inputs["block_tables"].clamp(max=len(inputs["kv_buffer"]) - 1), inputs["seqused_k"].clone()
        if fault == "page":
            table[1, key] = len(inputs["kv_buffer"]) if value == "pages" else value
        else:
            lengths[1] = value
        out, lse = attend(inputs | {"block_tables": table, "seqused_k": lengths})
        assert all_nan(out[1], lse[1])
        assert relative_error(out[::2], expected[::2]) < 8e-3
