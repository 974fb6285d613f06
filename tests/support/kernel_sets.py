"""Runs a chunk op on one chosen set of kernels, in 16 bits too, and asserts that they ran.

Without a GPU, the interpreter is taught bfloat16, and the model of Gluon stands in for Hopper.
"""

import contextlib
import dataclasses
from unittest import mock

import fla_bundle
import pytest
import torch
import torch.distributed as dist
from fla_bundle.native import hardware, launch, replay
from fla_bundle.native.delta_rule import context_parallel, dispatch
from fla_bundle.native.delta_rule.chunk import plan, prepare, scan, summaries, support
from fla_bundle.native.delta_rule.chunk.gradients import launch as gradients

from support import gluon_model
from support.bfloat16 import teach_the_interpreter
from support.delta_rule import CHUNK, DEVICE, GPU, TOKENS

HOPPER = hardware.Hardware("cuda", "sm90", 132, 227 * 1024, (3, 6))
PORTABLE_SETS = ["portable", "split", "context parallel"]
GLUON_SETS = ["gluon", "fused", "gluon split", "gluon context parallel"]
SETS = {"gdn": [*PORTABLE_SETS, *GLUON_SETS], "kda": [*PORTABLE_SETS, "gluon"]}
EVERY_SET = [(kind, name) for kind in SETS for name in SETS[kind]]
RANKS = 4


@contextlib.contextmanager
def launches():
    """Yields a list that receives the name of each kernel that is started on a grid that has programs."""
    names = []

    class Names(list):
        def append(self, note):
            if isinstance(note, launch.Launched) and note.grid[0]:
                names.append(note.kernel.__name__)

    class Forgetful(dict):
        def get(self, key, default):
            return default

    # Every call is then seen for the first time, and so is neither recorded nor replayed.
    with (
        mock.patch.object(replay, "_replays", Forgetful()),
        mock.patch.object(launch.thread, "notes", Names()),
        torch.autograd.set_multithreading_enabled(False),  # so that the backward pass runs in this thread
    ):
        yield names


def model_hopper(patch):
    """Sends Hopper's kernels to the model, and leaves the others to the interpreter."""
    from fla_bundle.native.delta_rule.chunk.sm90 import gdn_scan

    on_hopper = gradients._sm90

    def run(kernel, device, grid, *args, **constants):
        if not kernel.__name__.endswith("_sm90"):
            return launch.launch(kernel, device, grid, *args, **constants)
        gluon_model.run(kernel, device, grid, *args, **constants)
        if launch.thread.notes is not None:
            launch.thread.notes.append(launch.Launched(kernel, device, grid, args, constants, None))

    def modelled(call, *others):
        two = dataclasses.replace(HOPPER, processors=2)  # so that a program takes several items
        on_hopper(call._replace(plan=call.plan._replace(hardware=two)), *others)

    patch.setattr(support, "sm90_unsupported", lambda *_: None)
    for module in gradients, prepare, scan, summaries, gdn_scan:
        patch.setattr(module, "launch", run)
    patch.setattr(gradients, "_sm90", modelled)
    patch.setattr(replay, "_replay_of", lambda *_: None)  # a replay would start the real kernels


def allow_16_bits(patch):
    if not GPU:
        teach_the_interpreter(patch)
        patch.setattr(support, "triton_unsupported", lambda *_: None)


def split_finely(patch):
    """A call of four chunks and few heads is then split along time, as finely as a large GPU would."""
    patch.setattr(plan, "_SHORTEST_SEGMENT", 1)
    patch.setattr(dispatch, "describe", lambda device: dataclasses.replace(hardware.describe(device), processors=132))


def across_ranks(op):
    """`op` on one sequence that is divided among RANKS, which take turns in this process. A rank needs the maps of
    those before it, and the gradients of those after it, which is the order in which autograd comes to them."""

    def run(output_final_state=False, initial_state=None, **x):
        assert initial_state is None and not output_final_state
        gathered, outputs = {}, []

        def gather(context, mine):
            everyone = gathered.setdefault(mine.shape, [torch.zeros_like(mine[0]) for _ in range(RANKS)])
            everyone[context.rank].data.copy_(mine[0])
            return dict(enumerate(everyone))

        context_parallel._gather.side_effect = gather
        for rank in range(RANKS):
            with mock.patch.multiple(dist, get_rank=lambda _, rank=rank: rank, get_world_size=lambda _: RANKS):
                context = fla_bundle.build_cp_context(torch.tensor([0, x["q"].shape[1]], device=DEVICE), None)
            outputs.append(op(**x | {name: context.shard(x[name]) for name in TOKENS}, cp_context=context)[0])
        return torch.cat(outputs, 1), None

    return run


@contextlib.contextmanager
def kernel_set(kind, name):
    """Yields the op. "split" needs four chunks and few heads."""
    is_gluon, is_split, is_shared = name in GLUON_SETS, "split" in name, "context parallel" in name
    if GPU and is_gluon and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm90")

    def op(**x):
        return CHUNK[kind](**x, backend="gluon" if is_gluon else "triton", time_split=is_split or name == "fused")

    with pytest.MonkeyPatch.context() as patch, launches() as names:
        allow_16_bits(patch)
        if is_gluon and not GPU:
            model_hopper(patch)
        if name == "fused":
            patch.setattr(plan, "_is_crowded", lambda *_: True)
            patch.setattr(plan, "_FEWEST_SEGMENTS", float("inf"))
        elif is_split:
            split_finely(patch)
        elif is_shared:
            patch.setattr(context_parallel, "_gather", mock.Mock())
        yield across_ranks(op) if is_shared else op

    ran = set(names)
    suffix = "_sm90" if is_gluon and kind == "gdn" else ""
    assert any(kernel.endswith("_sm90") for kernel in ran) == is_gluon, ran
    assert ("gdn_scan_sm90" if name == "fused" else "scan" + suffix) in ran, ran
    assert ("chain" in ran, "summarise" + suffix in ran) == (is_split, is_split or is_shared), ran
