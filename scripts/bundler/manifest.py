"""build.toml, as kernel-builder and `kernels` define it for a bundle in pure Python."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PositiveInt, field_validator

from .tables import Table, from_toml, matching

Backend = Literal["cann", "cpu", "cuda", "metal", "neuron", "rocm", "tpu", "xpu"]
BACKENDS = get_args(Backend)
REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
GitUrl = Annotated[str, matching(r"\w+://\S+|\S+@\S+:\S+", "a git repository's URL")]


class Hub(Table):
    repo_id: Annotated[str, matching(REPO_ID, "of the form org/name")] | None = None
    branch: Annotated[str, matching(r"\w[\w./-]*", "a branch's name")] | None = None


class Manifest(Table):
    """The table [general]."""

    name: Annotated[str, matching("[a-z][a-z0-9-]*[a-z0-9]", "lower-case letters, digits and dashes")]
    version: PositiveInt
    edition: Literal[5, 6]
    license: Annotated[str, matching(r"[A-Za-z0-9(][A-Za-z0-9.+() -]*(?<![. ])", "an SPDX expression such as MIT")]
    backends: list[Backend] = Field(min_length=1)
    python_depends: list[str] = Field(default=[])  # torch and Triton are implied.
    upstream: GitUrl | None = None
    source: GitUrl | None = None
    hub: Hub = Field(default_factory=Hub)
    # Only kernel-builder reads the rest.
    build_layout: Literal["files", "zip"] = "files"
    kernel_depends: list[Any] = Field(default=[])
    cuda: dict[str, Any] | None = None
    neuron: dict[str, Any] | None = None
    tpu: dict[str, Any] | None = None
    xpu: dict[str, Any] | None = None

    @field_validator("backends", "python_depends")
    @classmethod
    def _has_no_repeats(cls, values: list[str]) -> list[str]:
        if len(set(values)) < len(values):
            raise ValueError("should name nothing twice")
        return values

    @property
    def branch(self) -> str:
        return self.hub.branch or f"v{self.version}"


class _Noarch(Table):
    pyext: list[str] = Field(default=["py", "pyi"])
    cuda_capabilities: list[str] | None = Field(None, alias="cuda_capabilities")
    rocm_archs: list[str] | None = Field(None, alias="rocm_archs")


class _File(Table):
    general: Manifest
    torch_noarch: _Noarch


def load_manifest(path: Path) -> Manifest:
    return from_toml(_File, path).general
