"""Upstream's half of the root's names. It takes seconds to import and needs Triton, so it loads on first use."""

import importlib
import importlib.util
from types import ModuleType
from typing import Any

_ROOT = __name__.rsplit(".", 2)[0]


class _NeedsTriton(ModuleType):
    """Stands for `ops` or `modules`, so that every name in the root's `__all__` can be read."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        part = self.__name__.rpartition(".")[2]
        raise ImportError(f"fla.{part} needs Triton, which this build of torch did not bring: pip install triton")


def attribute(name: str) -> Any:
    if name not in ("ops", "modules", "__version__"):
        raise AttributeError(f"module {_ROOT!r} has no attribute {name!r}")
    if importlib.util.find_spec(f"{_ROOT}._version") is None:
        raise ImportError(f"fla.{name} is vendored, and this copy has no vendored files yet: run scripts/sync.py")
    if name == "__version__":
        return importlib.import_module(f"{_ROOT}._version").__version__
    if importlib.util.find_spec("triton") is None:
        return _NeedsTriton(f"{_ROOT}.{name}")
    return importlib.import_module(f"{_ROOT}.{name}")
