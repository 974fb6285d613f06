"""`fused_recurrent_gated_delta_rule`'s optional arguments, restated as plain GDN or KDA."""

from torch import Tensor

from . import dispatch
from .call import Inputs
from .checks import FLOATS, Keywords, check_qkv, checked, expect_shape, expect_tensor
from .torch_route import log_gate


def recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: tuple[Tensor | None, Tensor | None, Tensor | None],
    beta: Tensor | None,
    rest: tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None],
    given: Keywords,
) -> tuple[Tensor, Tensor | None]:
    """`gates` are g, gk and gv; `rest` are the last four of `Inputs`."""
    op, (g, gk, gv) = given.op, gates
    check_qkv(op, q, k, v)
    (B, T, HV, V), K = v.shape, k.shape[3]
    if g is None:
        if given.use_gate_in_kernel:
            raise ValueError(f"{op}: use_gate_in_kernel=True needs g")
        g = v.new_zeros(B, T, HV)
    beta = v.new_ones(B, T, HV) if beta is None else expect_tensor(op, "beta", beta, FLOATS, q)
    if gk is None and gv is None and beta.ndim != 4:
        return dispatch.recurrent(Inputs(q, k, v, g, beta, *rest), given)

    if beta.ndim == 4:
        expect_shape(op, "beta", beta, "B, T, HV, V", v.shape)
    x, options = checked(Inputs(q, k, v, g, beta[..., 0] if beta.ndim == 4 else beta, *rest), given)
    g, state = log_gate(x, options), x.initial_state
    if gk is not None:
        expect_shape(op, "gk", expect_tensor(op, "gk", gk, FLOATS, q), "B, T, HV, K", (B, T, HV, K))
        g = g[..., None] + gk
    given = given._replace(kda=gk is not None, use_gate_in_kernel=False)
    if gv is None and beta.ndim != 4:
        return dispatch.recurrent(Inputs(q, k, v, g, beta, None, None, state, x.cu_seqlens), given)

    # Value channels never mix, so each can be a head of its own, with V = 1.
    g = g.repeat_interleave(V, 2)
    if gv is not None:
        expect_shape(op, "gv", expect_tensor(op, "gv", gv, FLOATS, q), "B, T, HV, V", v.shape)
        g = g + (gv.flatten(2) if gk is None else gv.flatten(2)[..., None])
    beta = beta.flatten(2) if beta.ndim == 4 else beta.repeat_interleave(V, 2)
    if state is not None:
        state = (state if options.state_v_first else state.mT).flatten(1, 2)[:, :, None]
    channels = Inputs(q, k, v.flatten(2)[..., None], g, beta, None, None, state, x.cu_seqlens)
    o, final = dispatch.recurrent(channels, given._replace(state_v_first=True))
    if final is not None:
        final = final[:, :, 0].unflatten(1, (HV, V))
        final = final if options.state_v_first else final.mT.contiguous()
    return o.view(v.shape), final
