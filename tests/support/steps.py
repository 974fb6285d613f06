"""Inputs for a block's step, and its result from the references."""

import fla_bundle as fla
import torch

from support.delta_rule import DEVICE, DTYPE, HEADS, SIZES, exact
from support.layer_ops import convolution, gated_norm

STEP = {"gdn": fla.gated_delta_net_step, "kda": fla.kda_step}


def make_step(kind, batch, tokens, rows=None, sizes=SIZES, state_dtype=torch.float32, seed=0, **options):
    generator, (H, HV), (K, V) = torch.Generator(DEVICE).manual_seed(seed), HEADS, sizes

    def normal(*shape, dtype=DTYPE):
        return torch.randn(shape, generator=generator, device=DEVICE).to(dtype)

    channels, gates, rows = 2 * H * K + HV * V, HV * K ** (kind == "kda"), rows or batch
    x, z, g, beta = normal(batch, tokens, channels + HV * V + gates + 16).split([channels, HV * V, gates, 16], 2)
    return {
        "x": x,
        "z": z,
        "g": g,
        "beta": beta[..., :HV],
        "conv_state": normal(rows, channels, 4),
        "state": normal(rows, HV, *((V, K) if options.get("state_v_first") else (K, V)), dtype=state_dtype),
        "conv_weight": normal(channels, 1, 4),
        "norm_weight": normal(V),
        "A_log": normal(HV) - 2,
        "dt_bias": normal(gates),
        **options,
    }


def exact_step(kind, x, rows):
    """The output, and the two states after it, for sequences of one length that start from those rows."""
    conv, state = x["conv_state"][rows], x["state"][rows]
    HV, (K, V) = state.shape[1], state.shape[:1:-1] if x.get("state_v_first") else state.shape[2:]
    bias = x["conv_bias"].float() if "conv_bias" in x else None
    y = convolution(x["x"].mT.float(), x["conv_weight"][:, 0].float(), bias, conv.float(), "silu").mT.to(DTYPE)
    keys = (y.shape[2] - HV * V) // 2
    q, k, v = (part.unflatten(2, (-1, n)) for part, n in zip(y.split([keys, keys, HV * V], 2), (K, K, V), strict=True))
    names = "A_log", "dt_bias", "scale", "lower_bound", "allow_neg_eigval", "state_v_first"
    options = {name: x[name] for name in names if name in x}
    options |= dict.fromkeys(["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)
    g = x["g"].unflatten(2, (HV, K)) if kind == "kda" else x["g"]
    o, final = exact(q=q, k=k, v=v, g=g, beta=x["beta"], initial_state=state, output_final_state=True, **options)
    activation = x.get("norm_activation", "sigmoid" if kind == "kda" else "silu")
    z, weight = x["z"].double().view(o.shape), x["norm_weight"].double()
    output = gated_norm(o, z, weight, None, activation, x.get("eps", 1e-6)).flatten(2)
    return output, torch.cat([conv, x["x"].mT], 2)[..., -4:], final
