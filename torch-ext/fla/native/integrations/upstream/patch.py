"""The public `patch_fla`, and its report."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field

from .redirect import copy_of, is_redirected, redirect


@dataclass
class PatchReport:
    """What `patch_fla` did."""

    version: str  # Of the installed flash-linear-attention.
    switched: list[str] = field(default_factory=list)  # The functions' full names.
    _undos: list[Callable[[], None]] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        opening = f"Switched {len(self.switched)} functions of flash-linear-attention {self.version} in this process"
        lines = [f"  {name}{', where there is no GPU' * name.endswith('.rms_norm')}" for name in self.switched]
        return "\n".join([opening + (":" if lines else "."), *lines])

    def undo(self) -> None:
        """Put upstream's own code back."""
        while self._undos:
            self._undos.pop()()
        self.switched = []


_latest = PatchReport("")


def is_patched() -> bool:
    return bool(_latest.switched)


def _installed_version() -> str:
    if __name__.startswith("fla."):
        raise RuntimeError("patch_fla: this bundle was imported as `fla`, and so hides flash-linear-attention")
    if importlib.util.find_spec("fla") is None:
        raise ImportError("patch_fla: flash-linear-attention is not installed, so there is nothing to switch")
    return str(getattr(importlib.import_module("fla"), "__version__", "of no known version"))


def patch_fla() -> PatchReport:
    """Run the installed flash-linear-attention's delta rules, short convolution and gated norm on this bundle's ops.

    It holds for the whole process, and for names that were imported earlier. A call that our ops cannot take runs
    upstream's own code, with one warning. Nothing is changed if this raises, and a second call changes nothing.

    Returns:
        A report: print it, read its `version` and `switched`, or call its `undo()`.
    """
    from . import targets  # Importing it loads torch's compiler, which takes seconds.
    from .stand_in import stand_in

    global _latest
    if is_patched():
        return _latest
    version = _installed_version()
    series = ".".join(version.split(".")[:2])
    if series not in targets.MODULES:
        known = " or ".join(f"{each}.x" for each in targets.MODULES)
        raise RuntimeError(f"patch_fla: needs flash-linear-attention {known}, got {version}")
    found = targets.find(series)
    if any(is_redirected(function) for _, function, _ in found):
        raise RuntimeError(
            "patch_fla: another copy of this bundle has switched flash-linear-attention; undo that first"
        )
    stand_ins = [stand_in(copy_of(function), name, adapter) for name, function, adapter in found]
    undos = [redirect(function, ours) for (_, function, _), ours in zip(found, stand_ins, strict=True)]
    _latest = PatchReport(version, [target.name for target in found], undos)
    return _latest
