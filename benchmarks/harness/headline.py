"""The README's figures."""

from .results import Row

ONE, FOUR, PACKED = "1×8192, 16/32", "4×8192, 16/32", "1×8192, 16/32, 8 packed"
TEMPLATE = """Times as fast as upstream on an {card}, for sequences of 8192 tokens:

| | forward | forward + backward |
| --- | ---: | ---: |
| GDN with Qwen3.5's heads, four sequences | {four_forward:.1f} | {four_training:.1f} |
| GDN with Qwen3.5's heads, one sequence | {one_forward:.1f} | {one_training:.1f} |
| KDA with Kimi Linear's heads, one sequence | {kda_forward:.1f} | {kda_training:.1f} |
| a whole model in the shape of Qwen3.5 4B, one sequence | {prefill:.2f} | {training:.2f}, on 4096 tokens |

That model's `generate` is {generate:.1f} times as fast at batch 1, and one block's decode step {block:.1f} times at \
batch 64 in a graph.
Beside FlashInfer, GDN's forward is {one_peer:.2f} times as fast on one such sequence, {four_peer:.2f} times on four, \
and {packed_peer:.2f} times on eight
packed sequences of 1024 tokens."""
FIGURES = {  # Each is an op, a shape and a rival.
    "four_forward": ("gdn-forward", FOUR, "upstream"),
    "four_training": ("gdn-training", FOUR, "upstream"),
    "one_forward": ("gdn-forward", ONE, "upstream"),
    "one_training": ("gdn-training", ONE, "upstream"),
    "kda_forward": ("kda-forward", "1×8192, 32/32", "upstream"),
    "kda_training": ("kda-training", "1×8192, 32/32", "upstream"),
    "prefill": ("model", "Qwen3.5, 4B, prefill, 1×8192", "upstream"),
    "training": ("model", "Qwen3.5, 4B, forward + backward, 1×4096", "upstream"),
    "generate": ("generate", "Qwen3.5, 4B, batch 1", "upstream"),
    "block": ("block-decode", "Qwen3.5, batch 64, graph", "upstream"),
    "one_peer": ("gdn-forward", f"{ONE}, normalised", "FlashInfer"),
    "four_peer": ("gdn-forward", f"{FOUR}, normalised", "FlashInfer"),
    "packed_peer": ("gdn-forward", f"{PACKED}, normalised", "FlashInfer"),
}


def headline(shapes: list[list[Row]]) -> str:
    """Each figure is from the regime in which we do worse against that rival."""
    figures, cards = {}, set()
    for name, (op, shape, rival) in FIGURES.items():
        rows = [row for regimes in shapes for row in regimes if (row.op, row.shape) == (op, shape)]
        speeds = [theirs / ours for row in rows if (theirs := row.ms(rival)) and (ours := row.ms("ours"))]
        if not rows or len(speeds) < len(rows):
            raise ValueError(f"the README needs right results of ours and {rival} for {op} {shape}")
        figures[name] = min(speeds)
        cards |= {row.card for row in rows}
    return TEMPLATE.format(card=" or ".join(sorted(cards)), **figures)
