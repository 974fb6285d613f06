"""Inputs for GDN and KDA, and the comparison with the recurrence.

On a GPU every new combination of heads, sizes, dtypes and options compiles the kernels again, so tests start from
`make`'s defaults and change as little of those as they can. Lengths and batch sizes cost nothing.
"""

import functools
import sys
from itertools import accumulate

import fla_bundle
import pytest
import torch
import torch.nn.functional as F
from fla_bundle.native.delta_rule import upstream_route

from support import pins
from support.reference import recurrence, relative_error

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPE = torch.bfloat16 if GPU else torch.float32
HEADS, SIZES = ((2, 4), (128, 128)) if GPU else ((1, 2), (32, 32))
# A_log's gradient is one sum for each head. With few heads they all cancel now and then, and hide the error's scale.
MANY_HEADS = (4, 16) if GPU else HEADS

CHUNK = {"gdn": fla_bundle.chunk_gated_delta_rule, "kda": fla_bundle.chunk_kda}
RECURRENT = {"gdn": fla_bundle.fused_recurrent_gated_delta_rule, "kda": fla_bundle.fused_recurrent_kda}
UPDATE = {"gdn": fla_bundle.gated_delta_rule_update, "kda": fla_bundle.kda_update}
FORMS = {"chunk": CHUNK, "recurrent": RECURRENT}
DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")
TOKENS = DIFFERENTIABLE[:5]

both_kinds = pytest.mark.parametrize("kind", ["gdn", "kda"])
both_forms = pytest.mark.parametrize("form", FORMS)
our_routes = pytest.mark.parametrize("backend", ["triton", "torch"])
all_routes = pytest.mark.parametrize("backend", ["triton", "torch", "upstream"])


def make(kind, lengths, *, batch=1, heads=None, sizes=SIZES, dtype=DTYPE, seed=0, **options):
    """Keyword arguments for an op. `lengths` is a number, or a list for packed sequences.

    The gate is weak, so that a mistake in an early chunk still shows at the end.
    """
    generator = torch.Generator(DEVICE).manual_seed(seed)
    heads = heads or (MANY_HEADS if options.get("use_gate_in_kernel") else HEADS)

    def normal(*shape, dtype=torch.float32):
        return torch.randn(*shape, generator=generator, device=DEVICE).to(dtype)

    (H, HV), (K, V), packed = heads, sizes, isinstance(lengths, list)
    T, N = (sum(lengths), len(lengths)) if packed else (lengths, batch)
    channels = [K] if kind == "kda" else []
    x = {
        "q": normal(batch, T, H, K, dtype=dtype),
        "k": normal(batch, T, H, K, dtype=dtype),
        "v": normal(batch, T, HV, V, dtype=dtype),
        "g": normal(batch, T, HV, *channels) - 4,
        "beta": normal(batch, T, HV, dtype=dtype),
        "initial_state": normal(N, HV, *((V, K) if options.get("state_v_first") else (K, V))),
        "use_qk_l2norm_in_kernel": True,
        "output_final_state": True,
        **options,
    }
    if packed:
        x["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    if not x["use_qk_l2norm_in_kernel"]:
        x["k"] = (F.normalize(x["k"].float(), dim=-1) * normal(batch, T, H, 1).sigmoid() * 1.4).to(dtype)
    if x.get("use_gate_in_kernel"):
        x.setdefault("A_log", normal(HV) / 4)
        x.setdefault("dt_bias", normal(HV, *channels).flatten() / 2)
    else:
        x["g"] = -F.softplus(x["g"])
    if not x.get("use_beta_sigmoid_in_kernel"):
        x["beta"] = x["beta"].sigmoid()
    return x


FUSED = {
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
    "allow_neg_eigval": True,
    "state_v_first": True,
}
BARE = {"use_qk_l2norm_in_kernel": False, "initial_state": None, "output_final_state": False, "scale": 0.3}
BOUNDED = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "safe_gate": True, "lower_bound": -5.0}


def tokens(x, index, **changes):
    """The same call on some of the tokens."""
    return {**x, **{name: x[name][:, index] for name in TOKENS}, **changes}


