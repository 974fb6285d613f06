"""build.toml, as kernel-builder and `kernels` define it for a bundle in pure Python."""

import re
from dataclasses import dataclass
from pathlib import Path

from .command import Failure
from .files import Table

BACKENDS = ("cpu", "cuda", "rocm", "xpu")  # those that Triton or plain torch serves
PYTHON_DEPENDS = ("einops",)  # the Hub allows only its own short list; torch and Triton are implied
EDITION = 6


@dataclass(frozen=True)
class Manifest:
    name: str
    version: int
    license: str
    backends: tuple[str, ...]
    python_depends: tuple[str, ...]

    @property
    def branch(self) -> str:
        return f"v{self.version}"


def is_repo_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII))


def _choices(table: Table, key: str, allowed: tuple[str, ...], default: list[str] | None = None) -> tuple[str, ...]:
    values = table.strings(key, default)
    for value in values:
        if value not in allowed:
            raise Failure(f"{table.where}: unknown entry {value!r} in `{key}`; the known ones are {', '.join(allowed)}")
        if values.count(value) > 1:
            raise Failure(f"{table.where}: {value!r} is in `{key}` twice")
    return values


def load_manifest(path: Path) -> Manifest:
    top = Table.from_toml(path).only("general", "torch-noarch")
    general = top.table("general").only("name", "version", "edition", "license", "backends", "python-depends", "hub")
    top.table("torch-noarch").only()
    if not re.fullmatch("[a-z][a-z0-9-]*[a-z0-9]", general.get("name", str)):
        raise general.wrong("name", "lower-case letters, digits and dashes")
    if not re.fullmatch(r"[A-Za-z0-9(][A-Za-z0-9.+() -]*(?<![. ])", general.get("license", str)):
        raise general.wrong("license", "an SPDX expression such as MIT")
    if general.get("edition", int) != EDITION:
        raise general.wrong("edition", str(EDITION))
    if "hub" in general.values and not is_repo_id((hub := general.table("hub").only("repo-id")).get("repo-id", str)):
        raise hub.wrong("repo-id", "of the form org/name")
    if not (backends := _choices(general, "backends", BACKENDS)):
        raise general.wrong("backends", f"one or more of {', '.join(BACKENDS)}")
    depends = _choices(general, "python-depends", PYTHON_DEPENDS, [])
    return Manifest(general.get("name", str), general.positive("version"), general.text("license"), backends, depends)
