"""How commands fail, and how they run other programs."""

import gc
import io
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NoReturn


class Failure(Exception):
    """The command cannot go on. The message names the cause and, where there is one, the cure."""


class Refusal(Failure):
    """The command ran, and a rule of the project forbids what was asked."""


def listing(heading: str, items: Iterable[str], limit: int = 20) -> str:
    lines = [f"  {item}" for item in items]
    if len(lines) > limit:
        lines[limit:] = [f"  and {len(lines) - limit} more"]
    return "\n".join([heading, *lines])


def redact(text: str) -> str:
    """`text` without the credentials of any URL in it."""
    return re.sub(r"(?i)(https?://)[^/\s]*@", r"\1", text)


def run_main(main: Callable[[], int]) -> NoReturn:
    """Exits with `main`'s status, or with one message: status 1 for a refusal, and 2 if it could not run."""
    gc.disable()  # syntax trees have no cycles, and searching them for some doubles a sync's time
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # paths and reasons may not fit the locale
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, Refusal) else 2)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def git(folder: Path, *arguments: str, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[bytes]:
    # Inside a git hook these would send the command to the hook's repository instead of `folder`.
    inherited = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
    try:
        return subprocess.run(
            ["git", "-c", "core.autocrlf=false", "-C", str(folder), *arguments],
            env={**inherited, "GIT_TERMINAL_PROMPT": "0", **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise Failure("this needs git, which is not on PATH") from None


def complaint(result: subprocess.CompletedProcess[bytes]) -> str:
    """What a program that failed gave as the cause, on one line."""
    lines = [line.strip() for line in result.stderr.decode(errors="replace").splitlines() if line.strip()]
    errors = [line.partition(":")[2].strip() for line in lines if line.lower().startswith(("error:", "fatal:"))]
    return "; ".join(errors[-2:] or lines[-1:]) or f"exit status {result.returncode}"
