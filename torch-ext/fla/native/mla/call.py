"""A checked MLA decode call, as every route receives it."""

from typing import NamedTuple

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)


class Call(NamedTuple):
    """The fields are also the custom op's arguments, in order."""

    q: Tensor  # [tokens, heads, latent + rope]
    latent: Tensor  # [pages, page_size, kv_heads, latent]: the value, and the first part of the key
    rope: Tensor  # [pages, page_size, kv_heads, rope]: the rest of the key
    out: Tensor  # [tokens, heads, latent], written
    lse: Tensor  # [tokens, heads], contiguous float32, written
    cu_seqlens_q: Tensor  # [sequences + 1]
    seqused_k: Tensor  # [sequences]
    block_tables: Tensor  # [sequences, pages per sequence]
    q_descale: Tensor | None  # one float32
    kv_descale: Tensor | None  # one float32
    scale: float
    causal: bool
    splits: int | None
    clears: bool  # `out` is ours, so its rows that belong to no sequence must be written too

    @property
    def group(self) -> int:
        """The query heads that share one KV head."""
        return self.q.shape[1] // self.latent.shape[2]

    @property
    def capacity(self) -> int:
        """The longest context that the block table can describe."""
        return min(self.block_tables.shape[1] * self.latent.shape[1], 1 << 30)

    @property
    def cache_is_aligned(self) -> bool:
        """Whether Triton can prove that copies of 16 bytes are aligned, as asynchronous ones must be."""
        for part in self.latent, self.rope:
            page, slot, head, channel = part.stride()
            if channel != 1 or (part.data_ptr() | page | slot | head) % 16:
                return False
        return True
