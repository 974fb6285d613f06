"""Seeded random calls against the recurrence, each made twice for the same bits."""

import random

import pytest
import torch
from support.cards import this_card
from support.delta_rule import (
    BARE,
    BOUNDED,
    CHUNK,
    FORMS,
    FUSED,
    GPU,
    assert_same_bits,
    check,
    exact,
    make,
    on,
    results,
)
from support.kernel_sets import GLUON_SETS, RANKS, SETS, gluon_set_of, kernel_set, on_set
from support.real_data import correlated, cycled, scaled, with_runs, with_typical_cosine, zero_padded
from support.sweep import count_calls

EDGES = [0, 1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129]
# What a GPU draws from, since each entry compiles the kernels again. The flag says whether the sequences are packed.
COMPILED = [({}, False), ({}, True), (FUSED, True), (BARE, False), ({"dtype": torch.float16}, False)]


def any_options(draw, kind):
    options = {name: draw.random() < 0.5 for name in (*FUSED, "use_qk_l2norm_in_kernel", "output_final_state")}
    options["allow_neg_eigval"] &= options["use_beta_sigmoid_in_kernel"]
    if kind == "kda" and options["use_gate_in_kernel"]:
        options["lower_bound"] = draw.choice([None, -5.0, -20.0])
    options.update({name: None for name in ("initial_state", "dt_bias") if draw.random() < 0.3})
    heads = draw.choice([(1, 1), (1, 2), (1, 3), (2, 2)])
    return {**options, "heads": heads, "sizes": (draw.randint(4, 40), draw.randint(4, 40))}


def random_call(seed):
    """The op, its arguments, and whether to check gradients. The interpreter is slow, so it gets every fifth call."""
    draw = random.Random(seed)
    kind, form = draw.choice(["gdn", "kda"]), draw.choice(["chunk", "chunk", "chunk", "recurrent"])
    backend = "triton" if GPU or seed % 5 == 0 else "torch"
    if GPU:
        options, packed = draw.choice(COMPILED + [(BOUNDED, False)] * (kind == "kda" and form == "chunk"))
    else:
        options, packed = any_options(draw, kind), draw.random() < 0.5
    most, longest = (5, draw.choice([200, 200, 700])) if GPU else (3, 130) if backend == "torch" else (2, 66)
    longest = longest if form == "chunk" else 9
    lengths = [
        min(longest, draw.choice([*EDGES, *draw.sample(range(longest), 8)])) for _ in range(draw.randint(1, most))
    ]
    lengths[0] = max(lengths[0], 8)  # an error by norm needs a few numbers to be steady
    if packed:
        draw.shuffle(lengths)
    x = make(kind, lengths if packed else lengths[0], batch=1 if packed else len(lengths), seed=seed, **options)
    strength = draw.choice([-3, 0, 0, 3])
    x["g"] = x["g"] + strength if x.get("use_gate_in_kernel") else x["g"] * 3.0**strength
    if form == "chunk":
        x["time_split"] = draw.random() < 0.7
    if draw.random() < 0.3:
        x.update({name: torch.cat([x[name], x[name] * torch.nan], 2)[:, :, : x[name].shape[2]] for name in "qkv"})
    return on(backend, FORMS[form][kind]), x, form == "chunk" and draw.random() < 0.6


@pytest.mark.parametrize("seed", range(count_calls(on_gpu=100, on_cpu=60)))
def test_a_random_call(seed):
    op, x, gradients = random_call(seed)
    first = check(op, x, gradients)
    if GPU or op.keywords["backend"] == "torch":  # the interpreter runs one program at a time, so it has no races
        assert_same_bits(results(op, x, gradients), first)


