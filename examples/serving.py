#!/usr/bin/env python3
"""A server's loop for one Gated DeltaNet layer: each batch mixes prompts and decode steps, in place on two pools."""

import argparse
from itertools import accumulate
from pathlib import Path

import kernels
import torch

H, HV, K, V, TAPS, ROWS = 2, 4, 128, 128, 4, 8
WIDTHS = [H * K, H * K, HV * V]
# For each batch, the tokens that each request brings. "a" arrives in two pieces, and "c" arrives late.
SCHEDULE = [{"a": 100, "b": 7}, {"a": 50, "b": 1}, {"a": 1, "b": 1, "c": 80}, {"a": 1, "c": 1}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", nargs="?", type=Path, default=Path(__file__).resolve().parents[1] / "build")
    fla = kernels.get_local_kernel(parser.parse_args().build.expanduser())
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

    weight = torch.randn(sum(WIDTHS), TAPS).bfloat16()
    conv_pool, pool = torch.empty(ROWS, TAPS - 1, sum(WIDTHS)).bfloat16().mT, torch.empty(ROWS, HV, V, K)
    options = {"use_qk_l2norm_in_kernel": True, "state_v_first": True}

    def heads_of(y: torch.Tensor) -> list[torch.Tensor]:
        return [part.unflatten(2, (-1, size)) for part, size in zip(y.mT.split(WIDTHS, 2), (K, K, V), strict=True)]

    rows, history = {"a": 5, "b": 0, "c": 2}, []
    for number, batch in enumerate(SCHEDULE):
        tokens = sum(batch.values())
        x, g, beta = (
            torch.randn(1, tokens, sum(WIDTHS)).bfloat16(),
            -torch.rand(1, tokens, HV) / 20,
            torch.rand(1, tokens, HV),
        )
        where = {
            "cu_seqlens": torch.tensor([0, *accumulate(batch.values())]),
            "state_indices": torch.tensor([rows[name] for name in batch]),
            "has_initial_state": torch.tensor([any(name in old for old in SCHEDULE[:number]) for name in batch]),
        }
        y = fla.causal_conv1d_update(x.mT, conv_pool, weight, None, "silu", **where)
        o = fla.gated_delta_rule_update(*heads_of(y), g, beta, pool, **where, **options)
        history.append([tensor[:, : batch["a"]] for tensor in (x, g, beta, o)])

    x, g, beta, served = (torch.cat(parts, 1) for parts in zip(*history, strict=True))
    alone, _ = fla.chunk_gated_delta_rule(
        *heads_of(fla.causal_conv1d_fn(x.mT, weight, None, "silu")), g, beta, **options
    )
    error = (served.float() - alone.float()).norm() / alone.float().norm()
    print(f"Request a's {served.shape[1]} outputs are within {error:.1e} of running it alone.")


if __name__ == "__main__":
    main()
