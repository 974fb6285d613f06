"""Addressing states, and the matrices that summarise segments."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


@triton.jit
def state_entries(States, index, o_value, o_key, V_FIRST: tl.constexpr, HEADS: tl.constexpr):
    """Their addresses in the caller's layout, and their mask."""
    o_state = o_value * HEADS.key_size + o_key if V_FIRST else o_value + o_key * HEADS.value_size
    return States + tl.cast(index, tl.int64) * (HEADS.key_size * HEADS.value_size) + o_state, (
        o_value < HEADS.value_size
    ) & (o_key < HEADS.key_size)


@triton.jit
def state_tile(States, index, row, ROWS: tl.constexpr, V_FIRST: tl.constexpr, HEADS: tl.constexpr):
    """Some rows of a state, as [ROWS, BK]."""
    o_value, o_key = row + tl.arange(0, ROWS)[:, None], tl.arange(0, HEADS.padded_key_size)[None, :]
    return state_entries(States, index, o_value, o_key, V_FIRST, HEADS)


@triton.jit
def summary_entries(Matrices, index, o_row, o_key, HEIGHT: tl.constexpr, HEADS: tl.constexpr):
    """Pointers into one of some [HEIGHT, BK] matrices."""
    o_entry = o_row * HEADS.padded_key_size + o_key
    return Matrices + tl.cast(index, tl.int64) * (HEIGHT * HEADS.padded_key_size) + o_entry


class State(NamedTuple):
    """One of the states in a tensor."""

    states: Any
    place: Any
    is_used: Any


class Scanned(NamedTuple):
    """What the two scans of a backward pass leave for its gradients."""

    d_o: Any
    d_v: Any
    errors: Any  # Z^T, as one [padded V, 64] block for each record.
    states: Any  # The state before each chunk, as one [padded V, padded K] block for each record.
    d_states: Any  # The gradient of the state after each chunk, likewise.
