"""What the delta-rule functions refuse, and which route takes what they accept."""

import functools
import inspect
import logging
import re

import fla_bundle
import pytest
import torch
from fla_bundle.native.runtime.hardware import Hardware
from support.cards import route_of
from support.delta_rule import CHUNK, DEVICE, FORMS, RECURRENT, UPDATE, both_forms, make

pytestmark = pytest.mark.filterwarnings("ignore:.* runs on the")


def small(kind, lengths=4, **options):
    return make(kind, lengths, heads=(2, 4), sizes=(16, 8), dtype=torch.float32, **options)


def as_update(x):
    x = {name: value for name, value in x.items() if name != "output_final_state"}
    x["state"] = x.pop("initial_state")
    return x


def bounds(*values):
    return torch.tensor(values, device=DEVICE)


# The argument, what it becomes, and what the error must say.
REFUSED = [
    ("q", lambda q: q[0], "q must have shape [B, T, H, K] with H and K above 0, got [4, 2, 16]"),
    ("q", lambda q: q.int(), "q must have dtype torch.bfloat16 or"),
    ("q", lambda q: q.tolist(), "q must be a tensor, got list"),
    ("k", lambda k: k[..., :8], "k must have shape [B, T, H, K] = [1, 4, 2, 16], got [1, 4, 2, 8]"),
    ("k", lambda k: None, "k must be a tensor, got NoneType"),
    ("v", lambda v: v[:, :3], "q's B=1 and T=4, got [1, 3, 4, 8]"),
    ("v", lambda v: v[:, :, :1], "HV=1 and H=2"),
    ("v", lambda v: v[:, :, :3], "HV=3 and H=2"),
    ("v", lambda v: v.to("meta"), "v must be on q's device"),
    ("g", lambda g: g[:, :, :2], "g must have shape [B, T, HV"),
    ("g", lambda g: g[..., 0] if g.ndim == 4 else g[..., None], "g must have shape [B, T, HV"),
    ("beta", lambda beta: beta[:, :, :2], "beta must have shape [B, T, HV] = [1, 4, 4], got [1, 4, 2]"),
    ("initial_state", lambda state: state.mT, "state must have shape [N, HV, K, V] = [1, 4, 16, 8], got [1, 4, 8, 16]"),
    ("initial_state", lambda state: state.long(), "state must have dtype"),
    ("A_log", lambda a: a[:2], "A_log must have HV = 4 elements, got shape [2]"),
    ("dt_bias", lambda bias: bias[:3], "elements, got shape [3]"),
    ("cu_seqlens", lambda _: bounds(0, 4).float(), "cu_seqlens must have dtype torch.int32 or torch.int64"),
    ("cu_seqlens", lambda _: bounds(0, 4)[None], "cu_seqlens must have shape [N + 1], got [1, 2]"),
    ("cu_seqlens", lambda _: bounds(0, 2, 4), "= [2, 4, 16, 8], got [1, 4, 16, 8]"),
    ("cu_seqlens", lambda _: [0, 4], "cu_seqlens must be a tensor, got list"),
    ("scale", lambda _: "0.5", "scale must be a number, got str"),
    ("scale", lambda _: [0.5], "scale must be a number, got list"),
    ("allow_neg_eigval", lambda _: True, "needs use_beta_sigmoid_in_kernel=True"),
    ("backend", lambda _: "cuda", "backend must be one of"),
]


