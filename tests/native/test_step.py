"""A block's step against the references of its three parts."""

import pytest
import torch
from support.delta_rule import DEVICE, DTYPE, GPU, both_kinds, bound_for, our_routes
from support.kernel_sets import launches
from support.reference import relative_error
from support.steps import STEP, exact_step, make_step

TWO_LAUNCHES = ["conv_update_kernel", "decode_kernel"]
UNUSUAL = {"state_v_first": True, "allow_neg_eigval": True, "scale": 0.02, "eps": 1e-3, "norm_activation": "sigmoid"}


def check(kind, x, run, rows):
    """`rows` are those of the sequences, of which a negative one is padding."""
    real = [n for n, row in enumerate(rows) if row >= 0]
    before, (output, conv, state) = (x["conv_state"].clone(), x["state"].clone()), exact_step(kind, x, rows)
    got = run().view(output.shape)
    assert got.dtype == DTYPE and relative_error(got[real], output[real]) < bound_for(DTYPE)
    assert not got[[n for n in range(len(rows)) if n not in real]].any()
    used, unused = [rows[n] for n in real], [row for row in range(len(x["state"])) if row not in rows]
    assert torch.equal(x["conv_state"][used], conv[real])
    assert relative_error(x["state"][used], state[real]) < max(bound_for(DTYPE), bound_for(x["state"].dtype))
    assert torch.equal(x["conv_state"][unused], before[0][unused]) and torch.equal(
        x["state"][unused], before[1][unused]
    )


@our_routes
@both_kinds
@pytest.mark.parametrize(
    ("tokens", "options"),
    [(1, {}), (3, {**UNUSUAL, "state_dtype": torch.bfloat16}), (1, {"sizes": (96, 192) if GPU else (24, 40)})],
    ids=["one token", "three tokens, unusual", "odd sizes"],
)
def test_a_step_on_a_pool_takes_two_launches(backend, kind, tokens, options):
    x, rows = make_step(kind, 3, tokens, rows=5, **options), [4, -1, 1]
    if tokens == 3:
        x |= {"conv_bias": x["conv_weight"][:, 0, 0]} | ({"lower_bound": -5.0} if kind == "kda" else {})
    with launches() as ran:
        check(kind, x, lambda: STEP[kind](**x, state_indices=torch.tensor(rows, device=DEVICE), backend=backend), rows)
    assert ran == TWO_LAUNCHES * (backend == "triton")


@both_kinds
def test_packed_steps_and_their_replays(kind):
    for seed, batch in enumerate([2, 2, 2, 3]):
        x = make_step(kind, batch, 2, seed=seed)
        flat = {name: x[name].flatten(0, 1)[None] for name in ("x", "z", "g", "beta")}
        bounds = torch.arange(batch + 1, device=DEVICE) * 2
        check(kind, x, lambda x=x | flat, bounds=bounds: STEP[kind](**x, cu_seqlens=bounds), list(range(batch)))


@both_kinds
def test_a_prompt_takes_the_chunked_kernels(kind):
    x = make_step(kind, 1, 70)
    with launches() as ran:
        check(kind, x, lambda: STEP[kind](**x), [0])
    assert any("scan" in name for name in ran)


@our_routes
def test_a_draft_that_is_accepted_in_part(backend):
    def run(tokens, row, accepted, rows):
        named = {"state_indices": [row], "conv_state_indices": [0], "num_accepted_tokens": [accepted]}
        named = {
            name: torch.tensor(values, device=DEVICE)
            for name, values in (named | {"token_state_indices": [rows]}).items()
        }
        return STEP["gdn"](
            **x | {name: x[name][:, tokens] for name in ("x", "z", "g", "beta")}, **named, backend=backend
        )

    x = make_step("gdn", 1, 5, rows=3)
    expected = exact_step("gdn", x, [0])[0]
    outputs = run([0, 4], 0, 2, [1, 2])[:, :1], run([1, 2], 1, 1, [0, 2]), run([3, 4], 2, 2, [0, 1])
    assert relative_error(torch.cat(outputs, 1), expected) < bound_for(DTYPE)


@both_kinds
def test_it_compiles_as_one_graph(kind):
    x, rows = make_step(kind, 2, 1, rows=3), [2, 0]
    torch.compiler.reset()
    compiled = torch.compile(lambda x: STEP[kind](**x), fullgraph=True, backend="inductor" if GPU else "aot_eager")
    for _ in range(2):
        check(kind, x, lambda: compiled(x | {"state_indices": torch.tensor(rows, device=DEVICE)}), rows)


@pytest.mark.gpu
@both_kinds
def test_a_graph_follows_new_rows(kind):
    x, indices = make_step(kind, 2, 1, rows=4), torch.full((2,), -1, device=DEVICE)
    STEP[kind](**x, state_indices=indices)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = STEP[kind](**x, state_indices=indices)
    for rows in [3, 0], [-1, 3]:
        indices.copy_(torch.tensor(rows))
        check(kind, x, lambda: graph.replay() or output, rows)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[..., 1:], r"x must have 2 \* H \* K \+ HV \* V channels"),
        ("z", lambda z: z[..., 1:], r"z must have shape \[B, T, HV \* V\]"),
        ("beta", lambda beta: beta[:1], "beta must have shape"),
        ("state", lambda state: state[:1], r"state must have shape \[N, "),
        ("conv_state", lambda state: state[..., :2], "conv_state must have shape"),
        ("norm_weight", lambda weight: weight[1:], "norm_weight must have shape"),
        ("dt_bias", lambda bias: bias[1:], "dt_bias must have HV"),
        ("norm_activation", lambda _: "relu", "activation must be one of"),
        ("conv_weight", lambda weight: weight.requires_grad_(), "gives no gradients"),
    ],
)
def test_a_refusal_names_the_argument_and_comes_before_any_write(name, change, message):
    x = make_step("gdn", 2, 1)
    before = x["conv_state"].clone()
    with pytest.raises(ValueError, match=f"gated_delta_net_step: .*{message}"):
        STEP["gdn"](**x | {name: change(x.get(name))})
    assert torch.equal(x["conv_state"], before)
