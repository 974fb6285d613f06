"""A server's calls on its pools, beside vLLM's own Triton kernels where vLLM is installed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import fla_bundle
import torch
from harness.cases import Case, Request, Trial, in_layers
from harness.delta_rule import Shape, make_inputs, worst_error
from torch import Tensor

OPS = {"beside-vllm": "Beside vLLM"}
STEP, WIDTH, DRAFT = Shape(False, 64, 1, 16, 32), 4, 4


def _vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.{module}")


def _trial(ours: Callable[..., Tensor], pool: Tensor, theirs: dict[str, Callable[[], Tensor]]) -> Trial:
    """`ours` takes the pool. A result is right if the output and the whole pool are as the torch route leaves them."""
    original = pool.clone()

    def error(output: Tensor) -> float:
        expected_pool = original.clone()
        expected = ours(expected_pool, backend="torch")
        return worst_error((output.reshape(expected.shape), pool), (expected.float(), expected_pool.float()))

    has_vllm = pool.is_cuda and importlib.util.find_spec("vllm") is not None
    contenders = {"ours": lambda: ours(pool), **(theirs if has_vllm else {})}
    return Trial(contenders, error, reset=lambda: pool.copy_(original))


def _indices(shape: Shape, rows_each: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The sequences' bounds, their rows, and how much of each one's last draft was accepted. vLLM pads with row 0."""
    bounds = shape.length * torch.arange(shape.batch + 1, device=device)
    rows = 1 + torch.randperm(shape.batch * rows_each, device=device).view(shape.batch, rows_each)
    return bounds.int(), rows.int(), torch.randint(1, shape.length + 1, (shape.batch,), device=device).int()


def _convolution(request: Request, shape: Shape) -> Trial:
    channels, is_draft = 2 * shape.heads * shape.key_size + shape.value_heads * shape.value_size, shape.length == DRAFT
    dtype = torch.bfloat16 if request.device.type == "cuda" else None
    random = functools.partial(torch.randn, device=request.device, dtype=dtype)
    x, weight = random(shape.batch * shape.length, channels), random(channels, WIDTH)
    pool = random(shape.batch + 1, WIDTH - 2 + (DRAFT if is_draft else 1), channels).mT
    bounds, table, accepted = _indices(shape, 1, request.device)
    rows, continues = table.flatten(), torch.ones(shape.batch, dtype=torch.bool, device=request.device)
    drafts = {"num_accepted_tokens": accepted} if is_draft else {}

    def ours(state: Tensor, **route: Any) -> Tensor:
        tokens, packing = (x, {}) if shape.length == 1 else (x.T[None], {"cu_seqlens": bounds})
        y = fla_bundle.causal_conv1d_update(
            tokens, state, weight, None, "silu", state_indices=rows, **packing, **drafts, **route
        )
        return y if shape.length == 1 else y[0].T  # type: ignore[no-any-return]

    def theirs() -> Any:
        ops = _vllm("model_executor.layers.mamba.ops.causal_conv1d")
        if shape.length > DRAFT:
            return ops.causal_conv1d_fn(x.T, weight, None, pool, bounds, rows, continues).T
        packing = {"query_start_loc": bounds, "max_query_len": DRAFT} if is_draft else {}
        out = torch.empty_like(x)
        return ops.causal_conv1d_update(x, pool, weight, None, "silu", rows, **packing, **drafts, out=out)

    return _trial(ours, pool, {"vLLM": theirs})


def _recurrence(request: Request, shape: Shape) -> Trial:
    device, heads = request.device, shape.value_heads
    q, k, v, _, b = (tensor.flatten(0, 1)[None] for tensor in make_inputs(shape, 0.1, device).values())
    a, (a_log, dt_bias) = torch.randn_like(b), torch.randn(2, heads, device=device)
    pool = torch.randn(shape.batch * shape.length + 1, heads, shape.value_size, shape.key_size, device=device)
    bounds, table, accepted = _indices(shape, shape.length, device)
    rows = table.gather(1, accepted[:, None].long() - 1).flatten()
    shared = {"A_log": a_log, "dt_bias": dt_bias, "use_qk_l2norm_in_kernel": True}
    own = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "state_v_first": True, "cu_seqlens": bounds}
    own |= {"token_state_indices": table.view(1, -1)} if shape.length > 1 else {}
    side_by_side = torch.cat([tensor[0].flatten(1) for tensor in (q, k, v)], 1)

    def ours(state: Tensor, **route: Any) -> Any:
        return fla_bundle.gated_delta_rule_update(q, k, v, a, b, state, rows, **shared, **own, **route)

    def theirs() -> Any:
        """It has a kernel for plain steps, and another for drafts."""
        given = {"a": a[0], "b": b[0], "initial_state": pool, "scale": shape.key_size**-0.5, **shared}
        if shape.length == 1:
            ops, out = _vllm("third_party.flash_linear_attention.ops.fused_recurrent"), torch.empty_like(v[0, :, None])
            step = ops.fused_recurrent_gated_delta_rule_packed_decode
            return step(side_by_side, out=out, ssm_state_indices=rows, **given)[0]
        ops = _vllm("third_party.flash_linear_attention.ops.fused_sigmoid_gating")
        drafts = {"cu_seqlens": bounds, "ssm_state_indices": table, "num_accepted_tokens": accepted}
        return ops.fused_sigmoid_gating_delta_rule_update(q=q, k=k, v=v, **drafts, **given)[0]

    return _trial(ours, pool, {"vLLM": theirs})


def cases(request: Request) -> Iterator[Case]:
    step = STEP.asked(replace(request, length=None))
    for name, make in ("convolution", _convolution), ("GDN", _recurrence):
        for kind, shape in ("steps", step), ("drafts", replace(step, length=DRAFT)):
            setup = functools.partial(in_layers, functools.partial(make, request, shape))
            yield Case("beside-vllm", f"{name}, {kind}, {shape}, graph", setup, clock="graph", baseline="vLLM")
    prompts = replace(step, batch=request.batch or 8, length=request.length or 1024)
    setup = functools.partial(_convolution, request, prompts)
    yield Case("beside-vllm", f"convolution, prompts, {prompts}", setup, baseline="vLLM")
