"""A source tree that stands alone, for kernel-builder and Nix: they cannot see files that git ignores."""

import os
from pathlib import Path

from .command import Failure
from .files import Tree, is_inside, normalised, read_bytes, top_entries
from .manifest import load_manifest
from .project import Project
from .swap import recover, swap
from .variants import bundle_files

_MARKER = ".fla-export"


def source_tree(project: Project) -> Tree:
    package = "torch-ext/" + load_manifest(project.manifest).name.replace("-", "_")
    required = ["build.toml", "flake.nix", "LICENSE"]
    optional = [name for name in ("flake.lock", "README.md") if (project.root / name).is_file()]
    tree = normalised({name: read_bytes(project.root / name) for name in required + optional})
    tree |= {f"{package}/{path}": data for path, data in bundle_files(project).items()}
    return tree | {_MARKER: b"Written by scripts/export.py, which may replace these files.\n"}


def export(project: Project, out: Path) -> Tree:
    tree = source_tree(project)
    if is_inside(out, project.package):
        raise Failure(f"{out} lies inside the package, which would then hold its own export")
    recover(out)
    clashes = sorted(name for name in top_entries(tree) if os.path.lexists(out / name))
    if clashes and _MARKER not in clashes:
        raise Failure(f"{out} is not an earlier export, and already has {', '.join(clashes)}; name another folder")
    swap(out, tree)
    return tree
