"""The delta rule inside torch's machinery: custom ops, torch.compile, autocast and checkpointing."""

import pytest
import torch
from fla_bundle.native.delta_rule import ops
from fla_bundle.native.delta_rule.call import Inputs, Options, Variant
from fla_bundle.native.runtime.op import flatten
from support.delta_rule import (
    CHUNK,
    DEVICE,
    DTYPE,
    FORMS,
    FUSED,
    GPU,
    TOKENS,
    UPDATE,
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
    results,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def op_arguments(x, backend, **options):
    variant = Variant.KDA if x["g"].ndim == 4 else Variant.GDN
    return *map(x.get, Inputs._fields), *flatten(Options("test", variant, backend, 0.1, l2norm=True, **options))


@pytest.mark.parametrize(("kind", "backend"), [("gdn", "triton"), ("kda", "torch")])
def test_opcheck_with_gradients(kind, backend):
    x = make(kind, [3, 2], **FUSED)
    fused = {"gate_activation": True, "beta_sigmoid": True, "state_v_first": True, "output_final_state": True}
    gradients = torch.randn_like(x["v"]), torch.randn_like(x["initial_state"])
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(
        ops.CHUNKED.backward_op, (*op_arguments(x, backend, **fused), *gradients, None), test_utils=checks
    )
    for name in (*TOKENS, "A_log", "dt_bias", "initial_state"):
        x[name].requires_grad_()
    torch.library.opcheck(ops.CHUNKED.custom_op, op_arguments(x, backend, **fused))


@our_routes
def test_opcheck_of_intermediate_states_and_decode(backend):
    x = make("gdn", [3, 2])
    chunked = op_arguments(x, backend, return_intermediate_states=True, output_final_state=True)
    torch.library.opcheck(ops.CHUNKED.custom_op, chunked, test_utils=("test_schema", "test_faketensor"))
    torch.library.opcheck(ops.RECURRENT.custom_op, op_arguments(x, backend))
    rows, plain = torch.tensor([1, 0], device=DEVICE), op_arguments(x, backend)
    torch.library.opcheck(ops.UPDATE.custom_op, (*plain[:9], rows, *[None] * 6, *plain[9:]))


@both_kinds
@both_forms
def test_one_full_graph_serves_every_length_and_packing(kind, form):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(FORMS[form][kind], fullgraph=True, dynamic=True, backend=counter)
    backend = "triton" if GPU or (kind, form) == ("kda", "chunk") else "torch"
    for lengths in ([5, 6, 2, 0, 4], [3, 7, 1, 9, 1, 1, 1])[: 2 if GPU or backend == "torch" else 1]:
        check(on(backend, compiled), make(kind, lengths, **FUSED), gradients=True)
    assert counter.frame_count == 1


@both_kinds
def test_a_compiled_decode_step_updates_the_pool(kind):
    x = make(kind, 1, batch=2)
    pool, rows = x["initial_state"].flip(0), torch.tensor([1, 0], device=DEVICE)
    step = torch.compile(UPDATE[kind], fullgraph=True, backend="inductor" if GPU else "aot_eager")
    o = step(*(x[name] for name in TOKENS), pool, rows, use_qk_l2norm_in_kernel=True)
    assert_close({"o": o, "final_state": pool[rows]}, results(exact, x), bound_for(DTYPE))


@pytest.mark.gpu
def test_inductor_gives_the_bits_of_eager_mode():
    x = make("gdn", 130, batch=2)
    compiled = torch.compile(CHUNK["gdn"], fullgraph=True, dynamic=True)
    assert_same_bits(results(compiled, x, gradients=True), results(CHUNK["gdn"], x, gradients=True))


@our_routes
@both_kinds
def test_autocast_and_checkpointing_change_no_bit(backend, kind):
    op, x = on(backend, CHUNK[kind]), make(kind, 20)

    def wrapped(**x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(op, **x, use_reentrant=False)

    assert_same_bits(results(wrapped, x, gradients=True), results(op, x, gradients=True))


@both_forms
def test_autocast_reconciles_float32_keys_with_16_bit_values(form):
    op, x = FORMS[form]["gdn"], make("gdn", 5, dtype=torch.bfloat16)
    mixed = {**x, "q": x["q"].float(), "k": x["k"].float()}
    with torch.autocast(DEVICE, torch.bfloat16):
        for _ in range(2):
            assert_same_bits(results(op, mixed), results(op, x))
    outside = results(op, mixed)
    widened = results(op, mixed | {"v": x["v"].float()})
    assert_same_bits(outside, widened | {"o": widened["o"].bfloat16()})
