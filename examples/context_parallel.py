#!/usr/bin/env python3
"""One training step of Gated DeltaNet with the tokens divided among ranks, checked against a single device.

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
import torch.nn.functional as F
from torch import Tensor


def start() -> torch.device:
    if "LOCAL_RANK" not in os.environ:
        sys.exit("error: start this with torchrun, as --help shows")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def step(fla: Any, inputs: list[Tensor], d_o: Tensor, **where: Any) -> list[Tensor]:
    """The output and the inputs' gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    o, _ = fla.chunk_gated_delta_rule(*leaves, use_qk_l2norm_in_kernel=True, **where)
    return [o.detach(), *torch.autograd.grad(o, leaves, d_o)]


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

    # Every rank makes the same batch of three packed sequences. A real job would load only its own tokens.
    torch.manual_seed(0)
    T, dtype = 512 * dist.get_world_size(), torch.bfloat16 if device.type == "cuda" else torch.float32
    cu_seqlens = torch.tensor([0, 100, T - 200, T], device=device)
    q, k, v, d_o = (torch.randn(1, T, heads, 128).to(device, dtype) for heads in (2, 2, 4, 4))
    g, beta = -F.softplus(torch.randn(1, T, 4) - 6).to(device), torch.rand(1, T, 4).to(device, dtype)
    batch = [q, k, v, g, beta]

    context = fla.build_cp_context(cu_seqlens, dist.group.WORLD, layout=args.layout)
    mine = step(fla, [context.shard(tensor) for tensor in batch], context.shard(d_o), cp_context=context)

    expected = [context.shard(tensor).float() for tensor in step(fla, batch, d_o, cu_seqlens=cu_seqlens)]
    error = torch.stack([(a - b).norm() / b.norm() for a, b in zip(mine, expected, strict=True)]).max()
    print(f"rank {context.rank}: output and gradients are within {error:.1e} of a single device's\n", end="")
    dist.destroy_process_group()
    if not error < 8e-3:
        sys.exit("error: that is too far")


if __name__ == "__main__":
    main()
