"""How many rows of the state a program takes. Each warp holds 16, and an SM has room for one program."""

from ....runtime.arithmetic import cdiv
from ..kernel_set import Tiling
from ..plan import Plan

_NARROWEST, _NARROW, _WIDE = Tiling(32, 2, 2), Tiling(64, 2, 4), Tiling(128, 2, 8)
# Four warps already keep an SM's four tensor cores busy, so eight only share the loads and hide each other's waits.
_WIDE_STEP, _NARROW_STEP = 7, 4  # In proportion to their times.
_PACKED_WAVES = 3


def scan_tiling(plan: Plan) -> Tiling:
    """The one whose waves of programs end first. It does not depend on the length, so a new one compiles nothing."""
    heads, sm_count = plan.heads, plan.hardware.sm_count
    if heads.padded_value_size % _WIDE.rows:
        return _NARROW
    if plan.may_split:  # The planner makes one wave of wide programs.
        return _WIDE
    programs = plan.sequences * (heads.HV * heads.padded_value_size // _WIDE.rows)
    if heads.per_channel and 4 * programs <= sm_count:  # GDN's many copies would keep two warps too busy.
        return _NARROWEST
    # Packed lengths are seldom equal. Unless there are many, the longest sets the time, by its steps alone.
    if plan.is_packed and programs < _PACKED_WAVES * sm_count:
        return _NARROW
    is_quicker = _WIDE_STEP * cdiv(programs, sm_count) < _NARROW_STEP * cdiv(2 * programs, sm_count)
    return _WIDE if is_quicker else _NARROW


def summary_tiling(plan: Plan) -> Tiling:
    heads = plan.heads
    return _NARROW if heads.padded_value_size % _WIDE.rows or heads.padded_key_size < _WIDE.rows else _WIDE
