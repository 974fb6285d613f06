import functools

import fla_bundle as fla
import pytest
import torch
from support.layer_ops import DEVICE, ROUTES, assert_matches, gated_norm, sample, with_gradients

on_every_route = pytest.mark.parametrize(("backend", "dtype"), ROUTES)
on_both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def make(*shape, dtype=torch.float32, bias=False):
    torch.manual_seed(0)
    return {
        "x": sample(*shape, dtype=dtype),
        "g": sample(*shape, dtype=dtype),
        "weight": sample(shape[-1], dtype=dtype),
        "bias": sample(shape[-1], dtype=dtype) if bias else None,
    }


CASES = {
    "Qwen's rows": ((37, 128), False, {}),
    "Kimi's heads": ((2, 5, 3, 128), False, {"activation": "sigmoid", "eps": 1e-5}),
    "OLMo's width, which is no power of two": ((11, 192), False, {"activation": "swish"}),
    "an odd width, a bias and no eps": ((5, 7), True, {"eps": 0}),
    "a large eps": ((16,), True, {"eps": 0.5}),
    "more tiles than programs in the interpreter": ((131, 1000), True, {}),
    "the widest row": ((2, 8192), False, {}),
}


@on_every_route
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_match_the_reference(backend, dtype, case):
    shape, bias, options = CASES[case]
    ours = functools.partial(fla.rms_norm_gated, backend=backend, **options)
    inputs = make(*shape, dtype=dtype, bias=bias)
    assert_matches(ours, functools.partial(gated_norm, **options), inputs, sample(*shape, dtype=dtype))


@on_every_route
def test_any_strides_a_float32_weight_and_extreme_gates(backend, dtype):
    inputs = {"x": sample(24, 6, dtype=dtype).mT, "g": sample(6, 24, dtype=dtype), "weight": sample(48)[::2]}
    inputs["g"][0, :2] = torch.tensor([-1000, 1000])
    cotangent = torch.ones((), dtype=dtype, device=DEVICE).expand(6, 24)
    assert_matches(functools.partial(fla.rms_norm_gated, backend=backend), gated_norm, inputs, cotangent)


@on_both_backends
def test_no_rows_give_an_empty_output_and_a_zero_gradient(backend):
    run = functools.partial(fla.rms_norm_gated, backend=backend)
    got = with_gradients(run, make(2, 0, 16), torch.ones(2, 0, 16, device=DEVICE))
    assert got["output"].shape == (2, 0, 16)
    assert not got["weight"].any()


@pytest.mark.filterwarnings("ignore:.* runs on the torch route")
def test_wider_rows_run_in_torch():
    inputs = make(2, 8200)
    assert_matches(fla.rms_norm_gated, gated_norm, inputs, sample(2, 8200))
    with pytest.raises(ValueError, match="backend='triton' needs at most 8192 channels, got 8200"):
        fla.rms_norm_gated(**inputs, backend="triton")


@on_both_backends
def test_compiles_as_one_graph_with_dynamic_shapes(backend):
    compiled = torch.compile(fla.rms_norm_gated, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 3, 9:
        inputs = make(2, rows, 16, bias=True)
        assert_matches(functools.partial(compiled, backend=backend), gated_norm, inputs, sample(2, rows, 16))


def test_custom_ops_are_registered_truthfully():
    from fla_bundle.native.norm import ops

    checks = "test_schema", "test_faketensor"
    inputs = *(tensor.clone() for tensor in make(5, 16, bias=True).values()), "silu", 1e-6, "triton", "test"
    torch.library.opcheck(ops.NORM.custom_op, inputs, test_utils=checks)
    torch.library.opcheck(ops.NORM.backward_op, (*inputs, inputs[0]), test_utils=checks)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"g": None}, ValueError, "g must be a tensor, got NoneType"),
        ({"g": torch.zeros(3, 8, device=DEVICE)}, ValueError, r"g must have shape \[4, 8\], got \[3, 8\]"),
        ({"x": torch.zeros(4, 0, device=DEVICE)}, ValueError, "at least one channel"),
        ({"weight": torch.zeros(4, device=DEVICE)}, ValueError, r"weight must have shape \[8\], got \[4\]"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias must be on x's device, .*, got meta"),
        ({"activation": "relu"}, ValueError, "activation must be one of 'silu', 'swish', 'sigmoid', got 'relu'"),
        ({"eps": float("nan")}, ValueError, "eps must be a number of at least 0, got nan"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        fla.rms_norm_gated(**{**make(4, 8), **change})


@pytest.mark.gpu
def test_model_sizes_are_right_and_repeat_bit_for_bit():
    inputs, cotangent = make(4099, 32, 128, dtype=torch.bfloat16), sample(4099, 32, 128, dtype=torch.bfloat16)
    ours = functools.partial(fla.rms_norm_gated, backend="triton")
    assert_matches(ours, gated_norm, inputs, cotangent)
    first, second = (with_gradients(ours, inputs, cotangent) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_two_billion_elements():
    x = torch.randn(2**24 + 64, 128, dtype=torch.bfloat16, device=DEVICE)
    inputs = {"x": x, "g": x, "weight": sample(128, dtype=torch.bfloat16)}
    run = functools.partial(fla.rms_norm_gated, backend="triton")
    whole = with_gradients(run, inputs, x)
    end = with_gradients(run, {**inputs, "x": x[-32:], "g": x[-32:]}, x[-32:])
    assert all(torch.equal(whole[name][-32:], end[name]) for name in ("output", "x", "g"))
