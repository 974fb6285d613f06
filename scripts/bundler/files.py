"""Reading and writing files. Stages pass whole trees in memory, so nothing is written until all have succeeded."""

import codecs
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .command import Failure

Tree = dict[str, bytes]  # contents by relative POSIX path
_TEXT = (".py", ".pyi", ".json", ".toml", ".md", ".txt", ".patch", ".nix", ".lock", "LICENSE")


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def unix_text(data: bytes) -> bytes:
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def normalised(tree: Tree) -> Tree:
    """Text files as they are on any system: no BOM, and LF line ends."""
    return {path: unix_text(data) if path.endswith(_TEXT) else data for path, data in sorted(tree.items())}


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that Python, an editor or a desktop leaves behind."""
    return name.startswith(".") or name == "__pycache__" or name.endswith((".pyc", "~", ".orig", ".rej"))


def user_path(text: str) -> Path:
    """A shell leaves the `~` of `--out=~/x` as it is, and so do CI settings."""
    return Path(os.path.expanduser(text))


def is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))  # `resolve` raises on a loop of links


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Failure(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_tree(folder: Path, entries: Iterable[str] | None = None) -> Tree:
    """The files of `folder`, or of those of its `entries` that exist."""
    tree: Tree = {}
    for name in sorted(os.listdir(folder) if entries is None else entries):
        path = folder / name
        if is_litter(name):
            continue
        if path.is_symlink():
            raise Failure(f"{path} is a symbolic link; only plain files can go into the bundle")
        if path.is_dir():
            tree.update({f"{name}/{inner}": data for inner, data in read_tree(path).items()})
        elif path.is_file():
            tree[name] = read_bytes(path)
    return tree


def write_tree(folder: Path, tree: Tree) -> None:
    for name, data in tree.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def write_whole(path: Path, data: bytes) -> None:
    """Replaces `path` in one step, so that a failure leaves the old file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def provisionally(path: Path, data: bytes) -> Iterator[None]:
    """Replaces `path`, and puts the old file back if the block fails."""
    old = read_bytes(path)
    write_whole(path, data)
    try:
        yield
    except BaseException:
        write_whole(path, old)
        raise


def top_entries(paths: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths}


def differences(old: Tree | dict[str, str], new: Tree | dict[str, str]) -> dict[str, str]:
    """Each path that differs, with "added", "removed" or "changed"."""
    return {
        path: "added" if path not in old else "removed" if path not in new else "changed"
        for path in sorted({*old, *new})
        if old.get(path) != new.get(path)
    }


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode()
