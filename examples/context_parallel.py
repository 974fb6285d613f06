#!/usr/bin/env python3
"""Trains a small Qwen3.5 with one packed batch divided among ranks, and checks its loss against a single device's.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

With a GPU for each rank it uses NCCL. Otherwise it uses gloo, and the ranks share the GPUs or run on the CPU.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import kernels
import torch
import torch.distributed as dist
import transformers


def start() -> torch.device:
    if "LOCAL_RANK" not in os.environ:
        sys.exit("error: start this with torchrun, as --help shows")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def small_model() -> Any:
    config = transformers.Qwen3_5TextConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "build",
        nargs="?",
        type=lambda text: Path(text).expanduser(),
        default=Path(__file__).resolve().parents[1] / "build",
    )
    parser.add_argument("--layout", choices=["contiguous", "zigzag"], default="contiguous")
    args = parser.parse_args()
    if not any(args.build.glob("torch-*")):
        sys.exit(f"error: {args.build} holds no build; `make build` makes one")
    fla, device = kernels.get_local_kernel(args.build), start()

    torch.manual_seed(0)
    model = small_model().to(device)
    fla.kernelize(model)
    replica = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # Every rank has the same batch of three packed sequences, and takes its own tokens from it.
    T = 256 * dist.get_world_size()
    cu_seqlens = torch.tensor([0, 100, T - 120, T], device=device)
    input_ids = torch.randint(256, (1, T)).to(device)
    context = fla.build_cp_context(cu_seqlens, dist.group.WORLD, layout=args.layout)

    with torch.no_grad():  # On one device, a label at a sequence's start must be left out by hand.
        labels = input_ids.index_fill(1, cu_seqlens[:-1], -100)
        expected = model(input_ids, labels=labels, cu_seq_lens_q=cu_seqlens).loss

    losses = []
    for step in range(8):
        loss = replica(**context.model_inputs(input_ids, labels=input_ids)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach() / context.world_size)
        dist.all_reduce(losses[-1])
        if context.rank == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
    error = (losses[0] / expected - 1).abs()
    dist.destroy_process_group()
    if not error < 1e-3:
        sys.exit(f"error: the first loss should be {expected:.4f}")
    if context.rank == 0:
        print(f"The first loss is within {error:.1e} of a single device's.")


if __name__ == "__main__":
    main()
