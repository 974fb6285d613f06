"""What the host hands to every MLA kernel."""

from typing import Any, NamedTuple

# These vary from call to call, so they stay outside `Buffers`: Triton specialises on every integer in a tuple.
SIZES = ("sequences", "tokens", "capacity", "table_stride", "splits", "pages", "clears")


class Strided(NamedTuple):
    base: Any
    strides: Any


class Sizes(NamedTuple):
    """Those arguments, bundled again inside the kernel."""

    sequences: Any
    tokens: Any
    capacity: Any  # the longest context that the block table can describe
    table_stride: Any
    splits: Any
    pages: Any  # in the cache
    clears: Any  # whether the rows of `out` that belong to no sequence become zeros


class Results(NamedTuple):
    out: Any  # Strided [tokens, heads, latent]
    out_scale: Any
    lse: Any  # [tokens, heads]
    # The workspace, with a first dimension of kv_heads * lanes * slots. `schedule.py` says what it holds.
    parts: Any  # [..., rows, latent]
    part_lse: Any  # [..., rows], to base 2
    records: Any  # [..., RECORD]


class Buffers(NamedTuple):
    q: Any  # Strided, as are the next four
    latent: Any
    rope: Any
    cu_seqlens_q: Any
    seqused_k: Any
    table: Any  # Strided, with the stride of its columns alone
    q_descale: Any
    kv_descale: Any
    scale: Any
    results: Any


class Static(NamedTuple):
    """All that a kernel is compiled for."""

    group: int
    latent: int
    rope: int
    latent_width: int  # the sizes above as powers of two that a matrix instruction takes
    rope_width: int
    page_size: int  # 0 where each sequence has one page, whose size may then grow without a new compilation
    causal: bool
    rows: int
    keys: int
    stages: int
    rereads_query: bool  # for each tile, a block of channels at a time, where the registers cannot hold it
    overlap: bool  # NVIDIA from Hopper on: see `device/dependent_launch.py`
