import functools
import itertools
import random

import fla_bundle as fla
import pytest
import torch
from support.layer_ops import (
    BOUNDS,
    DEVICE,
    ROUTES,
    assert_matches,
    convolution,
    relative_error,
    sample,
    with_gradients,
)

on_every_route = pytest.mark.parametrize(("backend", "dtype"), ROUTES)
on_both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def make(batch, channels, tokens, width=4, dtype=torch.float32, bias=True, state=0):
    return {
        "x": sample(batch, tokens, channels, dtype=dtype).mT,
        "weight": sample(channels, width, dtype=dtype),
        "bias": sample(channels, dtype=dtype) if bias else None,
        **({"initial_state": sample(batch, channels, state, dtype=dtype)} if state else {}),
    }


def bounds_of(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=DEVICE)


CASES = {
    "as models call it, over several tiles": ((2, 48, 37), {"bias": False}, {"activation": "silu"}),
    "channels that end inside a second block": ((1, 300, 9), {}, {"activation": "swish"}),
    "fewer tokens than taps": ((2, 7, 2), {}, {}),
    "one token after a long state": ((2, 16, 1), {"state": 6}, {"activation": "silu"}),
    "a state and several tiles": ((1, 16, 35), {"state": 3}, {"activation": "silu"}),
    "two taps": ((1, 16, 18), {"width": 2}, {}),
    "dilated, with the longest span": ((1, 16, 21), {"state": 9}, {"activation": "silu", "dilation": 3}),
}


@on_every_route
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_match_the_reference(backend, dtype, case):
    (batch, channels, tokens), parts, options = CASES[case]
    inputs = make(batch, channels, tokens, dtype=dtype, **parts)
    ours = functools.partial(fla.causal_conv1d_fn, backend=backend, **options)
    cotangent = sample(batch, tokens, channels, dtype=dtype).mT
    assert_matches(ours, functools.partial(convolution, **options), inputs, cotangent)


@on_every_route
def test_any_strides_are_read_and_the_output_is_channels_last(backend, dtype):
    inputs = {**make(2, 70, 67, dtype=dtype), "x": sample(2, 70, 67, dtype=dtype)}
    ours = functools.partial(fla.causal_conv1d_fn, backend=backend)
    assert_matches(ours, convolution, inputs, torch.ones((), dtype=dtype, device=DEVICE).expand(2, 70, 67))
    assert ours(**inputs).mT.is_contiguous()


@on_every_route
@pytest.mark.parametrize("seed", range(3))
def test_packed_sequences_are_kept_apart(backend, dtype, seed):
    lengths = [0, 16, *random.Random(seed).choices([0, 1, 1, 2, 3, 4, 13], k=7)]
    inputs = make(1, 20, sum(lengths), dtype=dtype)
    options = {"activation": "silu", "dilation": 2 if seed == 2 else 1}
    if seed == 1:  # ids that recur: only a change matters
        ids = [i % 2 for i, length in enumerate(filter(None, lengths)) for _ in range(length)]
        packing = {"seq_idx": torch.tensor([ids], device=DEVICE)}
    else:
        packing = {"cu_seqlens": bounds_of(lengths, torch.int64 if seed else torch.int32)}
    ours = functools.partial(fla.causal_conv1d_fn, backend=backend, **options, **packing)
    reference = functools.partial(convolution, lengths=lengths, **options)
    assert_matches(ours, reference, inputs, sample(1, sum(lengths), 20, dtype=dtype).mT)


@on_both_backends
def test_a_packed_sequence_has_the_bits_it_has_alone_even_beside_nan(backend):
    inputs = make(1, 16, 24)
    run = functools.partial(fla.causal_conv1d_fn, activation="silu", backend=backend)
    alone = with_gradients(run, {**inputs, "x": inputs["x"][:, :, 5:19]}, torch.ones(1, 16, 14, device=DEVICE))
    inputs["x"][:, :, :5] = inputs["x"][:, :, 19:] = torch.nan
    run = functools.partial(run, cu_seqlens=bounds_of([5, 14, 5]))
    packed = with_gradients(run, inputs, torch.ones(1, 16, 24, device=DEVICE))
    assert torch.equal(packed["output"][:, :, 5:19], alone["output"])
    assert torch.equal(packed["x"][:, :, 5:19], alone["x"])


@on_both_backends
@pytest.mark.parametrize("shape", [(2, 8, 0), (0, 8, 5)])
def test_no_tokens_give_an_empty_output_and_zero_gradients(backend, shape):
    run = functools.partial(fla.causal_conv1d_fn, backend=backend)
    got = with_gradients(run, make(*shape, state=3), torch.ones(shape, device=DEVICE))
    assert got["output"].shape == shape
    assert not any(got[name].any() for name in ("weight", "bias", "initial_state"))


