"""What `kernelize` returns."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .subclasses import Undo


@dataclass
class Report:
    """What `kernelize` did."""

    replaced: dict[str, list[str]] = field(default_factory=dict)  # a module's name: the layers that now run in it
    left_alone: dict[str, str] = field(default_factory=dict)  # a module's name: what of it is not ours, and why
    packing: str = ""  # what becomes of a packed batch
    process_wide: bool = False  # older releases of `kernels` share a hooked function among all models of a class
    upstream: str | None = None  # the version of the installed flash-linear-attention, if the model runs through that
    whole_blocks: list[str] = field(default_factory=list)  # the modules of which only the projections are left
    _undos: list[Undo] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        counts = Counter(layer for names in self.replaced.values() for layer in names)
        lines = [f"Switched {len(self.replaced)} modules{' to these layers:' if counts else '.'}"]
        lines += [f"{count:>5} × {layer}" for layer, count in counts.items()]
        if self.whole_blocks:
            lines.append(f"{len(self.whole_blocks)} blocks run whole, and decode in place on their cache.")
        by_reason = defaultdict(list)
        for name, reason in self.left_alone.items():
            by_reason[reason].append(name or "the model")
        if by_reason:
            lines.append("Left alone:")
        for reason, names in by_reason.items():
            lines.append(f"{len(names):>5} × {names[0]}{', …' if len(names) > 1 else ''}: {reason}")
        if self.packing:
            lines.append(self.packing)
        if self.process_wide:
            lines.append("This release of `kernels` switches the functions for every model of this class.")
        if self.upstream:
            lines.append(f"These are flash-linear-attention {self.upstream}'s, and are switched for the whole process.")
        return "\n".join(lines)

    def undo(self) -> None:
        """Put back what ran before."""
        while self._undos:
            self._undos.pop()()
        self.replaced, self.left_alone, self.packing, self.process_wide, self.upstream = {}, {}, "", False, None
        self.whole_blocks = []
