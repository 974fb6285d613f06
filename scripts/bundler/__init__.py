"""The logic of the commands in scripts/. It needs only pydantic, apart from `publish`."""

import importlib.util
import sys

_NEEDS = ["pydantic", *["tomli"] * (sys.version_info < (3, 11))]
if sys.version_info < (3, 10) or not all(map(importlib.util.find_spec, _NEEDS)):
    message = "the scripts need pydantic, and Python 3.11 or later, or 3.10 with tomli; use .venv/bin/python"
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