@pytest.mark.parametrize("width", [1, 12])
@pytest.mark.filterwarnings("ignore:.* runs on the torch route")
def test_widths_beyond_the_kernel_run_in_torch(width):
    inputs = make(1, 8, 15, width)
    assert_matches(fla.causal_conv1d_fn, convolution, inputs, sample(1, 8, 15))
    with pytest.raises(ValueError, match=f"backend='triton' needs .* from 1 to 9, got {width - 1}"):
        fla.causal_conv1d_fn(**inputs, backend="triton")


@on_every_route
@pytest.mark.parametrize(("length", "width", "dense"), [(4, 4, True), (4, 4, False), (3, 4, True), (5, 2, False)])
def test_updates_continue_the_convolution(backend, dtype, length, width, dense):
    steps = [1, 1, 3, 0, 6, 17]  # the last is too long for the decode kernel
    x, weight, bias, start = make(2, 140, sum(steps), width, dtype, state=length).values()
    state = sample(2, 140, length, dtype=dtype).copy_(start)
    state = state.contiguous() if dense else state
    outputs, seen = [], start
    for step in x.split(steps, 2):
        outputs.append(fla.causal_conv1d_update(step, state, weight, bias, "silu", backend=backend))
        seen = torch.cat([seen, step], 2)
        assert torch.equal(state, seen[:, :, -length:])
    expected = convolution(x.double(), weight.double(), bias.double(), start.double(), "silu")
    assert relative_error(torch.cat(outputs, 2), expected) < BOUNDS[dtype]


@pytest.mark.gpu
def test_an_update_waits_for_the_one_before():
    """Its kernel starts early, so chain updates of one state with no other kernel between them."""
    x, state, weight = (torch.randn(*shape, device="cuda") for shape in [(8, 4096, 1), (8, 4096, 4), (4096, 4)])

    def chain(state, after_each):
        y = x
        for _ in range(8):
            y = fla.causal_conv1d_update(y, state, weight, None, "silu")
            after_each()
        return y

    expected, graph = chain(state.clone(), torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(state, lambda: None)
    graph.replay()
    assert torch.equal(y, expected)


@on_both_backends
def test_update_takes_one_token_without_its_axis(backend):
    x, weight, bias, state = make(3, 8, 1, state=4).values()
    expected = convolution(x, weight, bias, state)[:, :, 0]
    torch.testing.assert_close(fla.causal_conv1d_update(x[:, :, 0], state, weight, bias, backend=backend), expected)


@on_both_backends
def test_gradients_flow_through_updates_and_their_state(backend):
    def stepwise(x, weight, bias, initial_state):
        state = initial_state.clone()
        steps = [fla.causal_conv1d_update(step, state, weight, bias, backend=backend) for step in x.split(1, 2)]
        return torch.cat(steps, 2)

    assert_matches(stepwise, convolution, make(1, 8, 3, state=4), sample(1, 8, 3))


@on_both_backends
def test_autograd_notices_an_update_of_a_saved_state(backend):
    x, weight, bias, state = make(1, 8, 1, state=4).values()
    loss = (state * torch.ones_like(state, requires_grad=True)).sum()
    fla.causal_conv1d_update(x, state, weight, bias, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_both_backends
def test_compiles_as_one_graph_with_dynamic_shapes(backend):
    def block(x, weight, bias, cu_seqlens):
        return fla.causal_conv1d_fn(x, weight, bias, "silu", cu_seqlens=cu_seqlens, backend=backend)

    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="aot_eager" if DEVICE == "cpu" else "inductor"
    )
    for lengths in [3, 6], [5, 1, 7]:
        ours = functools.partial(compiled, cu_seqlens=bounds_of(lengths))
        reference = functools.partial(convolution, activation="silu", lengths=lengths)
        assert_matches(ours, reference, make(1, 8, sum(lengths)), sample(1, 8, sum(lengths)))


@on_both_backends
def test_a_compiled_update_changes_the_state(backend):
    x, weight, bias, state = make(2, 8, 1, state=4).values()
    expected, expected_state = convolution(x, weight, bias, state), torch.cat([state[:, :, 1:], x], 2)
    compiled = torch.compile(fla.causal_conv1d_update, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, state, weight, bias, backend=backend), expected)
    assert torch.equal(state, expected_state)