@pytest.mark.parametrize(("name", "change", "message"), REFUSED, ids=[f"{n}: {m[:40]}" for n, _, m in REFUSED])
def test_every_op_and_route_refuses_the_same_things(name, change, message):
    for kind in CHUNK:
        for backend in ("auto", "triton", "upstream", "torch"):
            x = {**small(kind, use_gate_in_kernel=True), "backend": backend}
            x[name] = change(x.get(name))
            for op, call in [(CHUNK[kind], x), (RECURRENT[kind], x), (UPDATE[kind], as_update(x))]:
                with pytest.raises(ValueError, match=f"^{op.__name__}: .*{re.escape(message)}"):
                    op(**call)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gdn", {"chunk_size": 48}, "chunk_size must be one of 16, 32, 64, got 48"),
        ("kda", {"chunk_size": 16}, "chunk_size must be one of 32, 64, got 16"),
        ("gdn", {"use_gate_in_kernel": True, "A_log": None}, "needs A_log"),
        ("kda", {"use_gate_in_kernel": True, "safe_gate": True}, "needs a lower_bound in [-5, 0), got None"),
        ("kda", {"use_gate_in_kernel": True, "safe_gate": True, "lower_bound": -6}, "in [-5, 0), got -6"),
        ("kda", {"use_gate_in_kernel": True, "lower_bound": 5.0}, "lower_bound must be finite and below 0, got 5.0"),
        ("gdn", {"batch": 2, "cu_seqlens": bounds(0, 4, 8)}, "with cu_seqlens, q must have batch size 1, got 2"),
        ("gdn", {"cu_seqlens": bounds(0, 4), "use_graph": True, "max_num_seqs": 3}, "max_num_seqs=3 sequences, got 1"),
        ("gdn", {"cp_context": object()}, "cp_context must come from build_cp_context, got object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_chunk_options_that_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        CHUNK[kind](**small(kind, **options))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("state", lambda state: None, "state must be a tensor, got NoneType"),
        ("state", lambda state: state.expand(3, -1, -1, -1), "cannot be expanded"),
        ("state", lambda state: state[:, :2], "state must have shape [rows, HV, K, V] = [1, 4, 16, 8]"),
        ("state_indices", lambda _: bounds(0, 0), "state_indices must have shape [N] = [1], got [2]"),
        ("state_indices", lambda indices: indices.float(), "state_indices must have dtype"),
        ("token_state_indices", lambda _: bounds(0), "token_state_indices must have shape [B, T] = [1, 4], got [1]"),
        ("q", lambda q: q.requires_grad_(), "gives no gradients"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_update_arguments_that_are_refused(name, change, message):
    x = {**as_update(small("gdn")), "state_indices": bounds(0)}
    x[name] = change(x.get(name))
    with pytest.raises(ValueError, match=re.escape(message)):
        UPDATE["gdn"](**x)


@both_forms
@pytest.mark.parametrize(("values", "message"), [([0, 3, 2], "got 3 then 2"), ([0, 2, 5], "T=4, got 0 to 5")])
def test_boundaries_on_the_host_are_checked_at_every_call(form, values, message):
    x = {name: value.cpu() if torch.is_tensor(value) else value for name, value in small("gdn", [2, 2]).items()}
    FORMS[form]["gdn"](**x)
    x["cu_seqlens"].copy_(torch.tensor(values))
    with pytest.raises(ValueError, match=message):
        FORMS[form]["gdn"](**x)


def test_intermediate_states_refuse_to_drop_gradients():
    x = small("kda", return_intermediate_states=True)
    x["v"].requires_grad_()
    with pytest.raises(ValueError, match=r"call it under torch\.no_grad"):
        CHUNK["kda"](**x)


@pytest.mark.parametrize("op", [*CHUNK.values(), *RECURRENT.values(), *UPDATE.values()])
def test_a_misspelt_keyword(op):
    with pytest.raises(TypeError, match="output_final_states"):
        op(*[None] * 6, output_final_states=True)


@pytest.mark.parametrize("op", [*CHUNK.values(), *RECURRENT.values()])
def test_positional_parameters_are_upstreams(op):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(op) == positional(getattr(fla_bundle.ops, op.__name__))


H100 = Hardware("cuda", "sm90", 132, 227 * 1024, (3, 6))


def call_on(hardware, *, K=128, V=128, batch=1, dtype=torch.bfloat16, recurrent=False, **options):
    def meta(*shape):
        return torch.empty(batch, 8, 32, *shape, dtype=dtype, device="meta")

    op = (RECURRENT if recurrent else CHUNK)["gdn"]
    return functools.partial(route_of, hardware, op, meta(K), meta(K), meta(V), meta(), beta=meta(), **options)


@pytest.mark.parametrize(
    ("call", "route"),
    [
        (call_on(H100), "gluon"),
        (call_on(H100, K=100), "triton"),
        (call_on(H100, recurrent=True, K=512, V=512), "triton"),
        (call_on(H100, V=520), "upstream"),
        (call_on(H100, V=520, batch=2048), "torch"),
        (call_on(H100, K=512), "torch"),
        (call_on(H100, dtype=torch.float64), "torch"),
        (call_on(H100, return_intermediate_states=True, chunk_size=32), "upstream"),
        (call_on(Hardware("rocm", "gfx942", 304, 65536, (3, 6))), "triton"),
        (call_on(Hardware("cuda", "sm90", 132, 227 * 1024, (3, 3))), "upstream"),
        (call_on(Hardware("cuda", "sm90", 132, 227 * 1024, None)), "torch"),
        (call_on(Hardware("xpu", triton=(3, 6))), "upstream"),
        (call_on(Hardware("cpu"), recurrent=True), "torch"),
        (call_on(Hardware("interpreter", triton=(3, 6))), "torch"),
    ],
)
def test_auto_takes_the_first_route_that_can(call, route):
    assert call() == route


def test_a_named_route_says_why_it_cannot():
    with pytest.raises(ValueError, match=r"backend='triton' needs .* at most 256.*, got 512"):
        call_on(H100, K=512, backend="triton")()


def test_auto_says_once_why_it_fell_back(caplog):
    with caplog.at_level(logging.INFO, "fla_bundle"):
        for _ in range(2):
            call_on(H100, V=533)()
    assert [record.message.count("got 533") for record in caplog.records] == [1]
