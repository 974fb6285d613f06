"""Calls on ragged inputs that together start every kernel but gfx950's. Each takes a backend and returns results."""

import functools
from typing import NamedTuple

import fla_bundle as fla
import pytest
import torch

from support import mla
from support.cards import this_card
from support.delta_rule import BARE, CHUNK, DEVICE, DTYPE, FUSED, RECURRENT, UPDATE, make, on, results
from support.kernel_sets import across_ranks, gluon_set_of
from support.steps import STEP, make_step

RAGGED, LONG = [65, 0, 7, 300], [2050, 0, 1, 70]
EVEN = [65, 0, 7, 330, 300, 290, 280]  # With 24 heads, RAGGED has a straggler and this has none.
LATENT_CASES = [
    mla.Case((0, 1, 65, 3000)),
    mla.Case((260, 2, 700), queries=(4, 8, 3), page_size=16),
    *(mla.Case((0, 450), heads=heads, splits=1) for heads in (16, 32, 64)),  # Long enough to go round the ring.
]


class Scenario(NamedTuple):
    run: object
    backend: str
    kernels: str
    gluon_set: str | None = None  # The one that the card must run.


def training(kind, lengths, backend, **options):
    return list(results(on(backend, CHUNK[kind]), make(kind, lengths, **options), gradients=True).values())


def dividing(backend):
    """Each rank's part is long enough to be split."""
    found = []
    for kind, op in CHUNK.items():
        with across_ranks(on(backend, op)) as divided:
            x = make(kind, 4 * 2050, batch=1, heads=(2, 2), initial_state=None, output_final_state=False)
            x["beta"] *= 0.01  # Weak writes and gates let a state matter several ranks later.
            found += results(divided, x | {"g": x["g"] * 1e-3}, gradients=True).values()
    return found


def decoding(backend):
    found = []
    for kind in RECURRENT:
        x = make(kind, [3, 0, 1], **FUSED) | {"backend": backend}
        found += [*RECURRENT[kind](**x), *RECURRENT[kind](**x | {"initial_state": None})]
        del x["output_final_state"]
        pool = x.pop("initial_state")
        found += [UPDATE[kind](state=pool, state_indices=torch.tensor([2, 7, -1], device=DEVICE), **x), pool]
    return found


def serving(backend):
    """Prompts beside decode steps and padding, with a checkpoint; and a block's step."""
    found, rows = [], torch.tensor([[2, 0, -1, 9], [2, 1, 0, 9], [0, 64, 0, 0], [-1, 3, -1, -1]], device=DEVICE)
    rows = dict(
        zip(["state_indices", "final_state_indices", "checkpoint_offsets", "checkpoint_indices"], rows, strict=True)
    )
    for kind in UPDATE:
        x = make(kind, [1, 150, 20, 2], heads=(12, 24)) | rows | {"backend": backend}
        pool, _, step = x.pop("initial_state"), x.pop("output_final_state"), make_step(kind, 2, 1)
        found += [UPDATE[kind](state=pool, **x), pool, STEP[kind](**step, backend=backend), step["state"]]
    y = x["k"].flatten(2).mT
    pool, more = y[:, :, :4].repeat(4, 1, 1), {"cu_seqlens": x["cu_seqlens"], "backend": backend}
    return [*found, fla.causal_conv1d_update(y, pool, y[0, :, :4], **rows, **more), pool]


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


def _training(gluon_set, kernels, kind, lengths, **options):
    kernels += " fill_tables clear_padding" * isinstance(lengths, list)
    run = functools.partial(training, kind, lengths, **options)
    return Scenario(run, "gluon" if gluon_set else "triton", kernels, gluon_set)


def _attending(gluon_set, kernels, cache_dtype=DTYPE):
    run = functools.partial(attending, cache_dtype)
    return Scenario(run, "gluon" if gluon_set else "triton", f"{kernels} combine", gluon_set)


