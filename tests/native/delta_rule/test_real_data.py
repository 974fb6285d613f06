"""GDN and KDA in 16 bits, on every set of kernels, with the inputs that random normal numbers never resemble.

The interpreter is slow, so without a GPU the sequences are shorter and each fault is tried at its worst alone.
"""

import functools

import pytest
import torch
from support.delta_rule import CHUNK, GPU, assert_close, both_kinds, exact, make, results
from support.kernel_sets import EVERY_SET, GLUON_SETS, SETS, kernel_set, launches, on_set
from support.real_data import correlated, cycled, filled, scaled, with_runs, with_typical_cosine, zero_padded

every_set = pytest.mark.parametrize(("kind", "name"), EVERY_SET)
_ON_THE_CPU = [(kind, name) for kind, name in SETS if name in ("portable", "split", "gluon")]
_SUMMARISING = {
    "split",
    "mma.sync split",
    *(name for _, name in SETS if GPU and ("split" in name or "parallel" in name)),
}
float16_sets = every_set if GPU else pytest.mark.parametrize(("kind", "name"), [on_set(s[1], *s) for s in _ON_THE_CPU])
_UNSPLIT = [on_set(name, kind, name) for kind, name in SETS if name in ("portable", "mma.sync", "gluon")]
unsplit_sets = every_set if GPU else pytest.mark.parametrize(("kind", "name"), _UNSPLIT)


def worst_first(names, cases):
    return pytest.mark.parametrize(names, cases if GPU else cases[:1])


def options_of(name):
    size = 128 if GPU or name in GLUON_SETS else 64
    return {"sizes": (size, size), "output_final_state": "context parallel" not in name}


def make_stateless(kind, length, **options):
    return make(kind, length if GPU else 256, heads=(2, 2) if GPU else (1, 1), initial_state=None, **options)


def inputs(kind, name, length, dtype=torch.bfloat16):
    return make_stateless(kind, length, dtype=dtype, **options_of(name))


@functools.lru_cache(maxsize=4)
def one_token_repeated(kind, beta, gate, length, **options):
    """The call and its exact results. The sets share them, as the recurrence takes seconds."""
    x = filled(with_typical_cosine(cycled(make_stateless(kind, length, dtype=torch.bfloat16, **options), 1)), g=gate)
    x["beta"] = torch.full_like(x["g"] if kind == "gdn" else x["g"][..., 0], beta)
    return x, results(exact, x)


def compare(kind, name, x, bound, gradients=False, **keywords):
    with kernel_set(kind, name) as op:
        actual = results(op, x, gradients, **keywords)
    assert_close(actual, results(exact, x, gradients, **keywords), bound)


@every_set
@worst_first(
    ("beta", "gate", "length", "bound"),
    [
        (1.984, 0, 2048, 0.2),
        (1.875, 0, 2048, 0.2),
        (1.953, -0.01, 2048, 0.2),
        (1.997, 0, 2048, 0.5),
        (1.984, 0, 16384, 0.2),
        (1.997, 0, 16384, 0.5),
        (0.996, 0, 16384, 8e-3),
        (0.5, 0, 16384, 8e-3),
    ],
)
def test_one_token_repeated(kind, name, beta, gate, length, bound):
    x, expected = one_token_repeated(kind, beta, gate, length, **options_of(name))
    with kernel_set(kind, name) as op:
        actual = results(op, x)
    assert_close(actual, expected, bound)


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("batch", [1, 9])
def test_the_batch_size_does_not_decide_whether_a_repeated_token_is_right(kind, batch):
    x = filled(cycled(make(kind, 2048, batch=batch, heads=(2, 8), initial_state=None), 1), beta=1.953, g=-0.01)
    with launches() as ran:
        actual = results(CHUNK[kind], x)
    assert ("chain" in ran) == (batch == 1)
    assert_close(actual, results(exact, x), 0.2)


@every_set
@worst_first(("beta", "bound"), [(0.996, 4e-2), (1.98, 0.2)])
def test_one_key_with_random_values(kind, name, beta, bound):
    compare(kind, name, filled(cycled(inputs(kind, name, 1024), 1, ["k"]), beta=beta, g=-3e-5), bound)


