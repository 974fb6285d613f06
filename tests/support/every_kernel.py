"""Calls on ragged inputs that together start every kernel but gfx950's. Each takes a backend and returns results."""

import functools
from typing import NamedTuple

import fla_bundle as fla
import torch

from support import mla
from support.delta_rule import BARE, CHUNK, DEVICE, DTYPE, FUSED, RECURRENT, UPDATE, make, on, results

RAGGED, LONG = [65, 0, 7, 300], [2050, 0, 1, 70]
LATENT_CASES = [
    mla.Case((0, 1, 65, 3000)),
    mla.Case((260, 2, 700), queries=(4, 8, 3), page_size=16),
    *(mla.Case((0, 450), heads=heads, splits=1) for heads in (16, 32, 64)),  # Long enough to go round the ring.
]


class Scenario(NamedTuple):
    run: object
    backend: str
    kernels: str


def training(kind, lengths, backend, **options):
    return list(results(on(backend, CHUNK[kind]), make(kind, lengths, **options), gradients=True).values())


def decoding(backend):
    found = []
    for kind in RECURRENT:
        x = make(kind, [3, 0, 1], **FUSED) | {"backend": backend}
        found += [*RECURRENT[kind](**x), *RECURRENT[kind](**x | {"initial_state": None})]
        del x["output_final_state"]
        pool = x.pop("initial_state")
        found += [UPDATE[kind](state=pool, state_indices=torch.tensor([2, 7, -1], device=DEVICE), **x), pool]
    return found


def attending(cache_dtype, backend):
    calls = [mla.make_inputs(case, DTYPE, DEVICE) for case in LATENT_CASES]
    return [fla.mla_decode_fwd(**x | {"kv_buffer": x["kv_buffer"].to(cache_dtype)}, backend=backend) for x in calls]


def layers(backend):
    generator, leaves = torch.Generator(DEVICE).manual_seed(0), []

    def leaf(*shape):
        leaves.append(torch.randn(shape, generator=generator, device=DEVICE).to(DTYPE).requires_grad_())
        return leaves[-1]

    bounds, weight = torch.tensor([0, 2, 2, 70, 131], device=DEVICE), leaf(200, 4)
    found = [
        fla.causal_conv1d_fn(leaf(1, 200, 131), weight, leaf(200), "silu", cu_seqlens=bounds, backend=backend),
        fla.causal_conv1d_fn(leaf(3, 37, 200).mT, weight, initial_state=leaf(3, 200, 3), backend=backend),
        fla.rms_norm_gated(leaf(131, 100), leaf(131, 100), leaf(100), backend=backend),
    ]
    found += torch.autograd.grad(sum(y.sum() for y in found), leaves)
    with torch.no_grad():
        state = leaf(3, 200, 4)
        return [*found, fla.causal_conv1d_update(leaf(3, 200, 2), state, weight, None, "silu", backend=backend), state]


def _training(backend, kernels, kind, lengths, **options):
    packing = " fill_tables clear_padding" * isinstance(lengths, list)
    return Scenario(functools.partial(training, kind, lengths, **options), backend, kernels + packing)


_KDA, _WARP = "fill_levels prepare_kda scan gradients", "prepare_gdn_in_a_warp"
SCENARIOS = {
    "gdn split": _training("triton", f"{_WARP} summarise chain scan gradients", "gdn", LONG, **FUSED),
    "gdn bare": _training("triton", "prepare_gdn scan gradients", "gdn", 70, **BARE),
    "gdn float16": _training(
        "triton", f"normalise measure choose_factors multiply {_WARP} scan gradients", "gdn", 70, dtype=torch.float16
    ),
    "kda split": _training("triton", f"{_KDA} summarise chain", "kda", LONG, **FUSED),
    "kda bare": _training("triton", _KDA, "kda", 70, **BARE),
    "hopper fused": _training(
        "gluon", "gdn_fused_sm90 scan_sm90 gdn_gradients_sm90", "gdn", RAGGED, heads=(12, 24), **FUSED
    ),
    "hopper split": _training(
        "gluon", f"{_WARP} summarise_sm90 chain scan_sm90 gdn_gradients_sm90", "gdn", LONG, **FUSED
    ),
    "hopper narrow": _training(
        "gluon", f"{_WARP} scan_sm90 gdn_gradients_sm90", "gdn", 300, heads=(12, 24), sizes=(96, 72)
    ),
    "hopper kda": _training(
        "gluon", "prepare_kda_sm90 scan kda_gradients_sm90", "kda", RAGGED, heads=(16, 16), **FUSED
    ),
    "decoding": Scenario(decoding, "triton", "decode_kernel"),
    "mla": Scenario(functools.partial(attending, DTYPE), "triton", "attend combine"),
    "mla fp8": Scenario(functools.partial(attending, torch.float8_e4m3fn), "triton", "attend combine"),
    "hopper mla": Scenario(functools.partial(attending, DTYPE), "gluon", "attend_sm90 attend_sm90_wide combine"),
    "hopper mla fp8": Scenario(functools.partial(attending, torch.float8_e4m3fn), "gluon", "attend_sm90 combine"),
    "layers": Scenario(
        layers,
        "triton",
        "conv_forward_kernel conv_backward_kernel conv_update_kernel conv_transpose_kernel number_tokens "
        "norm_forward_kernel norm_backward_kernel",
    ),
}
