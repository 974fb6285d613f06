"""The logic of the commands in scripts/. It needs only the standard library, apart from `publish`."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    print("error: these scripts need Python 3.10 or later; run them with .venv/bin/python", file=sys.stderr)
    sys.exit(2)
