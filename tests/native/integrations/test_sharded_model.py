"""A whole model across gloo ranks against one process. The ranks are forked from one copy of this file."""

import copy
import datetime
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

if __name__ in ("__main__", "__mp_main__"):
    from support import cards
    from support.bundle import import_source_tree

    import_source_tree()
    cards.run_as(None)

import fla_bundle as fla
from fla_bundle.native.attention import attend_across_ranks
from fla_bundle.native.step import api as steps
from support.layer_ops import DEVICE, relative_error
from support.models import BOUND, CACHE, IS_OLD_STACK, PACKABLE, build, build_vision_language, switched, tokens
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# With four ranks in the contiguous layout, one sequence crosses three of them and one ends on a rank's edge.
LENGTHS = [3, 0, 19, 2, 8]
REFUSED = {"qwen4", "qwen4_moe", "qwen4_exp", "glm5_next", *["lfm2", "lfm2_moe"] * IS_OLD_STACK}
MODELS = {2: [name for name in PACKABLE if name not in REFUSED] + ["vision-language"], 4: ["qwen3_5", "kimi_linear"]}
MISMATCHES = {
    "cu_seqlens": "every rank needs the same cu_seqlens, but 0 and 1 differ",
    "layout": "the same layout",
    "gradients": "the same gradient mode",
    "tokens": "on rank 1: the input must be this rank's tokens, [1, 16], got [1, 32]",
    "positions": "on rank 1: position_ids must be the context's",
    "mask": "on rank 1: attention_mask may hide nothing",
    "cache": "on rank 1: a cache cannot be used",
    "bounds": "on rank 1: cu_seq_lens_q must be the bounds",
    "labels": "labels need shift_labels",
}


def context_for(layout="contiguous", lengths=LENGTHS):
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)
    return fla.build_cp_context(bounds, dist.group.WORLD, layout=layout)


def one_by_one(model, ids, labels):
    """The logits and the loss, with each sequence alone."""
    pieces = [pair for pair in zip(ids.split(LENGTHS, 1), labels.split(LENGTHS, 1), strict=True) if pair[0].numel()]
    logits = [model(piece, use_cache=False).logits for piece, _ in pieces]
    targets = torch.cat([piece[0, 1:] for _, piece in pieces])
    return torch.cat(logits, 1), torch.nn.functional.cross_entropy(torch.cat([x[0, :-1] for x in logits]), targets)


