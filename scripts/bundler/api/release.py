"""api.json, which records the last release, and the rule that a change since then needs a new version."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from ..command import Failure, complaint, git
from ..files import json_bytes, read_bytes
from ..tables import Table, Text, from_json, from_toml
from .compare import Change, compare
from .model import Api, Entry, Parameter, parameters_of, top_level

FORMAT = 2  # Format 1 is laid out alike, but has only the names that `top_level` keeps.


@dataclass(frozen=True)
class Release:
    version: int
    api: Api
    is_whole: bool = True  # False if it was recorded in format 1.

    def changes_in(self, later: "Release") -> list[Change]:
        """A name that the record could not have held is no change."""
        return compare(self.api, later.api if self.is_whole else top_level(later.api))


def _parsed(words: list[str]) -> tuple[Parameter, ...]:
    try:
        function = ast.parse(f"lambda {', '.join(words)}: 0", mode="eval").body
    except (SyntaxError, ValueError):
        function = None
    if not isinstance(function, ast.Lambda):
        raise ValueError("should be the parameters of a function")
    return parameters_of(function.args)


class _EntryTable(Table):
    kind: Literal["function", "class", "module", "value", "flag"]
    parameters: list[str] = Field(default=[])
    value: Literal["True", "False"] | None = None

    @field_validator("parameters")
    @classmethod
    def _can_be_parsed(cls, words: list[str]) -> list[str]:
        _parsed(words)
        return words


class _File(Table):
    format: Literal[1, 2]
    version: PositiveInt | None
    api: dict[str, _EntryTable]


def parse_release(data: bytes, where: object) -> Release | None:
    """None if the file says that nothing is released yet."""
    file = from_json(_File, data, where)
    if file.version is None:
        if file.api:
            raise Failure(f"{where}: `version` should be an integer, as `api` is not empty")
        return None
    api = {name: Entry(entry.kind, _parsed(entry.parameters), entry.value) for name, entry in file.api.items()}
    return Release(file.version, api, is_whole=file.format == FORMAT)


def read_release(path: Path) -> Release | None:
    if not path.exists():
        raise Failure(f"{path} is missing. It records the last release, so restore it from git")
    return parse_release(read_bytes(path), path)


def release_at_merge_base(path: Path, ref: str) -> Release | None:
    """The merge base, not `ref` itself: API that the base branch gained since is not ours to have removed."""
    folder = path.parent
    base = git(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    if base.returncode:
        raise Failure(f"--base {ref!r} names no commit in {folder}: {complaint(base)}")
    fork = git(folder, "merge-base", "HEAD", base.stdout.decode().strip())
    if fork.returncode:
        raise Failure(f"HEAD and {ref!r} have no common ancestor; in a shallow clone, run git fetch --unshallow")
    commit = fork.stdout.decode().strip()
    listed = git(folder, "ls-tree", commit, "--", path.name)
    if not listed.returncode and not listed.stdout:
        return None
    shown = git(folder, "show", f"{commit}:./{path.name}")
    if shown.returncode:
        raise Failure(f"cannot read {path.name} at {commit[:12]}: {complaint(shown)}")
    return parse_release(shown.stdout, f"{path.name} at {commit[:12]}")


def release_bytes(release: Release) -> bytes:
    """Sorted by name, one parameter a line, so that a diff shows just what changed."""
    names = {
        name: {
            "kind": entry.kind,
            **({"parameters": entry.spelt()} if entry.callable else {}),
            **({"value": entry.value} if entry.value else {}),
        }
        for name, entry in sorted(release.api.items())
    }
    return json_bytes({"format": FORMAT, "version": release.version, "api": names})


class _Break(Table):
    version: PositiveInt
    name: Text
    reason: Text


class _Breaks(Table):
    entries: list[_Break] = Field(default=[], alias="break")


def acknowledged(path: Path, released: int, version: int) -> dict[str, str]:
    """The reason for each name that a version after `released` may break. Older entries excuse nothing."""
    entries = from_toml(_Breaks, path).entries if path.exists() else []
    return {entry.name: entry.reason for entry in entries if released < entry.version <= version}


@dataclass(frozen=True)
class Verdict:
    old: Release
    new: Release
    changes: list[Change]
    reasons: dict[str, str]

    @property
    def needed_version(self) -> int:
        return max(self.new.version, self.old.version + bool(self.changes))

    @property
    def unacknowledged(self) -> list[str]:
        return sorted({change.name for change in self.changes if change.breaking} - self.reasons.keys())

    @property
    def allowed(self) -> bool:
        return self.new.version == self.needed_version and not self.unacknowledged


def judge(old: Release, new: Release, breaks: Path) -> Verdict:
    reasons = acknowledged(breaks, old.version, max(new.version, old.version + 1))
    return Verdict(old, new, old.changes_in(new), reasons)
