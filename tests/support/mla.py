"""Inputs for `mla_decode_fwd`, and plain attention to check it against."""

import itertools
import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...]
    queries: tuple[int, ...] | int = 1  # tokens of each sequence
    heads: int = 16
    kv_heads: int = 1
    page_size: int = 1
    latent: int = 512
    rope: int = 64
    causal: bool = True
    splits: int | None = None
    seed: int = 0


def make_inputs(case, dtype, device):
    """Keyword arguments. Pages are shuffled, page 0 and unused slots hold NaN, and unused table entries are wild."""
    generator = torch.Generator(device).manual_seed(case.seed)
    queries = (case.queries,) * len(case.lengths) if isinstance(case.queries, int) else case.queries
    channels, used = case.latent + case.rope, [-(-length // case.page_size) for length in case.lengths]
    cache = torch.full((sum(used) + 2, case.page_size, case.kv_heads, channels), math.nan, dtype=dtype, device=device)
    table = torch.full((len(used), max(used) + 1), 1 << 30, dtype=torch.int32, device=device)
    shuffled = 1 + torch.randperm(sum(used), generator=generator, device=device)
    for row, pages, length in zip(table, shuffled.split(used), case.lengths, strict=True):
        row[: len(pages)] = pages
        key = torch.arange(length, device=device)
        values = torch.randn(length, case.kv_heads, channels, generator=generator, device=device)
        cache[pages[key // case.page_size], key % case.page_size] = values.to(dtype)
    return {
        "q": torch.randn(sum(queries), case.heads, channels, generator=generator, device=device).to(dtype),
        "kv_buffer": cache,
        "out": torch.full((sum(queries), case.heads, case.latent), math.nan, dtype=dtype, device=device),
        "cu_seqlens_q": torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32, device=device),
        "seqused_k": torch.tensor(case.lengths, dtype=torch.int32, device=device),
        "max_seqlen_kv": max(case.lengths),
        "block_tables": table,
        "softmax_scale": (channels / 3) ** -0.5,
        "kv_lora_rank": case.latent,
        "qk_rope_head_dim": case.rope,
        "causal": case.causal,
        "num_kv_splits": case.splits,
    }


def attention(inputs):
    """The output and the LSE in float64, one sequence at a time."""
    cache, size, bounds = inputs["kv_buffer"], inputs["kv_lora_rank"], inputs["cu_seqlens_q"].tolist()
    cache = torch.cat(cache, -1) if isinstance(cache, tuple) else cache
    q_descale, kv_descale = (
        1 if inputs.get(name) is None else inputs[name].item() for name in ("q_descale", "kv_descale")
    )
    page_size, kv_heads = cache.shape[1:3]
    outs, lses = [], []
    for b, length in enumerate(inputs["seqused_k"].tolist()):
        q = inputs["q"][bounds[b] : bounds[b + 1]].double().unflatten(1, (kv_heads, -1)) * q_descale
        key = torch.arange(length, device=q.device)
        keys = cache[inputs["block_tables"][b, key // page_size], key % page_size].double() * kv_descale
        scores = torch.einsum("ihgc,thc->ihgt", q, keys) * inputs["softmax_scale"]
        if inputs["causal"]:
            last = length - len(q) + torch.arange(len(q), device=q.device)
            scores = scores.masked_fill(key > last[:, None, None, None], -math.inf)
        outs.append(torch.einsum("ihgt,thc->ihgc", scores.softmax(-1).nan_to_num(), keys[..., :size]).flatten(1, 2))
        lses.append(scores.logsumexp(-1).flatten(1))
    return torch.cat(outs), torch.cat(lses)


def assert_right(inputs, out, lse):
    """The norm is checked token by token: a long context's output is so small that zeros would pass the rest."""
    expected, expected_lse = attention(inputs)
    assert lse.dtype == torch.float32
    torch.testing.assert_close(out.double(), expected, atol=0.01, rtol=0.01)
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.01, rtol=0.01)
    error, size = (x.flatten(1).norm(dim=1) for x in (out.double() - expected, expected))
    assert (error <= (2e-3 if inputs["q"].dtype == out.dtype == torch.float32 else 8e-3) * size).all(), error / size


def meta_inputs(heads=16, page_size=1, latent=512, rope=64, dtype=torch.bfloat16, cache_dtype=None):
    """Keyword arguments with shapes alone, for four sequences of one query token."""
    index = {"dtype": torch.int32, "device": "meta"}
    return {
        "q": torch.empty(4, heads, latent + rope, dtype=dtype, device="meta"),
        "kv_buffer": torch.empty(9, page_size, 1, latent + rope, dtype=cache_dtype or dtype, device="meta"),
        "out": None,
        "cu_seqlens_q": torch.empty(5, **index),
        "seqused_k": torch.empty(4, **index),
        "max_seqlen_kv": 8,
        "block_tables": torch.empty(4, 8, **index),
        "softmax_scale": 0.1,
        "kv_lora_rank": latent,
        "qk_rope_head_dim": rope,
    }
