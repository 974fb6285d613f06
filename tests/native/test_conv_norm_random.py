"""Seeded random calls of the convolution and the gated norm against their references, each twice for the same bits."""

import functools
import itertools
import random

import fla_bundle as fla
import pytest
import torch
from support.bfloat16 import allow_16_bits
from support.delta_rule import assert_same_bits
from support.layer_ops import (
    BOUNDS,
    DEVICE,
    assert_matches,
    convolution,
    gated_norm,
    relative_error,
    sample,
    with_gradients,
)
from support.sweep import count_calls

EDGES = [1, 2, 3, 4, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]
LONGEST = 3000 if DEVICE == "cuda" else 40
# The options that a kernel is compiled for come in few sets, since compiling takes most of the time on a GPU.
FILTERS = [  # width, dilation, bias, activation
    (4, 1, False, "silu"),
    (2, 1, True, None),
    (4, 3, True, "silu"),
]
NORMS = [  # channels, bias, activation
    (128, False, "silu"),
    (128, False, "sigmoid"),
    (192, True, "silu"),
    (7, True, "sigmoid"),
    (1000, False, "silu"),
]

pytestmark = pytest.mark.parametrize("seed", range(count_calls(on_gpu=100, on_cpu=24)))


@pytest.fixture(autouse=True)
def bfloat16_without_a_gpu(monkeypatch):
    allow_16_bits(monkeypatch)


@pytest.fixture
def draw(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def any_dtype(draw):
    return draw.choice([torch.bfloat16, torch.bfloat16, torch.float32])


def any_length(draw):
    return draw.choice([draw.choice([n for n in EDGES if n <= LONGEST]), draw.randint(1, LONGEST)])


def activations(draw, batch, channels, tokens, dtype):
    """With the channels last, as models have them, or with the tokens last."""
    if draw.random() < 0.7:
        return sample(batch, tokens, channels, dtype=dtype).mT
    return sample(batch, channels, tokens, dtype=dtype)


def assert_right_and_repeats(ours, reference, inputs, cotangent):
    first = assert_matches(ours, reference, inputs, cotangent)
    assert_same_bits(with_gradients(ours, inputs, cotangent), first)


def test_a_random_convolution(draw):
    (width, dilation, bias, activation), dtype = draw.choice(FILTERS), any_dtype(draw)
    start, channels = draw.choice(["zeros", "state", "packed"]), draw.choice([48, 304, 77])
    batch, lengths = draw.randint(1, 3), [any_length(draw)]
    options, packing = {"activation": activation, "dilation": dilation}, {}
    if start == "packed":
        batch, lengths = 1, lengths + [draw.choice([0, 1, any_length(draw)]) for _ in range(draw.randint(1, 4))]
        draw.shuffle(lengths)
        packing["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    x, cotangent = (activations(draw, batch, channels, sum(lengths), dtype) for _ in range(2))
    inputs = {
        "x": x,
        "weight": sample(channels, width, dtype=dtype),
        "bias": sample(channels, dtype=dtype) if bias else None,
    }
    if start == "state":
        inputs["initial_state"] = sample(batch, channels, (width - 1) * dilation + draw.randint(0, 1), dtype=dtype)
    ours = functools.partial(fla.causal_conv1d_fn, backend="triton", **options, **packing)
    reference = functools.partial(convolution, lengths=lengths if packing else None, **options)
    assert_right_and_repeats(ours, reference, inputs, cotangent)


def test_a_random_update(draw):
    (width, _, has_bias, activation), dtype = draw.choice(FILTERS), any_dtype(draw)
    batch, channels = draw.randint(1, 70 if DEVICE == "cuda" else 3), draw.choice([48, 304, 77])
    length, dense = draw.choice([width - 1, width]), draw.random() < 0.7
    x = sample(batch, draw.choice([1, 1, draw.randint(2, 16)]), channels, dtype=dtype).mT
    start, weight = sample(batch, channels, length, dtype=dtype), sample(channels, width, dtype=dtype)
    bias = sample(channels, dtype=dtype) if has_bias else None

    def step():
        state = sample(*start.shape, dtype=dtype).copy_(start)
        state = state.contiguous() if dense else state
        y = fla.causal_conv1d_update(x, state, weight, bias, activation, backend="triton")
        assert torch.equal(state, torch.cat([start, x], 2)[:, :, -length:])
        return y

    y = step()
    expected = convolution(x.double(), weight.double(), bias.double() if has_bias else None, start.double(), activation)
    assert relative_error(y, expected) < BOUNDS[dtype]
    assert torch.equal(step(), y)


def test_a_random_norm(draw):
    (channels, bias, activation), dtype = draw.choice(NORMS), any_dtype(draw)
    shape = (*draw.choice([(), (1,), (3,)]), any_length(draw), channels)
    inputs = {
        "x": sample(*shape, dtype=dtype).mul_(draw.choice([1e-3, 1, 100])),
        "g": sample(*shape, dtype=dtype).mul_(draw.choice([1, 5])),
        "weight": sample(channels, dtype=dtype),
        "bias": sample(channels, dtype=dtype) if bias else None,
    }
    options = {"activation": activation, "eps": draw.choice([1e-6, 1e-5, 0.5])}
    ours = functools.partial(fla.rms_norm_gated, backend="triton", **options)
    assert_right_and_repeats(ours, functools.partial(gated_norm, **options), inputs, sample(*shape, dtype=dtype))
