"""Context parallel with real processes on gloo: every rank's outputs and gradients equal one device's.

Each test starts its ranks as copies of this file. Where there is a GPU they all share it.
"""

import datetime
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

if __name__ == "__main__":
    from support import cards
    from support.bundle import import_source_tree

    torch.set_num_threads(1)
    import_source_tree()
    cards.run_as(None)

import fla_bundle
from fla_bundle.native.delta_rule.chunk import plan
from support.delta_rule import CHUNK, DEVICE, DTYPE, FUSED, GPU, TOKENS, assert_close, bound_for, exact, make
from support.kernel_sets import FINELY_SPLIT, launches

# 160 tokens. With four ranks the first packing has a sequence over three of them, and one that ends on a rank's edge.
PACKINGS = [[7, 100, 13, 0, 40], [160], [40, 40, 80], [39, 2, 1, 117, 1]]


def compare(kind, backend, layout, lengths, group=None, **options):
    x = make(kind, lengths, **FUSED, **options, initial_state=None, output_final_state=False)
    x["beta"] -= 3  # weak writes, so that a state still matters several ranks later
    names = [*TOKENS, "A_log", "dt_bias"]
    d_o = make(kind, lengths, seed=1, **FUSED, **options)["v"]
    whole = {name: x[name].double().requires_grad_() for name in names}
    o = exact(**{**x, **whole})[0]
    expected = {"o": o, **dict(zip(names, torch.autograd.grad(o, list(whole.values()), d_o.double()), strict=True))}

    context = fla_bundle.build_cp_context(x.pop("cu_seqlens"), group, layout=layout)
    mine = {name: (context.shard(x[name]) if name in TOKENS else x[name]).requires_grad_() for name in names}
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        o, final = CHUNK[kind](**{**x, **mine}, cp_context=context, backend=backend)
        actual = {
            "o": o,
            **dict(zip(names, torch.autograd.grad(o, list(mine.values()), context.shard(d_o)), strict=True)),
        }
    for name in expected:
        if name in ("A_log", "dt_bias"):
            dist.all_reduce(actual[name], group=group)
        else:
            expected[name] = context.shard(expected[name])
    assert final is None
    assert_close(actual, expected, bound_for(DTYPE))
    (HV, V), K, parts = x["v"].shape[2:], x["k"].shape[3], len(context.parts)
    sent, received = ([call.args[side].shape for call in exchange.call_args_list] for side in (1, 0))
    assert sent[::2] == [(HV, parts, K, V + K), (HV, parts, K, V)] and received[1::2] == [(HV, parts, K, V)] * 2
    assert all(shape[0] < HV + context.world_size for shape in sent + received)


def refusals():
    def refused(message, function, *args, **kwargs):
        with (
            mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError),
            pytest.raises(ValueError, match=message),
        ):
            function(*args, **kwargs)

    def bounds(*values):
        return torch.tensor(values, device=DEVICE)

    build, ranks = fla_bundle.build_cp_context, dist.get_world_size()
    refused(f"multiple of {ranks} .* got 9", build, bounds(0, 9), None)
    refused(f"multiple of {2 * ranks} .* got {ranks}", build, bounds(0, ranks), None, layout="zigzag")
    refused("got 0", build, bounds(0, 0), None)
    refused("must start at 0", build, bounds(4, 8), None)
    refused("must not decrease", build, bounds(0, 9, 8), None)
    refused("layout must be", build, bounds(0, 8), None, layout="striped")
    context = build(bounds(0, 8 * ranks), None)
    x = make("gdn", 8, initial_state=None, output_final_state=False, cp_context=context)
    refused("initial_state", CHUNK["gdn"], **{**x, "initial_state": make("gdn", 8)["initial_state"]})
    refused("output_final_state", CHUNK["gdn"], **{**x, "output_final_state": True})
    refused("use_graph", CHUNK["gdn"], **x, use_graph=True)
    refused("backend='upstream'", CHUNK["gdn"], **x, backend="upstream")
    refused("this rank's 8 tokens, got 9", CHUNK["gdn"], **{**x, **{n: make("gdn", 9)[n] for n in TOKENS}})


def nan_stays_in_its_sequence(backend):
    """The second sequence starts in the second of four slots, and ends in the third."""
    x = make("gdn", [12, 8, 12], initial_state=None, output_final_state=False)
    x["v"][:, 0] = torch.nan
    context = fla_bundle.build_cp_context(x.pop("cu_seqlens"), None, layout="zigzag")
    o = CHUNK["gdn"](**x | {name: context.shard(x[name]) for name in TOKENS}, cp_context=context, backend=backend)[0]
    assert torch.equal(o.isnan().flatten(2).any(2), context.shard(torch.arange(32, device=DEVICE)[None] < 12))


def torch_route():
    refusals()
    nan_stays_in_its_sequence("torch")
    for layout in ("contiguous", "zigzag"):
        for number, lengths in enumerate(PACKINGS):
            compare(["gdn", "kda"][number % 2], "torch", layout, lengths)
    if dist.get_world_size() == 4:
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        compare("kda", "torch", "contiguous", PACKINGS[0], groups[dist.get_rank() % 2])


def triton_route():
    nan_stays_in_its_sequence("triton")
    compare("gdn", "triton", "contiguous", [7, 2500, 93] if GPU else [7, 25])
    compare("kda", "triton", "zigzag", [7, 2500, 93] if GPU else [3, 29])
    with plan.override(**FINELY_SPLIT), launches() as ran:
        compare("gdn", "triton", "contiguous", [400], heads=(1, 1), sizes=(16, 16))
    assert ran.count("summarise") == 2 and ran.count("scan") == 3 and "chain" in ran, "nothing is summarised twice"
    if GPU:  # with the card's own kernels, if it has any
        compare("gdn", "auto", "zigzag", [7, 300, 93])
        compare("kda", "auto", "contiguous", [7, 300, 93])


@pytest.mark.parametrize(("scenario", "ranks"), [("torch_route", 2), ("torch_route", 4), ("triton_route", 2)])
def test_every_rank_matches_one_device(scenario, ranks, tmp_path):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    logs = [tmp_path / f"rank{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, __file__, scenario, str(rank), str(ranks), str(tmp_path / "store")]
            with log.open("w") as output:
                processes.append(subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT))
        codes = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text()[-2000:] for log in logs)


if __name__ == "__main__":
    scenario, rank, ranks, store = sys.argv[1:]
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, int(ranks)),
        rank=int(rank),
        world_size=int(ranks),
        timeout=datetime.timedelta(minutes=5),
    )
    {"torch_route": torch_route, "triton_route": triton_route}[scenario]()
    dist.destroy_process_group()
