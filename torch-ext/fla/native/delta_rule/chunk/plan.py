"""How a call is cut into chunks and segments, from its shape. Nothing here depends on a tensor's values."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...runtime import replay
from ...runtime.arithmetic import cdiv, next_power_of_2
from ...runtime.hardware import Hardware
from ..call import DeltaCall, Variant
from .support import takes_hoppers_set

CHUNK = 64  # tokens
_SHORTEST_PROMPT = 256  # tokens, on average
_MOST_STRAGGLERS = 64  # Their table is one block of slots.


class Heads(NamedTuple):
    """The sizes that every kernel is compiled for."""

    H: int  # qk heads
    HV: int  # value heads
    key_size: int
    value_size: int
    padded_key_size: int  # A power of two, and at least 64.
    padded_value_size: int  # A multiple of 64.
    per_channel: bool  # The variant has a gate for each key channel.
    decay_size: int  # The floats that a record has for its chunk's decay: one for each channel, or one and padding.


class Activations(NamedTuple):
    """What the kernels apply to their inputs."""

    l2norm: bool
    gate: bool
    lower_bound: float | None
    beta_sigmoid: float  # `Options.beta_limit`


class Plan(NamedTuple):
    heads: Heads
    activations: Activations
    hardware: Hardware
    dtype: torch.dtype
    sequences: int
    chunks: int  # Slots for the chunks of all sequences.
    span: int  # Chunks in a segment.
    segments: int  # Slots for the segments of all sequences.
    summaries: int  # How many of those, at the front, can belong to a sequence that is split.
    may_split: bool  # Some length would be split, with the rest of the call as it is.
    fuses: bool  # The scans prepare as they go, as Hopper's can.
    leads: bool  # A split sequence's first segment is scanned while the others are summarised: see `split.py`.
    fills_gpu: bool  # There are enough segments to give each SM a wide tile.
    unit_keys: bool  # q and k have length 1, or the kernels give it to them.
    small_queries: bool  # Beside that, `scale` is at most 1.
    is_packed: bool
    backward: bool  # The preparation also leaves what only the gradients need.

    @property
    def split(self) -> bool:
        return self.summaries > 0

    @property
    def most_stragglers(self) -> int:
        """A *straggler* has so much of a packed batch's tokens that half of the GPU would be left waiting for it. This
        many can be scanned at once in narrow tiles, whose steps are quicker; 0 if none is to be set apart."""
        if not (self.fuses and self.is_packed and self.fills_gpu) or self.may_split or self.backward:
            return 0
        return min(self.hardware.sm_count // (self.heads.HV * self.heads.padded_value_size // 64), _MOST_STRAGGLERS)

    @property
    def output_gain(self) -> int:
        """The forward multiplies `scale` by this, and divides its outputs by it. With a tiny beta, float16 would round
        all of a repeated token's entries of W alike, and a chunk adds up 64 of those errors."""
        return CHUNK if self.dtype == torch.float16 and self.small_queries and not self.backward else 1

    @property
    def terms(self) -> int:
        """How many triangles hold each chunk's inverse: see `common/records.py`."""
        return 2 if not self.heads.per_channel and self.dtype.itemsize == 2 else 1


class Override(NamedTuple):
    """Choices that a test or an experiment can make in the planner's place."""

    fills_gpu: bool | None = None
    may_split: bool = True
    fuses: bool | None = None  # Where the kernel set can.
    leads: bool | None = None  # Likewise.
    shortest_segment: int | None = None  # In chunks.
    sm_count: int | None = None


_override = Override()


@contextlib.contextmanager
def override(**choices: Any) -> Iterator[None]:
    """Within this, every plan in the process follows these fields of `Override`."""
    global _override
    before, _override = _override, _override._replace(**choices)
    replay.programs.clear()
    try:
        yield
    finally:
        _override = before
        replay.programs.clear()


def padded_keys(key_size: int) -> int:
    return max(64, next_power_of_2(key_size))


def holds_a_map(card: Hardware, key_size: int) -> bool:
    """As the kernels of `common/chain.py` do."""
    keys = padded_keys(key_size)
    return card.shared_bytes >= 4 * keys * (keys + 64)


