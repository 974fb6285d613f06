"""The planner's choices for the cards with `mma.sync`, from 28 to 170 processors. Nothing is compiled or run."""

import math

import pytest
import torch
from fla_bundle.native.runtime import launch
from fla_bundle.native.runtime.hardware import Hardware
from support.cards import as_card, without_replays
from support.delta_rule import CHUNK, both_kinds
from support.targets import meta

CARDS = {
    name: Hardware("cuda", arch, processors, shared * 1024, (3, 6))
    for name, arch, processors, shared in [
        ("RTX 3060", "sm86", 28, 99),
        ("L4", "sm89", 58, 99),
        ("A100", "sm80", 108, 163),
        ("RTX 4090", "sm89", 128, 99),
        ("RTX 5090", "sm120", 170, 99),
    ]
}


def scan_of(card, kind, batch, tokens, heads, monkeypatch, **more):
    """The scan's programs that have work, its rows, and whether the sequences were split."""
    started = {}
    monkeypatch.setattr(
        launch, "start", lambda kernel, _, grid, __, fixed: started.update({kernel.__name__: (grid[0], fixed)})
    )
    x, scalars = meta(batch, tokens, heads, 128), meta(batch, tokens, heads, dtype=torch.float32)
    with as_card(card), without_replays():
        CHUNK[kind](x, x, x, x.float() if kind == "kda" else scalars, scalars, use_qk_l2norm_in_kernel=True, **more)
    programs, constants = started["scan_sm80"]
    return programs, constants["BV"], started.get("chain", [0])[0] > 0


@pytest.mark.parametrize(
    ("name", "commonest", "few_heads"),
    [
        ("RTX 3060", (64, 64, False), (16, 64, False)),
        ("L4", (32, 128, False), (56, 128, True)),
        ("A100", (64, 64, False), (104, 128, True)),
        ("RTX 4090", (64, 64, False), (128, 128, True)),
        ("RTX 5090", (64, 64, False), (168, 128, True)),
    ],
)
def test_the_plans_for_one_sequence(name, commonest, few_heads, monkeypatch):
    assert scan_of(CARDS[name], "gdn", 1, 8192, 32, monkeypatch) == commonest
    assert scan_of(CARDS[name], "gdn", 1, 32768, 8, monkeypatch) == few_heads


@pytest.mark.parametrize("name", ["A100", "RTX 4090", "RTX 5090"])
def test_a_few_packed_sequences_take_the_quicker_steps_and_many_share_the_loads(name, monkeypatch):
    for sequences, rows in (3, 64), (8, 64), (40, 128):
        bounds = meta(sequences + 1, dtype=torch.int32)
        assert scan_of(CARDS[name], "gdn", 1, 32768, 32, monkeypatch, cu_seqlens=bounds)[1] == rows


@both_kinds
@pytest.mark.parametrize("name", CARDS)
def test_no_long_call_leaves_most_of_a_card_idle(name, kind, monkeypatch):
    card = CARDS[name]
    for batch, heads in [(1, 2), (1, 8), (1, 16), (1, 32), (1, 48), (1, 64), (3, 32), (4, 32), (16, 64)]:
        programs, _, is_split = scan_of(card, kind, batch, 65536, heads, monkeypatch)
        waves = math.ceil(programs / card.sm_count)
        assert programs / (waves * card.sm_count) > 1 / 3, (batch, heads)
        assert waves == 1 or not is_split
