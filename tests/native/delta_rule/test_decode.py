"""The recurrent ops, and the serving updates on a pool of states."""

from unittest import mock

import pytest
import torch
from fla_bundle.native.runtime import launch
from support.cards import as_card
from support.delta_rule import (
    BARE,
    CHUNK,
    DEVICE,
    DTYPE,
    FUSED,
    RECURRENT,
    TOKENS,
    UPDATE,
    all_routes,
    among_nans,
    assert_close,
    assert_same_bits,
    both_kinds,
    bound_for,
    check,
    exact,
    make,
    on,
    our_routes,
    pinned_upstream,  # noqa: F401
    results,
    tokens,
)
from support.reference import relative_error
from support.targets import hardware_of

CASES = {
    "one token": (1, {"batch": 3}),
    "several tokens": (5, {"batch": 2}),
    "packed, with an empty sequence": ([3, 0, 1, 4], {}),
    "fused activations": ([2, 3], FUSED),
    "bare": (3, BARE),
    "no state wanted": (1, {"output_final_state": False}),
    "three value heads for each, K=60 and V=100": (2, {"heads": (2, 6), "sizes": (60, 100)}),
    "K=256 and V=24": (1, {"sizes": (256, 24), "state_v_first": True}),
}


@all_routes
@both_kinds
@pytest.mark.parametrize("case", CASES)
def test_recurrent_matches_and_leaves_its_inputs(backend, kind, case):
    lengths, options = CASES[case]
    x = make(kind, lengths, **options)
    before = {name: value.clone() for name, value in x.items() if torch.is_tensor(value)}
    first = check(on(backend, RECURRENT[kind]), x)
    assert_same_bits(results(on(backend, RECURRENT[kind]), x), first)
    assert_same_bits({name: x[name] for name in before}, before)


@both_kinds
@pytest.mark.parametrize(
    ("v_first", "V", "change"), [(False, 48, {}), (False, 36, {}), (False, 36, {"initial_state": None}), (True, 40, {})]
)
def test_several_programs_share_a_state_as_on_a_gpu(kind, v_first, V, change):
    """Left to itself, the interpreter gives a whole head to one program."""
    x = make(kind, 2, heads=(1, 2), sizes=(100, V), state_v_first=v_first, **change)
    with as_card(hardware_of("sm80")), mock.patch.object(launch, "start", wraps=launch.start) as start:
        check(on("triton", RECURRENT[kind]), x)
    assert start.call_args.args[2][0] > 2


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_recurrent_in_other_dtypes(kind, dtype):
    check(on("triton", RECURRENT[kind]), make(kind, 3, dtype=dtype))


@all_routes
@pytest.mark.parametrize("absent", [(), ("A_log", "dt_bias")])
def test_recurrent_kda_with_a_lower_bound(backend, absent):
    x = make("kda", 3, use_gate_in_kernel=True, lower_bound=-9.0, **dict.fromkeys(absent))
    check(on(backend, RECURRENT["kda"]), {**x, "g": x["g"] + 4})


@our_routes
def test_gate_parameters_may_have_a_models_shape(backend):
    x = make("kda", 1, use_gate_in_kernel=True)
    x.update(A_log=x["A_log"].view(1, 1, -1, 1), dt_bias=x["dt_bias"].view(len(x["A_log"]), -1).mT.contiguous().mT)
    for _ in range(2):  # the second call skips the checks
        check(on(backend, RECURRENT["kda"]), x)


@our_routes
@both_kinds
def test_recurrent_reads_views_and_no_neighbours(backend, kind):
    x = make(kind, 3, batch=2, sizes=(60, 100))
    x.update({name: among_nans(x[name]) for name in (*TOKENS, "initial_state")})
    x["q"] = x["q"].permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # as a convolution leaves it
    check(on(backend, RECURRENT[kind]), x)


@both_kinds
def test_a_repeated_signature_follows_new_tensors_at_any_alignment(kind):
    for seed in range(4):
        x = make(kind, 1, batch=2, seed=seed)
        if seed % 2:
            for name in ("k", "initial_state"):
                x[name] = torch.cat([x[name].new_zeros(1), x[name].flatten()])[1:].view_as(x[name])
        check(on("triton", RECURRENT[kind]), x)


@our_routes
@pytest.mark.parametrize("extras", [("gk",), ("gv",), ("beta",), ("gk", "gv", "beta")], ids="+".join)
@pytest.mark.parametrize("v_first", [False, True])
def test_gdn_with_gates_and_beta_for_each_channel(backend, extras, v_first):
    x = make("gdn", [2, 3], sizes=(16, 4), use_gate_in_kernel=True, state_v_first=v_first)
    for name in extras:
        x[name] = torch.rand(*x["g"].shape, 16 if name == "gk" else 4, device=DEVICE) - float(name != "beta")
    check(on(backend, RECURRENT["gdn"]), x, gradients=backend == "torch")


@our_routes
def test_gdn_defaults_to_no_decay_and_full_writes(backend):
    x = make("gdn", 3)
    actual = results(on(backend, RECURRENT["gdn"]), {**x, "g": None, "beta": None})
    expected = results(exact, {**x, "g": torch.zeros_like(x["g"]), "beta": torch.ones_like(x["beta"])})
    assert_close(actual, expected, bound_for(DTYPE))


@all_routes
@both_kinds
def test_recurrent_gives_gradients(backend, kind):
    check(on(backend, RECURRENT[kind]), make(kind, 5), gradients=True)


def pooled(x, rows, dtype=torch.float32):
    """An update's arguments, and a pool with NaN round each state."""
    call = {name: value for name, value in x.items() if name not in ("initial_state", "output_final_state")}
    return call, among_nans(torch.randn(rows, *x["initial_state"].shape[1:], device=DEVICE).to(dtype))


