"""The delta rule token by token in float64, differentiable. It shares no code with the product."""

import torch


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖. NaN compares as false with any bound."""
    assert actual.shape == expected.shape, f"shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    difference = (actual.detach().double() - expected.detach().double()).norm()
    return float(difference / expected.detach().double().norm().clamp_min(1e-300))


def recurrence(
    q,
    k,
    v,
    g,
    beta,
    *,
    scale=None,
    initial_state=None,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    A_log=None,
    dt_bias=None,
    lower_bound=None,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    cu_seqlens=None,
    gk=None,
    gv=None,
    states_every=None,
):
    """GDN, or KDA if g has four axes. Returns o, the final state and, with `states_every`, each chunk's state."""
    q, k, v, g, beta = (tensor.double() for tensor in (q, k, v, g, beta))
    (B, T, H, K), (HV, V) = q.shape, v.shape[2:]
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.pow(2).sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(HV // H, 2) for x in (q * (K**-0.5 if scale is None else scale), k))
    g, beta = (x if x.ndim == 4 else x.unsqueeze(3) for x in (g, beta))
    if use_gate_in_kernel:
        g = g if dt_bias is None else g + dt_bias.double().reshape(HV, -1)
        rate = 1 if A_log is None else A_log.double().exp().reshape(HV, 1)
        g = -rate * torch.logaddexp(g, g.new_zeros(())) if lower_bound is None else lower_bound * (rate * g).sigmoid()
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    log_decay = (g if gk is None else g + gk.double()).unsqueeze(4)
    decay = (log_decay if gv is None else log_decay + gv.double().unsqueeze(3)).exp()

    bounds = [0, T] if cu_seqlens is None else cu_seqlens.tolist()
    count = B * (len(bounds) - 1)
    starts = v.new_zeros(count, HV, K, V) if initial_state is None else initial_state.double()
    if state_v_first and initial_state is not None:
        starts = starts.transpose(2, 3)
    q, k, v_t, beta, decay = (x.unbind(1) for x in (q.unsqueeze(3), k.unsqueeze(3), v.unsqueeze(3), beta, decay))
    outputs, finals, states = [v.new_zeros(B, 1, HV, V)] * T, [], []
    for n in range(len(bounds) - 1):
        S = starts[n * B : (n + 1) * B]
        for t in range(bounds[n], bounds[n + 1]):
            if states_every and (t - bounds[n]) % states_every == 0:
                states.append(S.unsqueeze(1))
            S = decay[t] * S
            S = S + k[t].transpose(2, 3) * (beta[t].unsqueeze(2) * (v_t[t] - k[t] @ S))
            outputs[t] = (q[t] @ S).transpose(1, 2)
        finals.append(S)

    o, final = torch.cat([v[:, :0], *outputs], 1), torch.cat([starts[:0], *finals])
    states = torch.cat([v.new_zeros(B, 0, HV, K, V), *states], 1)
    if state_v_first:
        final, states = final.transpose(2, 3), states.transpose(3, 4)
    return (o, final, states) if states_every else (o, final)