def test_custom_ops_are_registered_truthfully():
    from fla_bundle.native.conv import ops

    checks = "test_schema", "test_faketensor"
    x, weight, bias, state = (tensor.clone() for tensor in make(2, 8, 5, state=3).values())
    arguments = x, weight, bias, state, None, None, "test", "silu", 1, "triton"
    torch.library.opcheck(ops.CONVOLVE.custom_op, arguments, test_utils=checks)
    torch.library.opcheck(ops.CONVOLVE.backward_op, (*arguments, x), test_utils=checks)
    torch.library.opcheck(ops.UPDATE.custom_op, (*arguments[:4], *[None] * 8, *arguments[6:]), test_utils=checks)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": zeros(8, 5)}, ValueError, r"x must have shape \[batch, channels, tokens\], got \[8, 5\]"),
        ({"x": zeros(2, 5, 8)}, ValueError, r"weight must have shape \[x's channels, width\] = \[5, width\]"),
        ({"x": zeros(2, 8, 5, dtype=torch.int32)}, ValueError, "x must have dtype torch.bfloat16 or"),
        ({"weight": zeros(8, 1, 4)}, ValueError, r"weight must have shape .*\[8, width\]"),
        ({"weight": None}, ValueError, "weight must be a tensor, got NoneType"),
        ({"weight": torch.zeros(8, 4, device="meta")}, ValueError, "weight must be on x's device, .*, got meta"),
        ({"bias": zeros(7)}, ValueError, r"bias must have shape \[8\], got \[7\]"),
        ({"activation": "gelu"}, ValueError, "activation must be one of None, 'silu', 'swish', got 'gelu'"),
        ({"dilation": 0}, ValueError, "dilation must be an integer of at least 1, got 0"),
        ({"initial_state": zeros(2, 8, 2)}, ValueError, r"initial_state must have shape \[2, 8, 3 or more\]"),
        ({"cu_seqlens": bounds_of([2, 3])}, ValueError, "x must have batch size 1, got 2"),
        ({"cu_seqlens": zeros(3)}, ValueError, "cu_seqlens must have dtype torch.int32 or torch.int64"),
        ({"cu_seqlens": [0, 5]}, ValueError, "cu_seqlens must be a tensor, got list"),
        ({"seq_idx": zeros(2, 4, dtype=torch.int32)}, ValueError, r"seq_idx must have shape \[2, 5\], got \[2, 4\]"),
        ({"seq_idx": zeros(2, 5), "initial_state": zeros(2, 8, 3)}, ValueError, "initial_state and seq_idx"),
        ({"cp_context": "world"}, ValueError, "cp_context must come from build_cp_context, got str"),
        ({"backend": "gluon"}, ValueError, "backend='gluon' does not exist for this op"),
        ({"cu_seqlen": None}, TypeError, "unexpected keyword"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        fla.causal_conv1d_fn(**{**make(2, 8, 5), **change})


@pytest.mark.parametrize(
    ("state", "message"),
    [(zeros(2, 8, 2), r"must have shape \[2, 8, 3 or more\]"), (zeros(1, 8, 4).expand(2, 8, 4), "cannot be expanded")],
)
def test_a_bad_state_is_refused_and_left_alone(state, message):
    with pytest.raises(ValueError, match=message):
        fla.causal_conv1d_update(conv_state=state, **make(2, 8, 1))
    assert not state.any()


@pytest.mark.gpu
def test_model_sizes_are_right_and_repeat_bit_for_bit():
    lengths = [1000, 1, 0, 127, 129, 2840]
    inputs, cotangent = make(1, 8192, sum(lengths), dtype=torch.bfloat16), sample(1, sum(lengths), 8192).mT.bfloat16()
    ours = functools.partial(fla.causal_conv1d_fn, activation="silu", cu_seqlens=bounds_of(lengths), backend="triton")
    assert_matches(ours, functools.partial(convolution, activation="silu", lengths=lengths), inputs, cotangent)
    first, second = (with_gradients(ours, inputs, cotangent) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_two_billion_elements():
    x = torch.randn(1, 2**18 + 64, 8192, dtype=torch.bfloat16, device=DEVICE).mT
    inputs = {"x": x, "weight": sample(8192, 4, dtype=torch.bfloat16)}
    run = functools.partial(fla.causal_conv1d_fn, activation="silu", backend="triton")
    whole = with_gradients(run, inputs, x)
    end = with_gradients(run, {**inputs, "x": x[:, :, -40:]}, x[:, :, -40:])
    assert all(torch.equal(whole[name][:, :, -32:], end[name][:, :, -32:]) for name in ("output", "x"))