@our_routes
@both_kinds
def test_prefill_then_decode_equals_one_prefill(backend, kind):
    x = make(kind, 73, batch=2)
    o, state = CHUNK[kind](**tokens(x, slice(66)), backend=backend)
    more, state = RECURRENT[kind](**tokens(x, slice(66, 70), initial_state=state), backend=backend)
    call, outputs = pooled(x, 0)[0], [o, more]
    outputs += [UPDATE[kind](**tokens(call, slice(t, t + 1)), state=state, backend=backend) for t in range(70, 73)]
    whole = check(on(backend, CHUNK[kind]), x)
    assert_close({"o": torch.cat(outputs, 1), "final_state": state}, whole, bound_for(DTYPE))


@all_routes
@both_kinds
@pytest.mark.parametrize(
    ("lengths", "options", "state_dtype", "index_dtype"),
    [
        (1, {"batch": 5}, torch.float32, torch.int32),
        (2, {"batch": 5, **FUSED}, torch.bfloat16, torch.int64),
        ([2, 1, 3, 2, 0], {}, torch.float32, torch.int64),
    ],
    ids=["one token", "bf16 pool, V first, fused", "packed"],
)
def test_update_changes_only_its_rows_and_skips_padding(backend, kind, lengths, options, state_dtype, index_dtype):
    x = make(kind, lengths, **options)
    call, pool = pooled(x, 6, state_dtype)
    before = pool.clone()
    beyond = 6 if index_dtype == torch.int32 else 2**32 + 1
    indices = torch.tensor([4, -1, 0, beyond, 2], dtype=index_dtype, device=DEVICE)
    o = UPDATE[kind](**call, state=pool, state_indices=indices, backend=backend)

    expected, final = exact(**{**x, "initial_state": before[indices.clamp(0, 5)]})
    padding = (slice(None), [2, 6, 7]) if isinstance(lengths, list) else [1, 3]
    expected[padding] = 0
    assert not o[padding].any()
    assert relative_error(o, expected) < bound_for(DTYPE)
    assert relative_error(pool[[4, 0, 2]], final[[0, 2, 4]]) < bound_for(state_dtype)
    assert torch.equal(pool[[1, 3, 5]], before[[1, 3, 5]])


@our_routes
@both_kinds
@pytest.mark.parametrize("packed", [False, True])
def test_update_keeps_the_state_after_each_draft_token(backend, kind, packed):
    x = make(kind, 3, batch=3)
    call, pool = pooled(x, 9)
    before = pool.clone()
    starts = torch.tensor([8, 1, -1], device=DEVICE)
    drafts = torch.tensor([[2, 9, 0], [1, 3, 4], [5, 6, 7]], device=DEVICE)
    if packed:
        call.update(
            {name: call[name].flatten(0, 1)[None] for name in TOKENS}, cu_seqlens=starts.new_tensor([0, 3, 6, 9])
        )
    indices = {"state_indices": starts, "token_state_indices": drafts.view(1, 9) if packed else drafts}
    o = UPDATE[kind](**call, state=pool, **indices, backend=backend).view_as(x["v"])

    steps = [exact(**tokens(x, slice(t + 1), initial_state=before[starts])) for t in range(3)]
    assert relative_error(o[:2], steps[-1][0][:2]) < bound_for(DTYPE)
    assert not o[2].any()
    for row, sequence, t in [(2, 0, 0), (0, 0, 2), (1, 1, 0), (3, 1, 1), (4, 1, 2)]:
        assert relative_error(pool[row], steps[t][1][sequence]) < 1e-4
    assert torch.equal(pool[5:], before[5:])


def test_autograd_notices_that_an_update_overwrote_a_saved_state():
    x = make("gdn", 1)
    call, pool = pooled(x, 1)
    loss = (torch.ones((), device=DEVICE, requires_grad=True) * pool).sum()
    UPDATE["gdn"](**call, state=pool, backend="triton")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@both_kinds
def test_update_under_inference_mode(kind):
    with torch.inference_mode():
        x = make(kind, 1, batch=2)
        pool = x["initial_state"].clone()
        o = UPDATE[kind](**pooled(x, 0)[0], state=pool, backend="triton")
    assert_close({"o": o, "final_state": pool}, results(exact, x), bound_for(DTYPE))


@pytest.mark.gpu
@both_kinds
def test_a_graph_of_an_update_follows_new_indices(kind):
    x = make(kind, 1, batch=2)
    call, pool = pooled(x, 4)
    indices = torch.full((2,), -1, dtype=torch.int32, device=DEVICE)
    UPDATE[kind](**call, state=pool, state_indices=indices)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = UPDATE[kind](**call, state=pool, state_indices=indices)
    for rows in ([3, 0], [0, 2]):
        indices.copy_(torch.tensor(rows))
        expected = results(exact, {**x, "initial_state": pool[rows]})
        graph.replay()
        assert_close({"o": o, "final_state": pool[rows]}, expected, bound_for(DTYPE))


@pytest.mark.gpu
@pytest.mark.large
def test_update_reaches_rows_beyond_2_to_the_31_elements():
    x = make("gdn", 1)
    state = x["initial_state"] = x["initial_state"].bfloat16()
    pool = state.new_empty(2**31 // state.numel() + 2, *state.shape[1:])
    pool[-1:] = state
    o = UPDATE["gdn"](**pooled(x, 0)[0], state=pool, state_indices=torch.tensor([len(pool) - 1], device=DEVICE).int())
    assert_close({"o": o, "final_state": pool[-1:]}, results(exact, x), bound_for(DTYPE))
