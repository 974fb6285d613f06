"""A block sharded over two gloo ranks against one process. Each rank is this file, run as a script."""

import datetime
import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import cards
from support.bundle import ROOT, import_source_tree

RANKS = 2
# The contiguous layout cuts after token 16; zigzag cuts after 8, 16 and 24.
BLOCKS = {
    "qwen3_5": ("contiguous", [5, 27]),
    "qwen3_next": ("contiguous", [15, 2, 15]),  # one token of a sequence lies before the cut
    "olmo_hybrid": ("contiguous", [16, 16]),  # a sequence ends on the cut
    "kimi_linear": ("zigzag", [6, 20, 6]),
}
CONVOLUTIONS = {
    "one sequence": ("contiguous", [12], 1),
    "parts shorter than the filter": ("zigzag", [1, 7], 1),
    "dilated": ("zigzag", [3, 0, 13], 2),
}


def context_for(layout, lengths):
    import fla_bundle as fla
    from support.layer_ops import DEVICE

    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    return fla.build_cp_context(bounds, dist.group.WORLD, layout=layout)


def sharding_errors(whole, sharded, x, parameters, context):
    """`whole` takes all of `x` [1, T, channels], and `sharded` this rank's tokens."""
    from support.layer_ops import relative_error

    x, local = x.requires_grad_(), context.shard(x).detach().requires_grad_()
    expected = whole(x)
    cotangent = torch.randn(expected.shape).to(x.device)
    dx, *dparameters = torch.autograd.grad(expected, [x, *parameters.values()], cotangent)
    got = sharded(local)
    dlocal, *shares = torch.autograd.grad(got, [local, *parameters.values()], context.shard(cotangent))
    errors = {"output": relative_error(got, context.shard(expected)), "x": relative_error(dlocal, context.shard(dx))}
    for name, share, total in zip(parameters, shares, dparameters, strict=True):
        share = share.contiguous()
        dist.all_reduce(share)
        errors[name] = relative_error(share, total)
    return errors


def block_errors(name, layout, lengths):
    from support.models import DEVICE, HIDDEN, build, linear_block, switched

    block, context = linear_block(build(name)), context_for(layout, lengths)

    def whole(x):
        return torch.cat([block(sequence) for sequence in x.split(lengths, 1)], 1)

    def sharded(x):
        with switched(block):
            return block(x, cp_context=context)

    x = torch.randn(1, sum(lengths), HIDDEN).to(DEVICE)
    return sharding_errors(whole, sharded, x, dict(block.named_parameters()), context)


def convolution_errors(layout, lengths, dilation):
    import fla_bundle as fla
    from support.layer_ops import DEVICE, convolution

    torch.manual_seed(0)
    x, weight, context = torch.randn(1, sum(lengths), 8), torch.randn(8, 4), context_for(layout, lengths)
    options = {"weight": weight.to(DEVICE).requires_grad_(), "activation": "silu", "dilation": dilation}
    return sharding_errors(
        lambda x: convolution(x.mT, lengths=lengths, **options).mT,
        lambda x: fla.causal_conv1d_fn(x.mT, cp_context=context, **options).mT,
        x.to(DEVICE),
        {"weight": options["weight"]},
        context,
    )


def refusals():
    import transformers
    from support.models import DEVICE, HIDDEN, build, cache_keyword, linear_block, switched

    model, context, messages = build("qwen3_5"), context_for("contiguous", [16]), []
    block = linear_block(model)
    for tokens, kwargs in (16, {}), (8, {cache_keyword(block): transformers.DynamicCache(config=model.config)}):
        with switched(block), pytest.raises(ValueError) as refusal:
            block(torch.randn(1, tokens, HIDDEN, device=DEVICE), cp_context=context, **kwargs)
        messages.append(str(refusal.value))
    return messages


def run_rank(rank, store):
    import_source_tree()
    cards.run_as(None)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS, timeout=timeout)
    results = {name: block_errors(name, *case) for name, case in BLOCKS.items()}
    results |= {name: convolution_errors(*case) for name, case in CONVOLUTIONS.items()}
    print(json.dumps({**results, "refusals": refusals()}))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    logs, processes = [folder / f"{rank}.log" for rank in range(RANKS)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as out, log.with_suffix(".err").open("w") as err:
                command = [sys.executable, __file__, str(rank), str(folder / "store")]
                processes.append(subprocess.Popen(command, env=env, stdout=out, stderr=err))
        codes = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0] * RANKS, "\n".join(log.with_suffix(".err").read_text()[-3000:] for log in logs)
    return [json.loads(log.read_text().splitlines()[-1]) for log in logs]


@pytest.mark.parametrize("case", [*BLOCKS, *CONVOLUTIONS])
def test_outputs_and_gradients_on_every_rank_equal_one_process(ranks, case):
    from support.models import BOUND

    for rank in ranks:
        assert all(error < BOUND for error in rank[case].values()), rank[case]


def test_unsharded_tokens_and_a_cache_are_refused(ranks):
    for rank in ranks:
        assert "x must hold this rank's 8 tokens, got 16" in rank["refusals"][0]
        assert "use_cache=False" in rank["refusals"][1]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
