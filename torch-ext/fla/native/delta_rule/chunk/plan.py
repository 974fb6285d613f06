"""Tile sizes and the time split, computed from a call's shape. Nothing here depends on a tensor's values."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...hardware import Hardware
from ..call import Inputs, Options

CHUNK = 64
_FEWEST_SEGMENTS = 6  # summarising a segment costs more than scanning it, so a coarser split gains nothing
_SHORTEST_SEGMENT = 8  # chunks; below this the extra launches cost more than they save


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Heads:
    """The sizes that every kernel is compiled for."""

    H: int
    HV: int
    K: int
    V: int
    BK: int  # K, padded to a tile
    VP: int  # V, padded to a multiple of 64
    per_channel: bool  # KDA


@dataclass(frozen=True)
class Activations:
    l2norm: bool
    gate: bool
    lower_bound: float | None
    beta_sigmoid: float


class Tiling(NamedTuple):
    """How a kernel that loops over tiles is compiled."""

    BV: int
    stages: int
    warps: int
    is_gluon: bool = False

    def launch_options(self) -> dict[str, int]:
        if self.is_gluon:  # Four more warps feed it, and leave it most of their registers.
            return {"num_warps": self.warps, "maxnreg": 168 if self.warps == 8 else 144, "launch_pdl": True}
        return {"num_warps": self.warps, "num_stages": 1}


class Plan(NamedTuple):
    heads: Heads
    activations: Activations
    hardware: Hardware
    dtype: torch.dtype
    sequences: int
    chunks: int  # slots for the chunks of all sequences
    span: int  # chunks in a segment
    segments: int  # slots for the segments of all sequences
    summaries: int  # how many of those, at the front, can belong to a sequence that is split
    may_split: bool  # some length would be split, with the rest of the call as it is
    backward: bool  # `prepare` also leaves what only the gradients need
    crowded: bool  # there are enough segments to give each processor a wide tile
    gluon: bool  # Hopper's kernels take the stages that they can
    fused: bool  # one of them prepares as it scans
    unit_keys: bool  # q and k have length 1, or the kernels give it to them

    @property
    def split(self) -> bool:
        return self.summaries > 0

    @property
    def terms(self) -> int:
        """How many triangles hold each T: see `workspace.py`."""
        return 2 if not self.heads.per_channel and self.dtype.itemsize == 2 else 1

    @property
    def gluon_prepare(self) -> bool:
        return self.gluon and self.heads.per_channel and self.activations.l2norm

    @property
    def gluon_walks(self) -> bool:
        return self.gluon and not self.heads.per_channel

    @property
    def gluon_gradients(self) -> bool:
        return self.gluon and (not self.heads.per_channel or self.heads.HV == self.heads.H)

    @property
    def needs_levels(self) -> bool:
        """Whether one of KDA's Triton kernels runs, and so reads their table."""
        return self.heads.per_channel and not (self.gluon_prepare and (self.gluon_gradients or not self.backward))

    def scan_tiling(self, token_tiles: int, stores_states: bool) -> Tiling:
        """For a scan that reads `token_tiles` tiles of [64, BK] in each step."""
        tiling = self._fitting_tiling(token_tiles, stores_states, 3)
        if self.hardware.has_mma_sync and self.dtype.itemsize == 2:
            # Its operands pass through registers, which a wide tile of the state overflows.
            return Tiling(32, tiling.stages if self.hardware.has_tma else 2, 4)
        return tiling

    def _fitting_tiling(self, token_tiles: int, stores_states: bool, most_stages: int) -> Tiling:
        heads, size = self.heads, self.dtype.itemsize
        wide = self.crowded and heads.VP % 128 == 0 and heads.BK <= 128 and size == 2
        triangles = 1 if heads.per_channel else (token_tiles > 1) + self.terms
        for BV in (128, 64) if wide else (64,):
            stage = CHUNK * (token_tiles * heads.BK + BV + triangles * CHUNK) * size + 1024
            stores = BV * (CHUNK + heads.BK * stores_states) * size
            # On Hopper, GDN's values and vectors go to registers at once, which frees one stage of their buffers.
            spared = CHUNK * BV * size + 1024 if self.hardware.capability == 90 and not heads.per_channel else 0
            stages = (self.hardware.shared_bytes + spared - stores) // stage
            if stages >= 3:  # with wgmma, two stages overlap nothing
                break
        return Tiling(BV, max(1, min(stages, most_stages)) if size == 2 else 1, BV // 16)

    def gluon_tiling(self, wide: bool, reads_queries: bool) -> Tiling:
        """For Hopper's own walks, in which two stages already overlap."""
        return Tiling(128, 2 if reads_queries else 3, 8, True) if wide else Tiling(64, 3, 4, True)

    def summary_tiling(self, token_tiles: int) -> Tiling:
        wide = self.heads.BK == 128 and self.hardware.capability == 90  # Blackwell's tensor memory is too small
        return self._replace(crowded=wide)._fitting_tiling(token_tiles, False, 4 if wide and token_tiles == 1 else 3)

    def gradient_blocks(self) -> tuple[int, int]:
        """How many value channels and key channels the gradients' products take at a time."""
        heads, hardware, narrow = self.heads, self.hardware, self.dtype.itemsize == 2
        roomy = narrow and hardware.shared_bytes >= 128 * 1024
        # KDA spills with 64 keys. But on Hopper narrower tiles have another swizzle, and ptxas can miscompile a kernel
        # that has two.
        least = 64 if hardware.capability == 90 else 32
        keys = least if heads.per_channel else 64
        if not roomy:
            return least, keys
        return (128 if heads.VP == 128 else 64), keys


@functools.lru_cache(maxsize=256)
def _heads(sizes: tuple[int, ...], per_channel: bool) -> Heads:
    H, HV, K, V = sizes
    return Heads(H, HV, K, V, max(64, 1 << (K - 1).bit_length()), cdiv(V, 64) * 64, per_channel)


def _is_crowded(sequences: int, heads: Heads, hardware: Hardware) -> bool:
    return sequences * heads.HV * (heads.VP // 64) > hardware.processors


def make_plan(x: Inputs, options: Options, hardware: Hardware, backward: bool = False) -> Plan:
    (B, T, H, K), (_, _, HV, V) = x.q.shape, x.v.shape
    heads = _heads((H, HV, K, V), x.g.ndim == 4)
    lower_bound = options.lower_bound if options.gate_activation else None
    activations = Activations(options.l2norm, options.gate_activation, lower_bound, options.beta_sigmoid)
    programs = B * HV * cdiv(V, 128)
    most_segments = hardware.processors // programs
    fits = hardware.shared_bytes >= 4 * heads.BK * (heads.BK + 64)  # chaining holds a whole [K, K] map
    may_split = options.time_split and most_segments >= _FEWEST_SEGMENTS and fits
    span = chunks = cdiv(T, CHUNK)
    if may_split and chunks >= 4 * _SHORTEST_SEGMENT:
        span = max(cdiv(chunks, most_segments), _SHORTEST_SEGMENT)
    sequences, slots, segments = B, B * chunks, B * cdiv(chunks, span)
    summaries = segments if span < chunks else 0
    if x.cu_seqlens is not None:  # each sequence after the first may start one more of each
        sequences = x.cu_seqlens.shape[0] - 1
        slots, segments = chunks + sequences - 1, cdiv(chunks, span) + sequences - 1
        if summaries:  # only a sequence longer than a segment is split, however many short or empty ones there are
            summaries = cdiv(chunks, span) + min(sequences, cdiv(chunks, span) - 1) - 1
    crowded = may_split or _is_crowded(sequences, heads, hardware)
    fusable = options.gluon and options.l2norm and not heads.per_channel and not options.return_intermediate_states
    # Fusing pays only on a full GPU, and rounds differently. Without the time split, the batch may change no bit.
    fused = fusable and crowded and options.time_split and not may_split
    return Plan(
        heads,
        activations,
        hardware,
        x.q.dtype,
        sequences,
        slots,
        span,
        segments,
        summaries,
        may_split,
        backward,
        crowded,
        options.gluon,
        fused,
        options.l2norm or options.unit_keys,
    )