def model_errors(name, layout, is_fully_sharded=False):
    # Two query heads share a key head, but four ranks then have one each.
    grouped = {"num_key_value_heads": 2} if name in ("qwen3_5", "lara_mini") else {}
    model = build_vision_language() if name == "vision-language" else build(name, **grouped)
    reference, context, ids = copy.deepcopy(model), context_for(layout), tokens(1, sum(LENGTHS))
    labels = ids.masked_fill(ids % 3 == 0, -100)
    logits, loss = one_by_one(reference, ids, labels)
    loss.backward()
    with switched(model):
        if is_fully_sharded:
            mesh = init_device_mesh(DEVICE, (context.world_size,))
            model.train().gradient_checkpointing_enable()
            for module in *model.model.layers, model:
                fully_shard(module, mesh=mesh)
        output = model(**context.model_inputs(ids, labels, reduce="mean" if is_fully_sharded else "sum"))
        output.loss.backward()
    total = output.loss.detach().clone()
    dist.all_reduce(total)
    errors = {"logits": relative_error(output.logits, context.shard(logits))}
    errors["loss"] = relative_error(total / (context.world_size if is_fully_sharded else 1), loss)
    for (key, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        if theirs.grad is not None and theirs.grad.norm() > 1e-6:
            if not is_fully_sharded:
                dist.all_reduce(ours.grad)
            errors[key] = relative_error(ours.grad.full_tensor() if is_fully_sharded else ours.grad, theirs.grad)
    return errors


def tensor_parallel_errors(folder):
    """Each step's logits, under the plan that transformers has for the model."""
    model, ids = build("qwen3_5", num_key_value_heads=2), tokens(1, 9)
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    model.save_pretrained(folder)
    dist.barrier()
    sharded = type(model).from_pretrained(folder, distributed_config={"tp_size": 2})
    weight = sharded.model.layers[0].linear_attn.in_proj_qkv.weight
    assert 2 * weight.to_local().numel() == weight.numel()
    with switched(sharded), mock.patch.object(steps, "gated_delta_net_step", wraps=steps.gated_delta_net_step) as step:
        found = sharded.generate(ids, **settings).logits
    assert step.call_count == 3
    return dict(enumerate(map(relative_error, found, model.generate(ids, **settings).logits)))


def attention_errors(heads, key_heads, window):
    torch.manual_seed(0)
    context, sizes = context_for("zigzag"), ((heads, 8), (key_heads, 8), (key_heads, 12))
    whole = [torch.randn(count, sum(LENGTHS), size).to(DEVICE).requires_grad_() for count, size in sizes]
    sequence, token = torch.tensor(LENGTHS).repeat_interleave(torch.tensor(LENGTHS)), torch.arange(sum(LENGTHS))
    distance = token[:, None] - token
    seen = (sequence[:, None] == sequence) & (distance >= 0) & (distance < (window or 99))
    q, k, v = (x.repeat_interleave(heads // len(x), 0) for x in whole)
    expected = (q @ k.mT * 0.3).masked_fill(~seen.to(DEVICE), -torch.inf).softmax(2) @ v
    mine = [context.shard(x).detach().requires_grad_() for x in whole]
    found = attend_across_ranks(*mine, context, 0.3, window)
    found, expected = ([y, *torch.autograd.grad(y.square().sum(), x)] for y, x in ((found, mine), (expected, whole)))
    return {n: relative_error(a, context.shard(b)) for n, (a, b) in enumerate(zip(found, expected, strict=True))}


def largest_saved(length):
    """The most bytes in any tensor that a step keeps for its backward."""
    model, context, sizes = build("kimi_linear"), context_for(lengths=[length - 5, 5]), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.untyped_storage().size()), lambda _: None)
    with switched(model), hooks:
        model(**context.model_inputs(tokens(1, length)))
    return max(sizes)


def refusal(mismatch, model):
    """Only rank 1 is at fault, but for the labels."""
    import transformers

    is_odd, ids = dist.get_rank() == 1, tokens(1, 32)
    choice = {"cu_seqlens": {"lengths": [16, 16]}, "layout": {"layout": "zigzag"}}.get(mismatch, {})
    inputs = context_for(**choice if is_odd else {}).model_inputs(ids)
    wrong = {
        "tokens": {"input_ids": ids},
        "positions": {"position_ids": torch.arange(16, device=DEVICE)[None]},
        "mask": {"attention_mask": torch.arange(16, device=DEVICE)[None] < 9},
        "cache": {CACHE: transformers.DynamicCache(config=model.config)},
        "bounds": {"cu_seq_lens_q": torch.tensor([0, 16], device=DEVICE)},
    }
    inputs |= {"labels": inputs["input_ids"]} if mismatch == "labels" else wrong.get(mismatch, {}) if is_odd else {}
    with torch.set_grad_enabled(not is_odd or mismatch != "gradients"), pytest.raises(ValueError) as error:
        model(**inputs)
    return str(error.value)


def run_rank(rank, ranks, folder):
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(f"{folder}/store{ranks}", ranks), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    errors = {}
    for name in MODELS[ranks]:
        for layout in ["contiguous", "zigzag"] if name in MODELS[4] else ["zigzag"]:
            errors[f"{name}, {layout}"] = model_errors(name, layout)
    for case in (2, 1, None), (6, 2, 5), (3, 3, 2):  # With four ranks, some have no head and some have two.
        errors[f"attention {case}"] = attention_errors(*case)
    results = {"errors": errors}
    if DEVICE == "cpu":  # FSDP needs collectives that gloo has only there.
        errors |= {f"{name}, FSDP": model_errors(name, "zigzag", is_fully_sharded=True) for name in MODELS[4]}
    if ranks == 2 and DEVICE == "cpu" and not IS_OLD_STACK:
        errors["tensor parallel"] = tensor_parallel_errors(f"{folder}/model")
    if ranks == 2:
        model = build("qwen3_5")
        with switched(model):
            results["refusals"] = {mismatch: refusal(mismatch, model) for mismatch in MISMATCHES}
        results["saved"] = [largest_saved(length) for length in (1024, 4096)]
    Path(folder, f"{ranks}-{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def test_every_rank_matches_one_process_and_hears_of_any_mismatch(tmp_path):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, __file__, tmp_path], env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
    for ranks, rank in [(count, rank) for count in MODELS for rank in range(count)]:
        results = json.loads((tmp_path / f"{ranks}-{rank}.json").read_text())
        assert len(results["errors"]) > len(MODELS[ranks]) + 3
        for case, errors in results["errors"].items():
            assert len(errors) > 3 and {key: e for key, e in errors.items() if not e < BOUND} == {}, (ranks, case)
        if ranks == 2:
            assert [name for name, text in MISMATCHES.items() if text not in results["refusals"][name]] == []
            assert results["saved"][1] < 4.5 * results["saved"][0]


if __name__ == "__main__":
    torch.set_num_threads(1)
    # A process that has used a GPU cannot fork, and one that imports transformers first need do so only once.
    method = "fork" if DEVICE == "cpu" else "spawn"
    for name in MODELS[2][:-1] if method == "fork" else ():
        build(name)
    for count in MODELS:
        torch.multiprocessing.start_processes(run_rank, (count, sys.argv[1]), nprocs=count, start_method=method)
