"""Imports the source tree as `fla_bundle`, the name that pip gives it."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "torch-ext" / "fla"


def import_source_tree():
    if "fla_bundle" not in sys.modules:
        spec = importlib.util.spec_from_file_location("fla_bundle", PACKAGE / "__init__.py")
        sys.modules["fla_bundle"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["fla_bundle"])
    return sys.modules["fla_bundle"]
