"""A verdict on an API, for people and for tools."""

import difflib
import itertools
import json
from collections.abc import Iterator

from .compare import Change
from .model import Entry
from .release import Verdict


def as_json(changes: list[Change]) -> str:
    return json.dumps([{"name": c.name, "class": c.label, "detail": c.detail} for c in changes], indent=1)


def _lines(entry: Entry | None) -> list[str]:
    if entry is None:
        return ["(absent)"]
    return (entry.spelt() or ["()"]) if entry.callable else [entry.value or entry.kind]


def _side_by_side(old: Entry | None, new: Entry | None) -> Iterator[str]:
    if old is None or new is None:
        yield from (f"    {label}: {', '.join(_lines(entry))}" for label, entry in (("old", old), ("new", new)))
        return
    left, right = _lines(old), _lines(new)
    width = max(map(len, [*left, "old"]))
    yield f"    {'old':{width}}   new"
    for tag, a, b, c, d in difflib.SequenceMatcher(a=left, b=right, autojunk=False).get_opcodes():
        rows = list(itertools.zip_longest(left[a:b], right[c:d], fillvalue=""))
        if tag == "equal" and len(rows) > 4:
            rows[1:-1] = [("...", "...")]
        mark = {"equal": " ", "insert": ">", "delete": "<", "replace": "|"}[tag]
        yield from (f"    {was:{width}} {mark} {now}".rstrip() for was, now in rows)


def advice(verdict: Verdict) -> str:
    old, new = verdict.old.version, verdict.new.version
    if verdict.allowed and not verdict.changes:
        return f"The public API ({len(verdict.new.api)} names) is that of version {old}."
    if verdict.allowed:
        return f"Version {new} allows these changes from version {old}. Publishing it, or --update, records them."
    steps = []
    if new != verdict.needed_version:
        why = "users pin its branch, so its API is fixed" if verdict.changes else f"build.toml says {new}"
        steps.append(f"Version {old} is released, and {why}. Set `version = {verdict.needed_version}` in build.toml.")
    if verdict.unacknowledged:
        steps.append("Undo the breaking changes, or add this to api-breaks.toml with your reasons:")
        entry = '\n[[break]]\nversion = {}\nname = "{}"\nreason = ""'
        steps += [entry.format(verdict.needed_version, name) for name in verdict.unacknowledged]
    return "\n".join(steps)


def as_text(verdict: Verdict) -> str:
    lines = []
    for name, changes in itertools.groupby(verdict.changes, key=lambda change: change.name):
        lines += [name, *(f"  {change.label}: {change.detail}" for change in changes)]
        if name in verdict.reasons:
            lines.append(f"  acknowledged: {verdict.reasons[name]}")
        lines += [*_side_by_side(verdict.old.api.get(name), verdict.new.api.get(name)), ""]
    return "\n".join([*lines, advice(verdict)])
