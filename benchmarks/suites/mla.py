"""MLA decode, as a share of copy speed and beside FlashMLA.

A decode step runs the op once for each layer. So a row times one CUDA graph of 12 calls, which take turns among four
disjoint sets of shuffled pages so that none finds its cache in L2.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import fla_bundle
import torch
from harness.cases import Case, Request, Trial
from support.cards import route_of, this_card
from support.mla import attention
from torch import Tensor

OPS = {"mla": "MLA decode", "mla_host": "MLA decode, host time of an eager call"}
LATENT, ROPE, SCALE = 512, 64, 192**-0.5
PAGE_SETS, TURNS = 4, 3


@dataclass(frozen=True)
class Shape:
    contexts: tuple[tuple[int, int], ...]  # how many sequences, and of what length
    heads: int = 16
    queries: int = 1
    fp8: bool = False

    def __str__(self) -> str:
        label = " + ".join(f"{count}×{length}" for count, length in self.contexts) + f", {self.heads} heads"
        return label + (f", {self.queries} query tokens" if self.queries > 1 else "") + (", FP8" if self.fp8 else "")


USUAL = Shape(((32, 8192),))
HEADLINE = [Shape(((1, 131072),)), USUAL, Shape(((128, 4096),)), Shape(((1, 100_000), (63, 1000)))]
HEADLINE.append(Shape(((8, 8100),), heads=128))
OTHERS = [
    *(replace(USUAL, heads=heads) for heads in (32, 64, 128)),
    replace(USUAL, queries=4),
    *(replace(USUAL, heads=heads, fp8=True) for heads in (16, 64, 128)),
    Shape(((1, 4096),)),
    Shape(((512, 500),)),
    Shape(((1, 1310720),)),
]


def make_calls(shape: Shape, page_size: int, sets: int, device: torch.device) -> list[dict[str, Any]]:
    """The keyword arguments of one call for each set of pages."""
    lengths = torch.tensor([n for count, n in shape.contexts for _ in range(count)], dtype=torch.int32, device=device)
    pages = -(-lengths // page_size)
    used = torch.arange(int(pages.max()), device=device) < pages[:, None]
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    cache = torch.randn(sets * int(pages.sum()), page_size, 1, LATENT + ROPE, dtype=dtype, device=device)
    common = {
        "q": torch.randn(len(lengths) * shape.queries, shape.heads, LATENT + ROPE, dtype=dtype, device=device),
        "kv_buffer": cache.to(torch.float8_e4m3fn) if shape.fp8 else cache,
        "out": None,
        "cu_seqlens_q": torch.arange(len(lengths) + 1, dtype=torch.int32, device=device) * shape.queries,
        "seqused_k": lengths,
        "max_seqlen_kv": int(lengths.max()),
        "softmax_scale": SCALE,
        "kv_lora_rank": LATENT,
        "causal": True,
        "kv_descale": torch.ones(1, device=device) if shape.fp8 else None,
    }
    shuffled = torch.randperm(len(cache), dtype=torch.int32, device=device).view(sets, -1)
    return [common | {"block_tables": lengths.new_zeros(used.shape).masked_scatter_(used, ids)} for ids in shuffled]


def flash_mla() -> Callable[..., Tensor]:
    """It plans its splits in a kernel of its own, once for all layers. That stays outside the clock."""
    module = importlib.import_module("flash_mla")
    plan = module.get_mla_metadata()[0]

    def decode(q: Tensor, kv_buffer: Tensor, block_tables: Tensor, seqused_k: Tensor, **_: Any) -> Tensor:
        q = q.view(len(seqused_k), -1, *q.shape[1:])
        arguments = q, kv_buffer, block_tables, seqused_k, LATENT, plan
        return module.flash_mla_with_kvcache(*arguments, softmax_scale=SCALE, causal=True)[0].flatten(0, 1)

    return decode


def setup(shape: Shape, page_size: int, device: torch.device, in_turns: bool) -> Trial:
    calls = (
        make_calls(shape, page_size, PAGE_SETS, device) * TURNS if in_turns else make_calls(shape, page_size, 1, device)
    )
    ops: dict[str, Callable[..., Any]] = {"ours": fla_bundle.mla_decode_fwd}
    if route_of(this_card(), fla_bundle.mla_decode_fwd, **calls[0]) == "gluon":
        ops["our Triton route"] = functools.partial(fla_bundle.mla_decode_fwd, backend="triton")
    if device.type == "cuda" and importlib.util.find_spec("flash_mla") and page_size == 64 and not shape.fp8:
        ops["FlashMLA"] = flash_mla()
    references = functools.cache(lambda: [attention(call)[0] for call in calls[:PAGE_SETS]])

    def error(outs: list[Tensor]) -> float:
        """The worst of any token in any call."""
        expected = torch.stack([references()[n % PAGE_SETS] for n in range(len(outs))]).flatten(2)
        return float(((torch.stack(outs).flatten(2) - expected).norm(dim=2) / expected.norm(dim=2)).max())

    def all_calls(op: Callable[..., Any]) -> list[Tensor]:
        return [op(**call) for call in calls]

    cache_bytes = sum(count * length for count, length in shape.contexts) * calls[0]["kv_buffer"][0, 0].nbytes
    contenders: dict[str, Callable[[], Any]] = {name: functools.partial(all_calls, op) for name, op in ops.items()}
    return Trial(contenders, error, floor_bytes=cache_bytes if in_turns else None, calls=len(calls))


def cases(request: Request) -> Iterator[Case]:
    shapes, small = HEADLINE + OTHERS, Shape(((1, 4096),))
    if request.custom:
        ((batch, length),) = USUAL.contexts
        small = Shape(((request.batch or batch, request.length or length),), request.heads or USUAL.heads)
        shapes = [small]
    for shape in shapes:
        for page_size in 1, 64:
            trial = functools.partial(setup, shape, page_size, request.device, in_turns=True)
            label = f"{shape}, page size {page_size}"
            yield Case("mla", label, trial, clock="graph", baseline="floor", headline=shape in HEADLINE)
    trial = functools.partial(setup, small, 64, request.device, in_turns=False)
    yield Case("mla_host", f"{small}, page size 64", trial, clock="host", baseline="FlashMLA")