_KDA, _WARP = "fill_levels prepare_kda scan gradients", "prepare_gdn_in_a_warp"
_HOPPER_GDN, _MMA_SYNC_GDN = "fused_scan_sm90 gdn_gradients_sm90", f"{_WARP} scan_sm80 gdn_gradients_sm80"
_HOPPER_KDA, _HOPPER_SPLIT = "fused_scan_sm90 kda_gradients_sm90", "fused_summarise_sm90 chain"
_FLOAT16 = "normalise measure choose_factors apply_factor"
_MMA_SYNC_KDA = "prepare_kda_gluon scan_sm80 fill_levels gradients"
_SERVING = "decode_kernel fill_tables number_tokens conv_forward_kernel conv_update_kernel"
SCENARIOS = {
    "gdn split": _training(None, f"{_WARP} summarise chain scan gradients", "gdn", LONG, **FUSED),
    "gdn bare": _training(None, f"{_WARP} prepare_gdn scan gradients", "gdn", 70, **BARE),
    "gdn float16": _training(None, f"{_FLOAT16} {_WARP} scan gradients", "gdn", 70, dtype=torch.float16),
    "kda split": _training(None, f"{_KDA} summarise chain", "kda", LONG, **FUSED),
    "kda bare": _training(None, _KDA, "kda", 70, **BARE),
    "hopper even": _training("sm90", _HOPPER_GDN, "gdn", EVEN, heads=(12, 24), **FUSED),
    "hopper bare": _training("sm90", _HOPPER_GDN, "gdn", 450, batch=3, heads=(12, 24), **BARE),
    "hopper straggler": _training("sm90", _HOPPER_GDN, "gdn", RAGGED, heads=(12, 24), **FUSED),
    "hopper split": _training("sm90", f"{_HOPPER_SPLIT} {_HOPPER_GDN}", "gdn", LONG, **FUSED),
    "hopper leads": _training("sm90", f"{_HOPPER_SPLIT} {_HOPPER_GDN}", "gdn", 1100, batch=1, heads=(16, 32)),
    "hopper narrow": _training("sm90", _HOPPER_GDN, "gdn", 300, batch=2, heads=(14, 28), sizes=(96, 72)),
    "hopper staged": _training(
        "sm90", f"{_WARP} scan_sm90 gdn_gradients_sm90", "gdn", [300, 70], heads=(12, 24), **FUSED
    ),
    "hopper float16": _training("sm90", f"{_FLOAT16} {_HOPPER_GDN}", "gdn", EVEN, heads=(12, 24), dtype=torch.float16),
    "hopper kda": _training("sm90", _HOPPER_KDA, "kda", RAGGED, heads=(12, 24), **FUSED),
    "hopper kda split": _training(
        "sm90", "prepare_kda_gluon summarise chain scan_sm90 kda_gradients_sm90", "kda", LONG, **FUSED
    ),
    "hopper context parallel": Scenario(
        dividing, "gluon", f"{_HOPPER_SPLIT} {_HOPPER_GDN} {_HOPPER_KDA} halve_maps chain_slots", "sm90"
    ),
    "hopper wide values": _training(
        "sm90", f"{_HOPPER_SPLIT} fused_scan_sm90 gdn_gradients_sm80", "gdn", 1100, heads=(2, 4), sizes=(96, 192)
    ),
    "mma.sync split": _training("sm80", f"{_MMA_SYNC_GDN} summarise_sm80 chain", "gdn", LONG, **FUSED),
    "mma.sync narrow": _training(
        "sm80", f"{_MMA_SYNC_GDN} prepare_gdn", "gdn", 300, heads=(12, 24), sizes=(96, 72), **BARE
    ),
    "mma.sync float16": _training(
        "sm80", f"{_FLOAT16} {_MMA_SYNC_GDN}", "gdn", 300, heads=(12, 24), dtype=torch.float16
    ),
    "mma.sync kda": _training("sm80", f"{_MMA_SYNC_KDA} summarise_sm80 chain", "kda", LONG, **FUSED),
    "context parallel": Scenario(dividing, "triton", f"{_WARP} {_KDA} summarise chain halve_maps chain_slots"),
    "decoding": Scenario(decoding, "triton", "decode_kernel"),
    "hopper serving": Scenario(serving, "auto", f"{_SERVING} fused_scan_sm90 prepare_kda_gluon scan_sm90", "sm90"),
    "mma.sync serving": Scenario(serving, "auto", f"{_SERVING} {_WARP} prepare_kda_gluon scan_sm80", "sm80"),
    "mla": _attending(None, "attend"),
    "mla fp8": _attending(None, "attend", torch.float8_e4m3fn),
    "hopper mla": _attending("sm90", "attend_sm90 attend_sm90_wide"),
    "hopper mla fp8": _attending("sm90", "attend_sm90 attend_sm90_wide", torch.float8_e4m3fn),
    "mma.sync mla": _attending("sm80", "attend_sm80"),
    "layers": Scenario(
        layers,
        "triton",
        "conv_forward_kernel conv_backward_kernel conv_update_kernel conv_transpose_kernel number_tokens "
        "norm_forward_kernel norm_backward_kernel",
    ),
}


def scenario_for_this_card(name):
    scenario = SCENARIOS[name]
    if scenario.gluon_set not in (None, gluon_set_of(this_card())):
        pytest.skip(f"needs a card that runs the set {scenario.gluon_set}")
    return scenario