@every_set
@worst_first(("cosine", "bound"), [(0.99, 0.1), (0.9, 2e-2)])
def test_the_gates_gradient_with_correlated_keys(kind, name, cosine, bound):
    x = filled(correlated(inputs(kind, name, 512), cosine), beta=0.9, g=-0.01)
    with kernel_set(kind, name) as op:
        actual = results(op, x, gradients=True, sources=["o"])
    assert_close({"d_g": actual["d_g"]}, {"d_g": results(exact, x, gradients=True, sources=["o"])["d_g"]}, bound)


@pytest.mark.gluon_model
@pytest.mark.parametrize(("kind", "values", "bound"), [("gdn", 128, 1.2e-2), ("gdn", 64, 1.2e-2), ("kda", 128, 4e-2)])
def test_betas_gradient_after_a_fused_scan_on_runs_of_one_token(kind, values, bound):
    """Each has its own kernel for the gradients. From the keys' gradient alone, the CPU's inputs miss these bounds."""
    x = make(kind, [0, 687], heads=(2, 2), sizes=(128, values), dtype=torch.bfloat16, seed=2)
    x["initial_state"] = None
    x = with_runs(with_typical_cosine(x) if GPU else x, 70)  # A GPU draws other numbers.
    x["g"] /= 27
    with kernel_set(kind, "gluon") as op:
        actual = results(op, x, gradients=True, sources=["o"])
    expected = results(exact, x, gradients=True, sources=["o"])
    assert_close({"d_beta": actual["d_beta"]}, {"d_beta": expected["d_beta"]}, bound)


@every_set
@worst_first("factor", [1e-7, 1e-6, 1e-5])
def test_a_tiny_beta(kind, name, factor):
    compare(kind, name, scaled(inputs(kind, name, 512), beta=factor), 8e-3, gradients=True)


@pytest.mark.parametrize("name", [on_set(name, name) for kind, name in SETS if kind == "gdn" and name in _SUMMARISING])
@worst_first("factor", [1e-6, 1e-5])
def test_a_tiny_beta_in_float16_keeps_its_digits_in_a_summary(name, factor):
    x = scaled(inputs("gdn", name, 512, torch.float16), beta=factor)
    with kernel_set("gdn", name) as op:
        actual = results(op, x, gradients=True, sources=["o"])
    assert_close({"d_g": actual["d_g"]}, {"d_g": results(exact, x, gradients=True, sources=["o"])["d_g"]}, 8e-3)


@unsplit_sets
@worst_first("beta", [4e-6, 2e-7])
def test_a_tiny_beta_in_float16_on_runs_of_one_token(kind, name, beta):
    """The outputs are subnormal, so the error is counted in float16's smallest steps."""
    x = with_runs(with_typical_cosine(inputs(kind, name, 256, torch.float16)), 150)
    x = filled(x, beta=beta) | {"g": x["g"] / 27}
    with kernel_set(kind, name) as op:
        actual = results(op, x)["o"]
    assert (actual - results(exact, x)["o"]).square().mean().sqrt() <= 4 * 2**-24


@float16_sets
@pytest.mark.parametrize(("length", "slope"), [(30, 0.01), (0.01, 256)])
def test_float16_gradients_do_not_depend_on_the_length_of_q_and_k(kind, name, length, slope):
    x = scaled(inputs(kind, name, 512, torch.float16), q=length, k=length)
    compare(kind, name, x, 8e-3, gradients=True, sources=["o"], gradient_size=slope)


@float16_sets
def test_float16_with_zero_padding_and_a_zero_key_with_a_large_value(kind, name):
    x = inputs(kind, name, 512, torch.float16)
    x = zero_padded(x, x["q"].shape[1] - 30, 30)
    x["k"][:, 40], x["v"][:, 40, :, 3] = 0, 140
    compare(kind, name, x, 8e-3, gradients=True, sources=["o"], gradient_size=0.25)
