"""Runs a chunk op on one chosen set of kernels, in 16 bits too, and asserts that they ran.

Without a GPU, the interpreter is taught bfloat16, and the model of Gluon stands in for the card.
"""

import contextlib
import dataclasses
from unittest import mock

import fla_bundle
import pytest
import torch
import torch.distributed as dist
from fla_bundle.native.delta_rule.chunk import plan
from fla_bundle.native.delta_rule.ranks import exchange
from fla_bundle.native.runtime import hardware, launch

from support import gluon_model
from support.bfloat16 import allow_16_bits
from support.cards import this_card, without_replays
from support.delta_rule import CHUNK, DEVICE, GPU, TOKENS

HOPPER = hardware.Hardware("cuda", "sm90", 132, 227 * 1024, (3, 6))
PORTABLE_SETS = ["portable", "split", "context parallel"]
HOPPER_SETS = ["gluon", "gluon staged", "gluon split", "gluon context parallel"]
WITHOUT_LEADS = "gluon split without leads"  # Only GDN's split can have leads, so KDA needs no such set.
MMA_SYNC_SETS = ["mma.sync", "mma.sync split", *["mma.sync context parallel"] * GPU]
GLUON_SETS = [*HOPPER_SETS, WITHOUT_LEADS, *MMA_SYNC_SETS]
SETS = [(kind, name) for kind in ("gdn", "kda") for name in PORTABLE_SETS + MMA_SYNC_SETS]
# The model is slow, so it leaves out two sets whose kernels are those of the variant's time split.
_AS_IN_THE_SPLIT = [] if GPU else [("gdn", "gluon context parallel"), ("kda", "gluon staged")]
SETS += [(kind, name) for kind in ("gdn", "kda") for name in HOPPER_SETS if (kind, name) not in _AS_IN_THE_SPLIT]
SETS += [("gdn", WITHOUT_LEADS)] * GPU
RANKS = 4
# With these, a call of four chunks and few heads is split along time, as finely as on a large GPU.
FINELY_SPLIT = {"shortest_segment": 1, "sm_count": 132}
# Hopper's scans. On one SM, no sequence is a straggler.
FUSED_PLAN = {"fuses": True, "fills_gpu": True, "may_split": False, "sm_count": 1}
STAGED_PLAN = {"fuses": False, "fills_gpu": False, "may_split": False}


def on_set(name, *values):
    """A test's parameters, marked if the set needs the model of Gluon."""
    return pytest.param(*values, marks=[pytest.mark.gluon_model] * (name in GLUON_SETS))


EVERY_SET = [on_set(name, kind, name) for kind, name in SETS]


@contextlib.contextmanager
def launches():
    """Yields a list that receives the name of each kernel that is started on a grid that has programs."""
    names, start = [], launch.start

    def noting(kernel, device, grid, args, constants):
        names.extend([kernel.__name__] * bool(grid[0]))
        return start(kernel, device, grid, args, constants)

    with without_replays(), mock.patch.object(launch, "start", noting):
        yield names


def is_gluon(kernel_name):
    return kernel_name.endswith(("_sm80", "_sm90", "_gluon"))


def gluon_set_of(card):
    return "sm80" if card.has_mma_sync else card.arch


def use_gluon(patch, arch):
    """The set "sm80" or "sm90". Without a GPU, the model takes its Gluon kernels, and the interpreter the others."""
    if GPU:
        return None if gluon_set_of(this_card()) == arch else pytest.skip(f"needs a card that runs the set {arch}")
    assert gluon_model.is_allowed, "a test that runs on the model must be marked `gluon_model`"
    start, card = launch.start, dataclasses.replace(this_card(), arch=arch)

    def on_the_model(kernel, device, grid, args, constants):
        if not is_gluon(kernel.__name__):
            return start(kernel, device, grid, args, constants)
        is_persistent = "gradients" in kernel.__name__  # With two programs, each takes several items.
        gluon_model.run(kernel, (min(grid[0], 2),) if is_persistent else grid, *args, **constants)

    allow_16_bits(patch)
    patch.setattr(hardware, "describe", lambda device: card)
    patch.setattr(launch, "start", on_the_model)


@contextlib.contextmanager
def across_ranks(op):
    """Yields `op` on one sequence that is divided among RANKS, which take turns in this process. A rank needs the maps
    of those before it, and the gradients of those after it, which is the order in which autograd comes to them."""
    gathered = {}

    def to_owners(context, mine):
        """Each rank owns every head."""
        everyone = gathered.setdefault(mine.shape, mine.new_zeros(RANKS, *mine.shape))
        everyone.data[context.rank] = mine
        return everyone

    def run(output_final_state=False, initial_state=None, **x):
        assert initial_state is None and not output_final_state
        gathered.clear()
        outputs = []
        for rank in range(RANKS):
            with mock.patch.multiple(dist, get_rank=lambda _, rank=rank: rank, get_world_size=lambda _: RANKS):
                context = fla_bundle.build_cp_context(torch.tensor([0, x["q"].shape[1]], device=DEVICE), None)
            outputs.append(op(**x | {name: context.shard(x[name]) for name in TOKENS}, cp_context=context)[0])
        return torch.cat(outputs, 1), None

    with mock.patch.multiple(
        exchange, to_owners=to_owners, from_owners=lambda context, states, _: states[context.rank]
    ):
        yield run


def choices_of(name):
    """For `plan.override`."""
    if "split" in name:
        return FINELY_SPLIT | {"leads": name != WITHOUT_LEADS}
    return {"gluon": FUSED_PLAN, "gluon staged": STAGED_PLAN}.get(name, {})


def kernels_of(kind, name):
    """The names of a set's scan and summary."""
    if not name.startswith("gluon"):
        return ("scan_sm80", "summarise_sm80") if name in MMA_SYNC_SETS else ("scan", "summarise")
    is_staged = name == "gluon staged" or (kind, name) == ("kda", "gluon split")
    return ("scan_sm90", "summarise") if is_staged else ("fused_scan_sm90", "fused_summarise_sm90")


@contextlib.contextmanager
def kernel_set(kind, name):
    """Yields the op. A set that splits needs four chunks and few heads."""
    arch = "sm80" if name in MMA_SYNC_SETS else "sm90" if name in GLUON_SETS else None
    is_split, is_shared = "split" in name, "context parallel" in name

    def op(**x):
        return CHUNK[kind](**x, backend="gluon" if arch else "triton", time_split=is_split or name == "gluon")

    choices = choices_of(name)
    with pytest.MonkeyPatch.context() as patch, plan.override(**choices):
        use_gluon(patch, arch) if arch else allow_16_bits(patch)
        with launches() as names, across_ranks(op) as divided:
            yield divided if is_shared else op

    ran, (scan, summary) = set(names), kernels_of(kind, name)
    assert any(map(is_gluon, ran)) == bool(arch) and scan in ran, ran
    assert ("chain_slots" in ran) == is_shared, ran
    assert ("chain" in ran, summary in ran) == (is_split, is_split or is_shared), ran
    if is_split and scan == "fused_scan_sm90":
        assert (names.index(scan) < names.index(summary)) == choices["leads"], names
