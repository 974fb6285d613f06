"""Writing results."""

import os
from pathlib import Path


def user_path(text: str) -> Path:
    """A shell leaves the `~` of `--json=~/x` as it is."""
    return Path(os.path.expanduser(text))


def replace_text(path: Path, text: str) -> None:
    """A failure leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".tmp")
    try:
        draft.write_text(text, encoding="utf-8", newline="")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
