"""The updates on a server's pools: prompts, decode steps and drafts in one call."""

import fla_bundle as fla
import pytest
import torch
from fla_bundle.native.delta_rule.chunk import plan
from support.bfloat16 import allow_16_bits
from support.delta_rule import (
    DEVICE,
    DTYPE,
    FUSED,
    GPU,
    TOKENS,
    UPDATE,
    both_kinds,
    bound_for,
    exact,
    make,
    our_routes,
    tokens,
)
from support.kernel_sets import SETS, STAGED_PLAN, choices_of, kernels_of, launches, on_set, use_gluon
from support.layer_ops import convolution
from support.reference import relative_error
from support.server import Server
from support.sweep import count_calls

EVENTS = {"prefix reused", "prompt continued", "decode", "draft accepted", "draft accepted in part", "finished"}


def indices(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("seed", range(count_calls(on_gpu=24, on_cpu=10)))
def test_a_server_gives_each_request_what_it_would_get_alone(seed):
    """The interpreter is slow, so it gets the first two seeds."""
    backend = "auto" if GPU or seed < 2 else "torch"
    server = Server(seed, ["gdn", "kda"][seed % 2], backend, torch.bfloat16 if seed % 6 >= 4 else torch.float32)
    with launches() as ran:
        server.serve(requests=4)
        while server.events != EVENTS:
            server.serve(requests=2)
    assert backend == "torch" or (
        any("scan" in name for name in ran) and {"decode_kernel", "conv_forward_kernel"} <= set(ran)
    )


def for_update(x):
    return {name: value for name, value in x.items() if name not in ("initial_state", "output_final_state")}


@pytest.mark.parametrize(("kind", "name"), [on_set(name, kind, name) for kind, name in SETS if "parallel" not in name])
def test_each_kernel_set_reads_and_writes_the_pool_and_leaves_checkpoints(kind, name, monkeypatch):
    arch = "sm80" if "mma.sync" in name else "sm90" if "gluon" in name else None
    use_gluon(monkeypatch, arch) if arch else allow_16_bits(monkeypatch)
    lengths, offsets, starts = [1, 200, 0, 64, 17], [0, 128, 0, 64, 0], [0, 1, 201, 201, 265]
    v_first, dtype = "split" in name, torch.bfloat16 if "split" in name or name == "gluon" else torch.float32
    sizes = (128, 128) if arch or GPU else (64, 64)
    x = make(kind, lengths, heads=(1, 1), sizes=sizes, dtype=torch.bfloat16, state_v_first=v_first)
    pool = torch.cat([x["initial_state"]] * 3).to(dtype)
    before, fresh = pool.clone(), [False, False, False, True, False]
    rows = {"final_state_indices": indices(5, 1, 7, 8, 9), "checkpoint_indices": indices(10, 11, 12, 13, 14)}
    rows |= {"has_initial_state": ~indices(*fresh, dtype=torch.bool), "checkpoint_offsets": indices(*offsets)}
    with plan.override(**choices_of(name) or STAGED_PLAN), launches() as ran:
        o = UPDATE[kind](
            **for_update(x),
            state=pool,
            state_indices=indices(0, 1, 2, 3, 4),
            **rows,
            backend="gluon" if arch else "triton",
        )
    assert kernels_of(kind, name)[0] in ran and ("chain" in ran) == ("split" in name)
    for n, final_row in (0, 5), (1, 1), (3, 8), (4, 9):
        alone = {"initial_state": before[n : n + 1].float() * (not fresh[n]), "cu_seqlens": None}
        own = slice(starts[n], starts[n] + lengths[n])
        expected, final = exact(**tokens(x, own, **alone))
        assert relative_error(o[:, own], expected) < 8e-3 and relative_error(pool[final_row], final[0]) < 8e-3
        if offsets[n]:
            saved = exact(**tokens(x, slice(starts[n], starts[n] + offsets[n]), **alone))[1]
            assert relative_error(pool[10 + n], saved[0]) < 8e-3
        else:
            assert torch.equal(pool[10 + n], before[n])
    assert torch.equal(pool[[0, 2, 3, 4, 6, 7, 12]], before[[0, 2, 3, 4, 6, 7, 12]])


@our_routes
@pytest.mark.parametrize("layout", ["dense", "transposed", "with gaps"])
def test_prompts_of_one_length_on_a_pool_of_any_layout(backend, layout):
    x = make("gdn", 70, batch=3, **FUSED)
    pool = {
        "dense": torch.clone,
        "transposed": lambda s: s.mT.contiguous().mT,
        "with gaps": lambda s: s.repeat_interleave(2, 3)[..., ::2],
    }[layout](x["initial_state"])
    with launches() as ran:
        o = UPDATE["gdn"](**for_update(x), state=pool, state_indices=indices(0, -1, 2), backend=backend)
    assert ("scan" in ran) == (backend == "triton" and layout != "with gaps")
    expected, final = exact(**x)
    assert relative_error(o[::2], expected[::2]) < bound_for(DTYPE) and relative_error(
        pool[::2], final[::2]
    ) < bound_for(DTYPE)
    assert not o[1].any() and torch.equal(pool[1], x["initial_state"][1])


@our_routes
@pytest.mark.parametrize("buffer", ["the input", "with gaps", "float64"])
def test_any_buffer_can_take_the_output(backend, buffer):
    def buffer_for(tensor):
        return {
            "the input": tensor,
            "with gaps": tensor.repeat(1, 2, *[1] * (tensor.ndim - 2))[:, ::2],
            "float64": tensor.double(),
        }[buffer]

    x = make("gdn", 20)
    expected, out = exact(**x)[0], buffer_for(x["v"])
    assert UPDATE["gdn"](**for_update(x), state=x["initial_state"], out=out, backend=backend) is out
    assert relative_error(out, expected) < bound_for(DTYPE)

    y, weight = x["k"].flatten(2).mT, x["q"].flatten(2)[0, :4].mT
    expected, out, state = convolution(y.float(), weight.float()), buffer_for(y), torch.zeros_like(y[..., :3])
    assert fla.causal_conv1d_update(y, state, weight, out=out, backend=backend) is out
    assert relative_error(out, expected) < bound_for(DTYPE)


def both_updates(lengths, backend, **rows):
    """Yields a function for each op that returns its output by token, and that op's pool."""
    x = make("gdn", lengths)
    y, weight, conv = x["k"].flatten(2).mT, x["q"].flatten(2)[0, :4].mT, x["k"].flatten(2)[0, :8].view(2, -1, 4).clone()
    rows |= {"backend": backend, "cu_seqlens": rows.get("cu_seqlens", x.pop("cu_seqlens"))}
    yield lambda: fla.causal_conv1d_update(y, conv, weight, **rows)[0].mT, conv
    if "num_accepted_tokens" not in rows:
        yield lambda: UPDATE["gdn"](**for_update(x), state=x["initial_state"], **rows)[0], x["initial_state"]


@our_routes
@pytest.mark.parametrize("length", [7, 70])
@pytest.mark.parametrize(
    ("name", "value"),
    [("checkpoint_offsets", v) for v in (-64, 1, 128, 2**32)] + [("num_accepted_tokens", v) for v in (0, 3, 2**32 + 1)],
)
def test_a_bad_offset_or_count_gives_nan_or_an_error_and_writes_nothing(backend, length, name, value):
    rows = {name: indices(value, 0 if "offsets" in name else 1, dtype=torch.int64)}
    rows |= {"checkpoint_indices": indices(0, -1)} if "offsets" in name else {}
    for run, pool in both_updates([length, 2], backend, **rows):
        before = pool.clone()
        if backend == "torch":
            with pytest.raises(ValueError, match=rf"{name}\[0\] must be .* got {value}"):
                run()
        else:
            output = run()
            assert output[:length].isnan().all() and output[length:].isfinite().all()
        assert torch.equal(pool[0], before[0]) and torch.equal(pool[1], before[1]) == (backend == "torch")


@pytest.mark.parametrize("bounds", [(0, 80, 72), (-1, 30, 72), (0, 30, 2**20)])
def test_bad_bounds_give_nan_and_leave_the_pools(bounds, monkeypatch):
    monkeypatch.setattr(fla.native.runtime.checks.Checks, "bounds_on_host", lambda *_: None)
    for run, pool in both_updates([70, 2], "triton", cu_seqlens=indices(*bounds)):
        before = pool.clone()
        assert run().isnan().all() and torch.equal(pool, before)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"has_initial_state": (1, 1)}, "has_initial_state must have dtype torch.bool"),
        ({"final_state_indices": (1,)}, r"final_state_indices must have shape \[N\] = \[2\]"),
        ({"checkpoint_offsets": (0, 0)}, "must be given together"),
        ({"out": (0,)}, "out must have shape"),
    ],
)
def test_bad_rows_are_refused_by_name(rows, message):
    for run, _ in both_updates([9, 2], "auto", **{name: indices(*values) for name, values in rows.items()}):
        with pytest.raises(ValueError, match=message):
            run()


@pytest.mark.gpu
@both_kinds
def test_a_graph_follows_new_bounds_and_rows_and_never_waits(kind):
    x = make(kind, [100, 100, 100])
    pool, rows, fresh = x["initial_state"].repeat(2, 1, 1, 1), indices(-1, -1, -1), indices(0, 0, 0, dtype=torch.bool)

    def run():
        return UPDATE[kind](**for_update(x), state=pool, state_indices=rows, has_initial_state=~fresh)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = run()
    for bounds, named, is_fresh in ([0, 1, 290, 292], [4, 0, 2], [0, 1, 0]), ([0, 150, 170, 300], [1, 4, 5], [1, 0, 0]):
        for tensor, values in (x["cu_seqlens"], bounds), (rows, named), (fresh, is_fresh):
            tensor.copy_(torch.tensor(values))
        start = pool[named] * ~fresh[:, None, None, None]
        expected, final = exact(**x | {name: x[name][:, : bounds[-1]] for name in TOKENS} | {"initial_state": start})
        graph.replay()
        assert relative_error(o[:, : bounds[-1]], expected) < 8e-3 and not o[:, bounds[-1] :].any()
        assert relative_error(pool[named], final) < 8e-3
