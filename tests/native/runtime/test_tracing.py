"""A traced program gives what its function would, or misses."""

import random

import pytest
import torch
from fla_bundle.native.runtime.tracing import MISS, Trace, observed, real, trace_of, untraced


def program_of(function, *tensors):
    trace = Trace()
    return trace.program(function(*trace.inputs(tensors)), lambda given: function(*given))


def sizes(x, y):
    (a, b), c = x.shape, y.shape[0]
    bits = x.stride(0) | 16
    tile = 16 if a * b < 100 else 64
    return (a + tile - 1) // tile, max(a, c) % 7, min(b, 5) * -c, bits & -bits, 1 << (c - 1).bit_length(), a == c, 9 - a


def test_random_shapes_get_the_functions_result_from_few_programs():
    draw, programs = random.Random(0), []
    for _ in range(500):
        tensors = torch.empty(draw.randint(1, 30), draw.randint(1, 30)), torch.empty(draw.randint(1, 30))
        results = [result for program in programs if (result := program(tensors)) is not MISS]
        assert results in ([], [sizes(*tensors)])
        if not results:
            programs.append(program_of(sizes, *tensors))
    assert 4 < len(programs) <= 16


def test_int_fixes_a_size_and_a_cache_cannot_keep_one():
    program = program_of(lambda x: int(x.shape[0]) ** 0.5, torch.empty(4))
    assert (program([torch.empty(4)]), program([torch.empty(9)])) == (2, MISS)
    with pytest.raises(TypeError, match="unhashable"):
        program_of(lambda x: {x.shape[0]: 1}, torch.empty(4))


def test_another_device_or_number_of_axes_misses():
    program = program_of(lambda x: x.new_zeros(x.shape), torch.empty(4))
    assert program([torch.empty(7)]).tolist() == [0] * 7
    assert program([torch.empty(4, device="meta")]) is program([torch.empty(4, 1)]) is MISS


def test_methods_and_untraced_calls_run_each_time_and_in_order():
    def step(x):
        total = x.mT.contiguous().sum(0)
        untraced(torch.Tensor.zero_, x)
        return total[1:], x.sum(0)

    program, x = program_of(step, torch.ones(3, 2)), torch.ones(4, 5)
    assert [result.tolist() for result in program([x])] == [[5] * 3, [0] * 5]


def test_what_is_observed_is_guarded():
    mode = ["fast"]
    program = program_of(lambda x: observed(lambda _: mode[0], x), torch.empty(1))
    assert program([torch.empty(1)]) == "fast"
    mode[0] = "slow"
    assert program([torch.empty(1)]) is MISS


def test_a_miss_comes_before_any_effect():
    def step(x):
        untraced(torch.Tensor.add_, x, 1)
        return x.shape[0] > 3

    x = torch.zeros(2)
    assert program_of(step, torch.zeros(4))([x]) is MISS and not x.any()


def test_a_tensor_from_elsewhere_is_refused():
    with pytest.raises(AssertionError, match="was not given"):
        program_of(lambda x: x.add(torch.ones(1)), torch.empty(1))


def test_a_guard_that_would_come_after_a_write_keeps_the_function():
    def count_up(x):
        if trace := trace_of(x):
            trace.launch(f"{x.name}.add_(1)")
        real(x).add_(1)
        is_whole = x.nonzero().shape[0] == 4
        return trace.seal() if trace else is_whole

    program, x = program_of(count_up, torch.zeros(4)), torch.arange(-1.0, 3)
    assert program([x]) is False and x.tolist() == [0, 1, 2, 3]
