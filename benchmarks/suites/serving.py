"""Prefill in place on a pool of states, beside our chunk op with no pool."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import fla_bundle
import torch
from harness.cases import Case, Request, Trial
from harness.delta_rule import REGIMES, Shape, make_inputs, worst_error

OPS = {"pool-prefill": "Prefill in place on a pool of states"}
GDN, KDA = Shape(False, 1, 8192, 16, 32), Shape(True, 1, 8192, 32, 32)
BATCHES = {"one prompt": (8192,), "8 prompts": (1024,) * 8, "63 decode steps and a prompt": (1,) * 63 + (8129,)}


def _trial(request: Request, shape: Shape) -> Trial:
    x: dict[str, Any] = make_inputs(shape, REGIMES["long memory"], request.device)
    x.update(
        use_qk_l2norm_in_kernel=not shape.normalised, state_v_first=True, cu_seqlens=shape.cu_seqlens(request.device)
    )
    count = len(shape.packed) or shape.batch
    original = torch.randn(2 * count, shape.value_heads, shape.value_size, shape.key_size, device=request.device)
    pool, rows = original.clone(), torch.randperm(2 * count, device=request.device)[:count]
    update = fla_bundle.kda_update if shape.kda else fla_bundle.gated_delta_rule_update
    chunked = fla_bundle.chunk_kda if shape.kda else fla_bundle.chunk_gated_delta_rule
    plain = functools.partial(chunked, **x, initial_state=original[rows], output_final_state=True)
    expected = functools.cache(lambda: plain(**{name: x[name].float() for name in "qkv"}, backend="torch"))
    contenders = {"ours": functools.partial(update, **x, state=pool, state_indices=rows), "no pool": plain}

    def error(result: Any) -> float:
        return worst_error(result if isinstance(result, tuple) else (result, pool[rows]), expected())

    return Trial(dict(contenders), error, reset=lambda: pool.copy_(original))


def cases(request: Request) -> Iterator[Case]:
    for standard in GDN, KDA:
        shape = standard.asked(request)
        batches = (
            {str(shape): shape} if request.custom else {name: replace(shape, packed=n) for name, n in BATCHES.items()}
        )
        for name, each in batches.items():
            label = name if request.custom else f"{shape}: {name}"
            yield Case(
                "pool-prefill",
                f"{'KDA' if shape.kda else 'GDN'} {label}",
                functools.partial(_trial, request, each),
                baseline="no pool",
            )
