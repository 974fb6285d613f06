"""`fused_recurrent_gated_delta_rule`'s optional arguments, restated as plain GDN or KDA."""

from collections.abc import Callable

from torch import Tensor

from ..runtime.checks import FLOATS, Checks
from .call import Inputs, Options, Variant
from .checks import check, check_qkv
from .torch_route import log_gate

Recurrent = Callable[[Inputs, Options], tuple[Tensor, Tensor | None]]


def restated(
    recurrent: Recurrent, given: Inputs, gk: Tensor | None, gv: Tensor | None, options: Options
) -> tuple[Tensor, Tensor | None]:
    """In `given`, g and beta may be None, and beta may have a value for each value channel."""
    checks, (q, k, v, g, beta), rest = Checks(options.function), given[:5], given[5:]
    check_qkv(checks, q, k, v)
    (B, T, HV, V), K = v.shape, k.shape[3]
    if g is None:
        if options.gate_activation:
            checks.fail("use_gate_in_kernel=True needs g")
        g = v.new_zeros(B, T, HV)
    beta = v.new_ones(B, T, HV) if beta is None else checks.tensor("beta", beta, FLOATS)
    if gk is None and gv is None and beta.ndim != 4:
        return recurrent(Inputs(q, k, v, g, beta, *rest), options)

    if beta.ndim == 4:
        checks.shape("beta", beta, v.shape, "B, T, HV, V")
    x, options = check(Inputs(q, k, v, g, beta[..., 0] if beta.ndim == 4 else beta, *rest), options, needs_grad=False)
    g, state = log_gate(x, options), x.initial_state
    if gk is not None:
        g = g[..., None] + checks.tensor("gk", gk, FLOATS, (B, T, HV, K), "B, T, HV, K")
    options = options._replace(variant=Variant.GDN if gk is None else Variant.KDA, gate_activation=False)
    if gv is None and beta.ndim != 4:
        return recurrent(Inputs(q, k, v, g, beta, initial_state=state, cu_seqlens=x.cu_seqlens), options)

    # Value channels never mix, so each can be a head of its own, with V = 1.
    g = g.repeat_interleave(V, 2)
    if gv is not None:
        checks.tensor("gv", gv, FLOATS, v.shape, "B, T, HV, V")
        g = g + (gv.flatten(2) if gk is None else gv.flatten(2)[..., None])
    beta = beta.flatten(2) if beta.ndim == 4 else beta.repeat_interleave(V, 2)
    if state is not None:
        state = (state if options.state_v_first else state.mT).flatten(1, 2)[:, :, None]
    channels = Inputs(q, k, v.flatten(2)[..., None], g, beta, initial_state=state, cu_seqlens=x.cu_seqlens)
    o, final = recurrent(channels, options._replace(state_v_first=True))
    if final is not None:
        final = final[:, :, 0].unflatten(1, (HV, V))
        final = final if options.state_v_first else final.mT.contiguous()
    return o.view(v.shape), final
