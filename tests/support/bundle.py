"""Imports the source tree as `fla_bundle`, the name that pip gives it."""

import importlib.util
import os
import sys
from pathlib import Path

from . import interpreter

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "torch-ext" / "fla"


def import_source_tree():
    if "fla_bundle" not in sys.modules:
        if os.environ.get("TRITON_INTERPRET") == "1":
            interpreter.speed_up()
        spec = importlib.util.spec_from_file_location("fla_bundle", PACKAGE / "__init__.py")
        sys.modules["fla_bundle"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["fla_bundle"])
    return sys.modules["fla_bundle"]
