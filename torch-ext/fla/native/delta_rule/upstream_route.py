"""The vendored ops behind our contract. This is the only module of ours that imports them."""

from typing import Any

import torch

from . import torch_route
from .call import Call, Inputs, Result, sequence_count

DEVICES = ("cuda", "rocm", "xpu")
MAX_KEY_SIZE = 256
MAX_GRID_AXIS = 65535


def unsupported(call: Call) -> str | None:
    x, hardware = call.x, call.hardware
    if hardware.kind not in DEVICES:
        return f"needs an NVIDIA, AMD or Intel GPU, got {'cpu' if hardware.kind == 'interpreter' else hardware.kind}"
    if hardware.triton is None:
        return "needs Triton, which is not installed"
    if x.q.dtype == torch.float64:
        return "needs bfloat16, float16 or float32, got torch.float64"
    if call.context_parallel:
        return "does not take a cp_context"
    if not call.recurrent:
        if x.k.shape[3] > MAX_KEY_SIZE:
            return f"needs K of at most {MAX_KEY_SIZE}, got {x.k.shape[3]}"
        if (heads := sequence_count(x) * x.v.shape[2]) > MAX_GRID_AXIS:
            return f"needs N × HV of at most {MAX_GRID_AXIS}, got {heads}"
    return None


def _vendored(call: Call) -> Any:
    if call.x.g.ndim == 4:
        from ...ops.kda import chunk_kda, fused_recurrent_kda

        return fused_recurrent_kda if call.recurrent else chunk_kda
    from ...ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    return fused_recurrent_gated_delta_rule if call.recurrent else chunk_gated_delta_rule


def _run(call: Call, x: Inputs) -> Result:
    options = call.options
    keywords: dict[str, Any] = {
        **x._asdict(),
        "initial_state": None if x.initial_state is None else x.initial_state.float(),
        "scale": options.scale,
        "output_final_state": options.output_final_state,
        "use_qk_l2norm_in_kernel": options.l2norm,
        "use_gate_in_kernel": options.gate_activation,
        "use_beta_sigmoid_in_kernel": options.beta_sigmoid != 0,
        "allow_neg_eigval": options.beta_sigmoid == 2,
        "state_v_first": options.state_v_first,
    }
    if x.g.ndim == 4:
        keywords["lower_bound"] = options.lower_bound
    if not call.recurrent:
        keywords.update(chunk_size=options.chunk_size, return_intermediate_states=options.return_intermediate_states)
        if x.g.ndim == 4:
            keywords["safe_gate"] = options.safe_gate
    with torch.set_grad_enabled(torch.is_grad_enabled() and not options.return_intermediate_states):
        return Result(*_vendored(call)(**keywords))


def forward(call: Call) -> Result:
    if call.x.cu_seqlens is None:
        return _run(call, call.x)
    # Upstream caches what it derives from cu_seqlens by the tensor's identity; `covered` makes a new tensor.
    x, bounds = torch_route.covered(call)
    if bounds[0] == bounds[-1]:
        return torch_route.forward(call)
    return torch_route.padded(call, _run(call, x), bounds)
