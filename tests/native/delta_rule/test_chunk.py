"""GDN and KDA over whole sequences, against the recurrence: one table of cases on every route."""

import threading
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from fla_bundle.native.delta_rule.chunk import plan
from support.cards import this_card
from support.delta_rule import (
    BARE,
    BOUNDED,
    CHUNK,
    DEVICE,
    DTYPE,
    FORMS,
    FUSED,
    GPU,
    HEADS,
    TOKENS,
    all_routes,
    among_nans,
    assert_close,
    assert_same_bits,
    both_forms,
    both_kinds,
    bound_for,
    check,
    exact,
    make,
    on,
    our_routes,
    pinned_upstream,  # noqa: F401
    results,
)
from support.kernel_sets import FINELY_SPLIT, launches


def on_gpu(*values):
    """A case that would add only time in the interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu)


# In the interpreter, upstream's KDA takes ten times as long as the other routes.
every_route_and_kind = pytest.mark.parametrize(
    ("backend", "kind"),
    [*product(["triton", "torch"], ["gdn", "kda"]), ("upstream", "gdn"), on_gpu("upstream", "kda")],
)
CASES = {
    "batch": (70, {"batch": 2}),
    "packed": ([65, 0, 7], {}),
    "fused activations, V first": ([3, 66], FUSED),
    "bare": (70, BARE),
}


@all_routes
@both_kinds
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(backend, kind, case):
    lengths, options = CASES[case]
    if (backend, kind, GPU) == ("upstream", "kda", False):
        lengths = [3, 9] if isinstance(lengths, list) else 12
    check(on(backend, CHUNK[kind]), make(kind, lengths, **options), gradients=backend != "upstream" or options is FUSED)


@our_routes
@both_kinds
@pytest.mark.parametrize("options", [{}, on_gpu(FUSED)], ids=["plain", "fused"])
def test_a_long_sequence_with_few_heads(backend, kind, options):
    length = 2100 if GPU else 330
    with plan.override(**{} if GPU else FINELY_SPLIT), launches() as ran:
        check(on(backend, CHUNK[kind]), make(kind, [length, 70] if options else length, **options), gradients=True)
    assert ("chain" in ran) == (backend == "triton")


@our_routes
@pytest.mark.parametrize(
    "options",
    [BOUNDED, {**BOUNDED, "safe_gate": False, "lower_bound": -30.0, "A_log": None, "dt_bias": None}],
    ids=["safe", "not safe, no parameters"],
)
def test_kda_with_a_lower_bound(backend, options):
    x = make("kda", 70, **options)
    x["g"][:, 16:40, :, ::2] += 12  # these channels sit on the bound for more than a block of tokens
    check(on(backend, CHUNK["kda"]), x, gradients=True)


@our_routes
@both_kinds
@pytest.mark.parametrize("source", ["o", "final_state"])
def test_gradients_from_one_result(backend, kind, source):
    check(on(backend, CHUNK[kind]), make(kind, 66), gradients=True, sources=[source])


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes(kind, dtype):
    check(on("triton", CHUNK[kind]), make(kind, 200, batch=2, dtype=dtype), gradients=True)


@both_kinds
def test_the_torch_route_takes_bfloat16_and_float64(kind):
    x = make(kind, 70, dtype=torch.bfloat16)
    check(on("torch", CHUNK[kind]), {**x, "initial_state": x["initial_state"].bfloat16()}, gradients=True)
    x = make(kind, 70, dtype=torch.float64)
    assert_close(results(CHUNK[kind], x), results(exact, x), 1e-12)


@our_routes
@both_kinds
@pytest.mark.parametrize("sizes", [(60, 100), (96, 192), on_gpu((100, 64)), on_gpu((64, 64)), (256, 128)], ids=str)
def test_head_sizes_with_nan_next_to_every_input(backend, kind, sizes):
    x = make(kind, 67, sizes=sizes, heads=HEADS if GPU else (1, 1))
    x.update({name: among_nans(x[name]) for name in (*TOKENS, "initial_state")})
    if GPU and backend == "triton" and sizes[0] > 128 and this_card().arch != "sm90":
        with pytest.raises(ValueError, match="key size of at most 128"):
            on(backend, CHUNK[kind])(**x)
    else:
        check(on(backend, CHUNK[kind]), x, gradients=True)


@our_routes
@pytest.mark.parametrize("packed", [False, True], ids=["fixed", "packed"])
@pytest.mark.parametrize(("kind", "ratio"), [*product(["kda"], [1, 2, 3, 4, 8]), ("gdn", 3), on_gpu("gdn", 8)])
def test_grouped_value_heads_in_outputs_and_each_chunks_state(backend, kind, packed, ratio):
    x = make(kind, [65, 3] if packed else 66, heads=(2, 2 * ratio), return_intermediate_states=True)
    assert check(on(backend, CHUNK[kind]), x)["states"].dtype == DTYPE


@our_routes
@both_kinds
def test_gradients_sum_over_an_odd_group_of_heads(backend, kind):
    check(on(backend, CHUNK[kind]), make(kind, 66 if GPU else 20, heads=(2, 6)), gradients=True)


@every_route_and_kind
def test_intermediate_states_with_a_static_shape(backend, kind):
    x = make(kind, [64, 0, 66], **FUSED, return_intermediate_states=True)
    trimmed = check(on(backend, CHUNK[kind]), x)["states"]
    static = CHUNK[kind](**x, use_graph=True, max_num_seqs=3, backend=backend)[2]
    assert (trimmed.shape[1], static.shape[1]) == (3, 5)
    assert torch.equal(static[:, :3], trimmed)


@pytest.mark.parametrize(("kind", "chunk_size"), [("gdn", 16), ("gdn", 32), ("kda", 32)])
def test_chunk_size_spaces_the_intermediate_states(kind, chunk_size):
    check(on("torch", CHUNK[kind]), make(kind, [40, 33], return_intermediate_states=True, chunk_size=chunk_size))


@both_kinds
@pytest.mark.parametrize(
    ("backend", "length", "gate"),
    [
        (backend, length, gate)
        if backend == "torch" or gate == "mixed" or length == 17
        else on_gpu(backend, length, gate)
        for backend, length, gate in product(["triton", "torch"], [1, 17, 63, 64, 65, 129], [0, -6, -1000, "mixed"])
    ],
)
def test_extreme_gates(backend, kind, length, gate):
    x = make(kind, length, batch=8 if length == 1 else 1)  # the norm of a single token's d_beta is too few numbers
    levels = torch.tensor([0.0, -6.0, -1000.0] if gate == "mixed" else [gate], device=DEVICE)
    pattern = torch.arange(x["g"].shape[3], device=DEVICE) if kind == "kda" else torch.arange(length)[:, None] // 5
    x["g"][:] = levels[pattern % len(levels)]
    check(on(backend, CHUNK[kind]), x, gradients=True, vanishing=["d_g", "d_initial_state"] if gate else [])
    if length == 17:
        check(on(backend, FORMS["recurrent"][kind]), x)


@our_routes
@both_kinds
def test_weak_gates_after_a_reset_keep_their_precision(backend, kind):
    x = make(kind, 70)
    x["g"][:, 3:12] = -1000
    check(on(backend, CHUNK[kind]), x, gradients=True, bound=bound_for(DTYPE) if GPU else 2e-3)


@every_route_and_kind
@pytest.mark.parametrize("beta", [0.996, 1.98])
def test_one_key_repeated(backend, kind, beta):
    x = make(kind, 200)
    x["k"][:], x["beta"][:], x["g"][:] = x["k"][:, :1].clone(), beta, -0.001
    actual = results(on(backend, CHUNK[kind]), x, gradients=backend != "upstream")
    assert all(tensor.isfinite().all() for tensor in actual.values())
    if beta < 1:
        assert_close({name: actual[name] for name in ("o", "final_state")}, results(exact, x), 4e-2)


@our_routes
@pytest.mark.parametrize(
    ("kind", "options"), [("gdn", {}), ("gdn", FUSED), ("kda", {}), ("kda", FUSED), ("kda", BOUNDED)], ids=str
)
def test_a_token_leaves_earlier_outputs_bit_for_bit(backend, kind, options):
    lengths = [100] if options is FUSED else 100
    x, other = make(kind, lengths, **options), make(kind, lengths, seed=1, **options)
    other["g"] = other["g"] + 8 if options else other["g"] * 300
    o = CHUNK[kind](**x, backend=backend)[0]
    for t in (1, 9, 16, 37, 63, 64, 99) if GPU else (9, 69):
        changed = {name: torch.cat([x[name][:, :t], other[name][:, t:]], 1) for name in TOKENS}
        again = CHUNK[kind](**{**x, **changed}, backend=backend)[0]
        assert torch.equal(again[:, :t], o[:, :t])
        assert not torch.equal(again[:, t], o[:, t])


@every_route_and_kind
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_empty_sequence_keeps_its_state(backend, kind, dtype):
    x = make(kind, [128, 0, 128] if GPU else [64, 0, 2])
    x["cu_seqlens"] = x["cu_seqlens"].to(dtype)
    assert torch.equal(check(on(backend, CHUNK[kind]), x)["final_state"][1], x["initial_state"][1])


@all_routes
@both_kinds
@both_forms
@pytest.mark.parametrize(("lengths", "batch"), [(0, 2), ([0, 0], 1), (3, 0), ([], 1)], ids=str)
def test_no_tokens(backend, kind, form, lengths, batch):
    x = make(kind, lengths, batch=batch)
    actual = check(on(backend, FORMS[form][kind]), x, gradients=lengths == 0)
    assert actual["o"].shape == x["v"].shape
    assert torch.equal(actual["final_state"], x["initial_state"])


@all_routes
@both_kinds
@both_forms
def test_boundaries_edited_in_place_and_tokens_outside_them(backend, kind, form):
    x = make(kind, [5, 7])
    check(on(backend, FORMS[form][kind]), x)
    x["cu_seqlens"].copy_(torch.tensor([2, 3, 9]))
    actual = check(on(backend, FORMS[form][kind]), x, gradients=form == "chunk" and backend != "upstream")
    for name in actual.keys() - {"final_state", "d_initial_state"}:
        assert not actual[name][:, :2].any() and not actual[name][:, 9:].any()


@pytest.mark.gpu
@both_kinds
def test_a_graph_of_a_training_step_follows_new_boundaries(kind):
    x = make(kind, [100, 50, 150])
    leaves = {name: x[name].requires_grad_() for name in (*TOKENS, "initial_state")}

    def step(op):
        o, final = op(**x)
        gradients = torch.autograd.grad([o, final], list(leaves.values()), [o.detach(), final.detach()])
        return {"o": o.detach(), "final_state": final.detach(), **dict(zip(leaves, gradients, strict=True))}

    step(CHUNK[kind])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(CHUNK[kind])
    for bounds in ([0, 1, 299, 300], [0, 192, 192, 250]):
        x["cu_seqlens"].copy_(torch.tensor(bounds))
        graph.replay()
        assert_same_bits(replayed, step(CHUNK[kind]))
        assert_close({name: replayed[name] for name in ("o", "final_state")}, results(exact, x), bound_for(DTYPE))


@our_routes
@both_kinds
def test_without_the_time_split_neighbours_change_no_bit(backend, kind):
    length = 1100 if GPU else 200
    x = make(kind, length, batch=2, time_split=False)
    op, state = on(backend, CHUNK[kind]), x["initial_state"]
    second = {**x, **{name: x[name][1:] for name in (*TOKENS, "initial_state")}}
    flat = {name: x[name].flatten(0, 1)[None, length - 9 :] for name in TOKENS}
    with plan.override(**FINELY_SPLIT), launches() as ran:
        alone, batched = op(**second), op(**x)
        packed = op(**{**x, **flat}, cu_seqlens=state.new_tensor([0, 9, 9 + length]).int())
        assert "chain" not in ran
        op(**second | {"time_split": True})
    assert ("chain" in ran) == (backend == "triton"), "this call would not have been split anyway"
    for o, final in [(batched[0][1:], batched[1][1:]), (packed[0][:, 9:], packed[1][1:])]:
        assert torch.equal(o, alone[0]) and torch.equal(final, alone[1])


@our_routes
@both_kinds
def test_float32_q_and_k_with_a_float16_v(backend, kind):
    x = make(kind, 70, dtype=torch.float32)
    found = check(on(backend, CHUNK[kind]), x | {"v": x["v"].half()}, gradients=True)
    assert (found["d_q"].dtype, found["d_v"].dtype) == (torch.float32, torch.float16)


@our_routes
@both_kinds
def test_the_same_call_gives_the_same_bits(backend, kind):
    x = make(kind, [1500, 300] if GPU else [9, 4], **FUSED)
    assert_same_bits(*(results(on(backend, CHUNK[kind]), x, gradients=True) for _ in range(2)))


def fused_buffer(x):
    """The same call with q, k and v as views of one buffer."""
    buffer = torch.cat([x[name].flatten(2) for name in "qkv"], 2)
    views = buffer.split([x[name][0, 0].numel() for name in "qkv"], 2)
    return {**x, **{name: view.view_as(x[name]) for name, view in zip("qkv", views, strict=True)}}


@our_routes
@both_kinds
@pytest.mark.parametrize("layout", ["one buffer", "time last"])
def test_views_and_an_output_gradient_of_stride_0(backend, kind, layout):
    x = fused_buffer(make(kind, 66, batch=2 if GPU else 1))
    if layout == "time last":
        x.update({name: x[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in TOKENS})

    def summed(op):
        leaves = {name: x[name].detach().requires_grad_() for name in TOKENS}
        o = op(**{**x, **leaves})[0]
        return {"o": o, **dict(zip(leaves, torch.autograd.grad(o.sum(), list(leaves.values())), strict=True))}

    assert_close(summed(on(backend, CHUNK[kind])), summed(exact), bound_for(DTYPE))


@pytest.mark.gpu
@both_kinds
@both_forms
def test_views_are_not_copied(kind, form):
    def peak(x):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        FORMS[form][kind](**x)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    x = make(kind, 512, batch=2)
    assert peak(fused_buffer(x)) < peak(x) + x["q"].nbytes / 2


@pytest.mark.gpu
@both_kinds
@both_forms
@pytest.mark.large
def test_more_heads_than_a_grid_axis_holds(kind, form):
    x = make(kind, 2, batch=2048, heads=(32, 32), sizes=(16, 16))
    check(FORMS[form][kind], x, gradients=form == "chunk")


@pytest.mark.gpu
@both_kinds
@both_forms
@pytest.mark.large
def test_offsets_beyond_2_to_the_31_elements(kind, form):
    """The only sequence of a packed row starts past element 2³¹ of v."""
    gradients = (kind, form) == ("gdn", "chunk")
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("needs 70 GB")

    def after_padding(**x):
        start = 2**31 // x["v"][0, 0].numel()
        large = {name: F.pad(x[name], (0, 0) * (x[name].ndim - 2) + (start, 0)) for name in TOKENS}
        o, final = FORMS[form][kind](**{**x, **large, "cu_seqlens": x["cu_seqlens"] + start})
        return o[:, start:].clone(), final

    check(after_padding, make(kind, [70]), gradients)
    torch.cuda.empty_cache()


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("packed", [False, True], ids=["fixed", "packed"])
def test_a_new_length_compiles_nothing(kind, packed, monkeypatch):
    import triton

    def step(length, batch=1):
        x = make(kind, [length, 3][:batch]) if packed else make(kind, length, batch=batch)
        results(CHUNK[kind], x, gradients=True)
        if 1 < length < 200:
            FORMS["recurrent"][kind](**x)

    step(130)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for length, batch in [(1, 1), (16, 2), (64, 1), (129, 2), (1000, 1), (4096, 2), (20001, 1)]:
        step(length, batch)
    assert not compiled


@pytest.mark.gpu
@both_forms
def test_two_threads_make_the_first_call(form):
    x = make("gdn", 70, sizes=(32, 32))
    barrier, found = threading.Barrier(2), []

    def call():
        barrier.wait()
        found.append(results(FORMS[form]["gdn"], x))

    threads = [threading.Thread(target=call) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same_bits(*found)
    assert_close(found[0], results(exact, x), bound_for(DTYPE))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@both_kinds
@both_forms
def test_tensors_on_a_device_that_is_not_current(kind, form):
    x = make(kind, 70)
    elsewhere = {name: value.to("cuda:1") if torch.is_tensor(value) else value for name, value in x.items()}
    for _ in range(2):
        actual = {name: tensor.to(DEVICE) for name, tensor in results(FORMS[form][kind], elsewhere).items()}
        assert_close(actual, results(exact, x), bound_for(DTYPE))
