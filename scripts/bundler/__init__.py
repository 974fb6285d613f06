"""The logic of the commands in scripts/. It needs only the standard library, apart from `publish`."""

import importlib.util
import sys

if sys.version_info < (3, 10) or (sys.version_info < (3, 11) and not importlib.util.find_spec("tomli")):
    print("error: the scripts need Python 3.11 or later, or 3.10 with tomli; use .venv/bin/python", file=sys.stderr)
    sys.exit(2)
