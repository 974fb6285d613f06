"""Reading and writing files. Stages pass whole trees in memory, so nothing is written until all have succeeded."""

import codecs
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from .command import Failure

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Tree = dict[str, bytes]  # contents by relative POSIX path
T = TypeVar("T")
_TEXT = (".py", ".pyi", ".json", ".toml", ".md", ".txt", ".patch", ".nix", ".lock", "LICENSE")
_KINDS = {str: "a string", int: "an integer", list: "a list", dict: "a table"}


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


def decode(data: bytes, where: object) -> str:
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # what `>` writes in Windows PowerShell
            data = data.decode("utf-16").encode()
        return unix_text(data).decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Failure(f"{where}:{line}: not UTF-8 text; save the file as UTF-8") from None


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode()


class Table:
    """A TOML table or JSON object whose errors name the file and the key."""

    def __init__(self, values: object, where: str) -> None:
        if not isinstance(values, dict):
            raise Failure(f"{where}: expected a table of keys and values, got {values!r:.60}")
        self.values: dict[str, Any] = values
        self.where = where

    @classmethod
    def from_toml(cls, path: Path) -> "Table":
        try:
            return cls(tomllib.loads(decode(read_bytes(path), path)), str(path))
        except tomllib.TOMLDecodeError as error:
            raise Failure(f"{path} is not valid TOML: {error}") from None

    @classmethod
    def from_json(cls, data: bytes, where: object) -> "Table":
        try:
            return cls(json.loads(decode(data, where)), str(where))
        except (ValueError, RecursionError) as error:
            raise Failure(f"{where} is not valid JSON: {error}") from None

    def wrong(self, key: str, expected: str) -> Failure:
        got = f"got {self.values[key]!r:.80}" if key in self.values else "but it is missing"
        return Failure(f"{self.where}: `{key}` must be {expected}, {got}")

    def only(self, *keys: str) -> "Table":
        for key in self.values:
            if key not in keys:
                raise Failure(f"{self.where}: unknown key `{key}`; the known ones are {', '.join(keys)}")
        return self

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key, default)
        if type(value) is not kind:
            raise self.wrong(key, _KINDS[kind])
        return value

    def text(self, key: str) -> str:
        if not self.get(key, str).strip():
            raise self.wrong(key, "a string that is not blank")
        return self.get(key, str)

    def positive(self, key: str) -> int:
        if self.get(key, int) < 1:
            raise self.wrong(key, "1 or more")
        return self.get(key, int)

    def strings(self, key: str, default: list[str] | None = None) -> tuple[str, ...]:
        values = self.get(key, list, default)
        if not all(isinstance(value, str) for value in values):
            raise self.wrong(key, "a list of strings")
        return tuple(values)

    def table(self, key: str, default: dict[str, Any] | None = None) -> "Table":
        return Table(self.get(key, dict, default), f"{self.where} [{key}]")

    def tables(self, key: str) -> list["Table"]:
        return [Table(row, f"{self.where} [[{key}]] no. {i}") for i, row in enumerate(self.get(key, list, []), 1)]
