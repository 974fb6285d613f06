"""api.json, which records the last release, and the rule that a change since then needs a new version."""

import ast
from dataclasses import dataclass
from pathlib import Path

from ..command import Failure, complaint, git
from ..files import Table, json_bytes, read_bytes
from .compare import Change, compare
from .model import Api, Entry, parameters_of

FORMAT = 1
_KINDS = ("function", "class", "module", "value", "flag")


@dataclass(frozen=True)
class Release:
    version: int
    api: Api


def _entry(table: Table) -> Entry:
    kind = table.only("kind", "parameters", "value").get("kind", str)
    if kind not in _KINDS:
        raise table.wrong("kind", f"one of {', '.join(_KINDS)}")
    if not Entry(kind).callable:
        return Entry(kind, value=table.text("value") if kind == "flag" else None)
    try:
        function = ast.parse(f"lambda {', '.join(table.strings('parameters'))}: 0", mode="eval").body
    except (SyntaxError, ValueError):
        function = None
    if not isinstance(function, ast.Lambda):
        raise table.wrong("parameters", "the parameters of a function")
    return Entry(kind, parameters_of(function.args))


def parse_release(data: bytes, where: object) -> Release | None:
    """None if the file says that nothing is released yet."""
    top = Table.from_json(data, where)
    if top.get("format", int) != FORMAT:
        raise top.wrong("format", f"{FORMAT}, the only one that these scripts read")
    names = top.only("format", "version", "api").table("api")
    if top.values.get("version", 0) is None and not names.values:
        return None
    return Release(top.positive("version"), {name: _entry(names.table(name)) for name in names.values})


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


def acknowledged(path: Path, released: int, version: int) -> dict[str, str]:
    """The reason for each name that a version after `released` may break. Older entries excuse nothing."""
    tables = Table.from_toml(path).only("break").tables("break") if path.exists() else []
    rows = [(t.only("version", "name", "reason").positive("version"), t.text("name"), t.text("reason")) for t in tables]
    return {name: reason for number, name, reason in rows if released < number <= version}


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
    return Verdict(old, new, compare(old.api, new.api), reasons)