@pytest.mark.skipif(gluon_set_of(this_card()) not in ("sm80", "sm90"), reason="needs a Gluon set")
@pytest.mark.parametrize("seed", range(count_calls(on_gpu=50, on_cpu=1)))
def test_a_random_call_on_the_gluon_route(seed):
    draw = random.Random(seed)
    kind, lengths = draw.choice(list(CHUNK)), [draw.choice([*EDGES, draw.randrange(400)]) for _ in range(5)]
    lengths[0] = max(lengths[0], 8)
    # On Hopper, three sequences take the staged scan with 16 value heads, and the fused one with 24.
    heads, batch = (16, 16) if kind == "kda" else draw.choice([(4, 16), (12, 24), (12, 24)]), 1 if seed % 2 else 3
    x = make(
        kind, lengths if seed % 2 else lengths[0], batch=batch, heads=heads, seed=seed, **(FUSED if seed % 2 else {})
    )
    strength = draw.choice([-3, 0, 3, 5])
    x["g"] = x["g"] + strength if seed % 2 else x["g"] * 3.0**strength
    op = on("gluon", CHUNK[kind])
    assert_same_bits(check(op, x, gradients=True), results(op, x, gradients=True))


SCALED = ["q", "k", "v", "beta", "d_o"]
# How each structure is drawn, and its bounds on the error with beta up to 1 and up to 2.
STRUCTURES = {
    "random": (lambda x, draw: x, 8e-3, 2e-2),
    "zero padding": (lambda x, draw: zero_padded(x, draw.choice([0, 80]), draw.randint(1, 100)), 8e-3, 2e-2),
    "runs": (lambda x, draw: with_runs(x, draw.choice([2, 9, 70, 150])), 4e-2, 0.2),
    "cycles": (lambda x, draw: with_typical_cosine(cycled(x, draw.randint(2, 7))), 4e-2, 0.2),
    "correlated": (lambda x, draw: correlated(x, draw.choice([0.5, 0.9, 0.99])), 0.1, 0.2),
}


def real_call(draw, kind, name):
    """The arguments, the sizes of the scaled ones, and the bound. It is long enough to be split."""
    is_gluon, is_shared = name in GLUON_SETS, "context parallel" in name
    dtype = draw.choice([torch.bfloat16, torch.float16])
    length = draw.randint(193, 700 if GPU else 230)
    lengths = length + -length % RANKS if is_shared else draw.choice([length, [draw.choice(EDGES[:5]), length]])
    shape = {"heads": (2, 2) if GPU else (1, 1), "sizes": (128, 128) if GPU or is_gluon else (64, 64)}
    x = make(kind, lengths, dtype=dtype, seed=draw.getrandbits(32), output_final_state=not is_shared, **shape)
    x["initial_state"] = None
    structure, *bounds = STRUCTURES[draw.choice(list(STRUCTURES))]
    most_beta = draw.choice([1, 2])
    x = structure(x, draw)
    x["beta"] = (most_beta * x["beta"].float() ** draw.choice([1, 0.02])).clamp(max=1.99).to(dtype)
    x["g"] *= 3.0 ** draw.choice([-3, 0, 3])
    chosen = draw.sample(SCALED, draw.randrange(3))  # Two of them share the range.
    sizes = {each: 10 ** (draw.uniform(-7, 0 if each == "beta" else 4) / len(chosen)) for each in chosen}
    return scaled(x, **{each: sizes[each] for each in sizes if each in x}), sizes, bounds[most_beta - 1]


@pytest.mark.parametrize(
    "seed",
    [on_set(SETS[seed % len(SETS)][1], seed) for seed in range(count_calls(on_gpu=25 * len(SETS), on_cpu=len(SETS)))],
)
def test_a_random_call_in_16_bits_with_the_structure_and_range_of_real_data(seed):
    kind, name = SETS[seed % len(SETS)]
    x, sizes, bound = real_call(random.Random(seed), kind, name)
    keywords = {"gradients": True, "sources": ["o"], "gradient_size": sizes.get("d_o", 1)}
    with kernel_set(kind, name) as op:
        actual = results(op, x, **keywords)
    expected, errors = results(exact, x, **keywords), {}
    # float16 has no number between 0 and 2⁻²⁴, so beside the relative error a result may be off by four of those.
    step = 2**-24 * max(1, sizes.get("v", 1)) if x["v"].dtype == torch.float16 else 0
    for result, value in actual.items():
        if expected[result].to(value.dtype).isfinite().all():
            beyond_steps = (value - expected[result]).norm() - 4 * step * value.numel() ** 0.5
            errors[result] = float(beyond_steps / expected[result].norm().clamp(min=1e-300))
    assert errors and all(error <= bound for error in errors.values()), {k: f"{e:.1e}" for k, e in errors.items()}