def bound_for(dtype):
    return 8e-3 if dtype.itemsize == 2 else 2e-3 if GPU else 1e-4


class _Index(int):
    """A loop index in the interpreter, with the `.to` that upstream's kernels call on it."""

    def to(self, dtype):
        return self


@pytest.fixture(autouse=True)
def pinned_upstream(request, monkeypatch):
    """Upstream never autotunes, and where there is no GPU a test that names it runs it in the interpreter."""
    if not GPU and "backend" in request.fixturenames and request.getfixturevalue("backend") == "upstream":
        monkeypatch.setattr(upstream_route, "DEVICES", ("interpreter",))
        prefix = fla_bundle.ops.__name__
        for name, module in list(sys.modules.items()):
            if name.startswith((f"{prefix}.common.chunk", f"{prefix}.kda.chunk", f"{prefix}.gated_delta_rule.chunk")):
                monkeypatch.setitem(vars(module), "range", lambda *args: map(_Index, range(*args)))
    with pins.pinned():
        yield


def on(backend, op):
    """`op` on one route."""
    return functools.partial(op, backend=backend)


def exact(output_final_state=False, return_intermediate_states=False, chunk_size=64, **x):
    """The recurrence, with the ops' arguments and results."""
    for name in ("safe_gate", "time_split"):
        x.pop(name, None)
    o, final, *states = recurrence(**x, states_every=chunk_size if return_intermediate_states else None)
    return o, final if output_final_state else None, *states


def results(op, x, gradients=False, sources=("o", "final_state"), gradient_size=1):
    """The op's results by name, and the gradients of a fixed random function of its `sources`."""
    names = [name for name in (*DIFFERENTIABLE, "gk", "gv") if gradients and x.get(name) is not None]
    leaves = {name: (x[name].double() if op is exact else x[name]).detach().requires_grad_() for name in names}
    returned = zip(("o", "final_state", "states"), op(**{**x, **leaves}), strict=False)
    found = {name: tensor for name, tensor in returned if tensor is not None}
    if gradients:
        generator = torch.Generator(DEVICE).manual_seed(1)
        outputs = [found[name] for name in sources if name in found]
        seeds = [torch.randn(y.shape, generator=generator, device=DEVICE) * gradient_size for y in outputs]
        if x["v"].dtype == torch.float16:  # so that the op and the recurrence get the same numbers
            seeds = [seed.half() for seed in seeds]
        seeds = [seed.bfloat16().to(y.dtype) for seed, y in zip(seeds, outputs, strict=True)]
        slopes = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
        found.update({f"d_{name}": slope for name, slope in zip(names, slopes, strict=True)})
        # A collective such as all_reduce treats a parameter's gradient as one dense block.
        assert all(found[name].is_contiguous() for name in ("d_A_log", "d_dt_bias") if name in found)
    return {name: tensor.detach() for name, tensor in found.items()}


def assert_close(actual, expected, bound, vanishing=()):
    """`vanishing` names gradients that are all but zero: their error is measured against d_beta's size."""
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    for name in set(vanishing) & expected.keys():
        size = max(expected[name].norm(), expected["d_beta"].norm())
        errors[name] = float((actual[name] - expected[name]).norm() / size)
    assert all(error <= bound for error in errors.values()), {name: f"{e:.1e}" for name, e in errors.items()}


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert not [name for name in first if not torch.equal(first[name], second[name])]


def check(op, x, gradients=False, bound=None, vanishing=(), **keywords):
    """Asserts that `op` agrees with the recurrence, and returns its results."""
    actual = results(op, x, gradients, **keywords)
    assert actual["o"].dtype == x["v"].dtype
    assert actual.get("final_state", actual["o"].float()).dtype == torch.float32
    assert_close(actual, results(exact, x, gradients, **keywords), bound or bound_for(x["v"].dtype), vanishing)
    return actual


def among_nans(tensor):
    """An equal tensor with NaN next to every row, in a buffer that keeps 16-byte alignment where the tensor has it."""
    padded = F.pad(tensor, (16, 16, 1, 1) if tensor.ndim > 1 else (16, 16), value=torch.nan)
    return padded[..., 1:-1, 16:-16] if tensor.ndim > 1 else padded[16:-16]