def make_plan(call: DeltaCall, backward: bool = False, in_place: bool = False, crosses: bool = False) -> Plan:
    """A sequence that `crosses` ranks is summarised in any case, so any split pays."""
    x, options = call.inputs, call.options
    card = dataclasses.replace(call.hardware, sm_count=_override.sm_count or call.hardware.sm_count)
    (B, T, _, _), (H, K, HV, V) = x.q.shape, map(int, (*x.q.shape[2:], *x.v.shape[2:]))
    keys, per_channel = padded_keys(K), options.variant is Variant.KDA
    heads = Heads(H, HV, K, V, keys, cdiv(V, 64) * 64, per_channel, keys if per_channel else 16)
    # In float16, the norm comes before the kernels: see `float16.py`.
    l2norm = options.l2norm and x.q.dtype != torch.float16
    activations = Activations(l2norm, options.gate_activation, options.lower_bound, options.beta_limit)

    # A fused scan rounds in its own way, and without the time split the batch may change no bit.
    may_fuse = call.route == "gluon" and takes_hoppers_set(call) and not options.return_intermediate_states
    may_fuse &= options.time_split or crosses
    sequences = B if x.cu_seqlens is None else x.cu_seqlens.shape[0] - 1
    # A server's batch of many short sequences is mostly decode steps, which do not come here.
    walks = 1 if in_place and x.cu_seqlens is not None and _SHORTEST_PROMPT * sequences > T else sequences
    wide_tiles = B * HV * cdiv(V, 128)
    most_segments = card.sm_count // wide_tiles
    # Summarising a segment costs as much as scanning it, and more beside a scan that is prepared beforehand. Where
    # there may be several sequences, a coarse split would also cut those that are only a little longer than a segment.
    splits_fused = may_fuse and (crosses or not per_channel)  # KDA's preparation is too slow to be done twice.
    pays = most_segments >= (2 if crosses else 3 if splits_fused and walks <= B else 6)
    may_split = options.time_split and _override.may_split and holds_a_map(card, K) and pays
    # A fused scan prepares only on the SMs that it runs on, and so needs most of them.
    narrow_tiles = walks * (HV * heads.padded_value_size // 64)
    fuses = splits_fused if may_split or crosses else may_fuse and 4 * narrow_tiles > 3 * card.sm_count
    if may_fuse and _override.fuses is not None:
        fuses = _override.fuses
    # A lead makes room for one more segment. That must gain much, or leave the backward's scans their two waves.
    leads = may_split and fuses and not crosses
    if leads and _override.leads is not None:
        leads = _override.leads
    elif leads:
        leads = most_segments <= 6 or (2 * most_segments + 1) * wide_tiles <= 2 * card.sm_count
    span = chunks = cdiv(T, CHUNK)
    slots, segments, summaries = B * chunks, B, 0
    shortest = _override.shortest_segment or (4 if fuses else 8)  # Below that, the launches cost more than they save.
    if may_split and chunks >= 4 * shortest:
        span = max(cdiv(chunks, most_segments + leads), shortest)
        summaries = segments = B * cdiv(chunks, span)
    if x.cu_seqlens is not None:  # Each sequence after the first may start one more chunk, and one more segment.
        if summaries:  # Only a sequence longer than a segment is split, however many short or empty ones there are.
            summaries = segments + min(sequences, segments - 1) - 1
        slots, segments = chunks + sequences - 1, segments + sequences - 1
    fills_gpu = _override.fills_gpu
    if fills_gpu is None:
        scans = 2 if fuses and backward else 1  # Those run at once.
        fills_gpu = may_split or scans * narrow_tiles > card.sm_count
    counts = sequences, slots, span, segments, summaries
    small_queries = options.l2norm and abs(options.scale or 1) <= 1
    facts = may_split, fuses, leads, fills_gpu, options.l2norm, small_queries, x.cu_seqlens is not None, backward
    return Plan(heads, activations, card, x.q.dtype, *counts, *facts)
