"""Imports every module of a package folder beside a decoy `fla`, and prints what failed as JSON."""

import importlib
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)  # Gluon has no interpreter
package, failed, imported = Path(sys.argv[1]), {}, 0
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "fla").mkdir()
    Path(folder, "fla/__init__.py").write_text("raise SystemExit('the decoy fla was imported')")
    sys.path[0] = folder
    spec = importlib.util.spec_from_file_location("bundle", package / "__init__.py")
    sys.modules["bundle"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["bundle"])
    for path in sorted(package.rglob("*.py")):
        name = ".".join(path.relative_to(package).with_suffix("").parts).removesuffix("__init__").rstrip(".")
        try:
            importlib.import_module(f"bundle.{name}".rstrip("."))
            imported += 1
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == "tilelang" and "tilelang" in name):
                failed[name] = repr(error)
print(json.dumps({"imported": imported, "failed": failed}))
