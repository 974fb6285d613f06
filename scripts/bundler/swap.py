"""Replacing several entries of a folder as one step, with a journal that undoes a swap cut short."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from .command import Failure
from .files import Tree, top_entries, write_tree, write_whole

WORK = ".swap"  # holds new/, old/ and, only while entries are moving, the journal


def interrupted(folder: Path) -> bool:
    return (folder / WORK / "journal").exists()


def _roll_back(folder: Path) -> None:
    """Safe to repeat, should it be cut short itself."""
    work = folder / WORK
    if interrupted(folder):
        for name in (work / "journal").read_text("utf-8").splitlines():
            if not (work / "new" / name).exists():
                (folder / name).rename(work / "new" / name)
        for path in list((work / "old").iterdir()):
            path.rename(folder / path.name)
        (work / "journal").unlink()
    shutil.rmtree(work, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def recover(folder: Path) -> None:
    if (folder / WORK).exists():
        with _locked(folder):
            _roll_back(folder)


def swap(folder: Path, tree: Tree, outgoing: Iterable[str] = ()) -> None:
    """Puts `tree`'s top-level entries into `folder` and removes the `outgoing` ones. Others are left alone."""
    work, incoming = folder / WORK, sorted(top_entries(tree))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _roll_back(folder)
            try:
                (work / "old").mkdir(parents=True)
                write_tree(work / "new", tree)
                write_whole(work / "journal", "\n".join(incoming).encode())
                for name in sorted({*incoming, *outgoing}):
                    if os.path.lexists(folder / name):
                        (folder / name).rename(work / "old" / name)
                for name in incoming:
                    (work / "new" / name).rename(folder / name)
                (work / "journal").unlink()
            finally:
                _roll_back(folder)
    except OSError as error:
        raise Failure(f"cannot write to {folder}: {error.strerror}. Its old contents are kept") from None
