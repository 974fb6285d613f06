"""A git repository that stands alone, for kernel-builder and Nix: they cannot see files that git ignores."""

import os
from pathlib import Path

from .api.extract import extract
from .card import model_card
from .command import Failure, complaint, git
from .files import Tree, is_inside, normalised, read_bytes, read_text, read_tree, top_entries
from .manifest import load_manifest
from .project import Project
from .swap import recover, swap
from .variants import bundle_files
from .vendor.rules import load_rules

_MARKER = ".fla-export"
_HEADING = "Written by scripts/export.py, which may replace these files."
_ALWAYS_OURS = {_MARKER, "build.toml", "flake.nix", "flake.lock", "LICENSE", "README.md", "torch-ext"}
_COMMITTER = ("-c", "user.name=fla export", "-c", "user.email=export@fla.invalid", "-c", "commit.gpgsign=false")


def _package(files: Tree) -> Tree:
    """kernel-builder writes `_ops.py` itself, and keeps a file only for its extension."""
    return {path + ".txt" * path.endswith("LICENSE"): data for path, data in files.items() if path != "_ops.py"}


def source_tree(project: Project) -> Tree:
    manifest, files = load_manifest(project.manifest), bundle_files(project)
    required = ["build.toml", "flake.nix", "LICENSE"]
    optional = [name for name in ("flake.lock", "README.md") if (project.root / name).is_file()]
    tree = normalised({name: read_bytes(project.root / name) for name in required + optional} | read_tree(project.hub))
    api, upstream = extract(files, f"{project.package}/"), load_rules(project.rules).pin.version
    tree["CARD.md"] = model_card(manifest.hub.repo_id or f"org/{manifest.name}", manifest, api, upstream)
    tree |= {f"torch-ext/{manifest.name.replace('-', '_')}/{path}": data for path, data in _package(files).items()}
    return tree | {_MARKER: "\n".join([_HEADING, *sorted(top_entries(tree)), ""]).encode()}


def _commit(out: Path, entries: list[str]) -> None:
    """Only these entries, whatever else is there or staged."""

    def run(*arguments: str) -> bytes:
        result = git(out, *_COMMITTER, *arguments)
        if result.returncode:
            raise Failure(f"the files are in {out}, but git {arguments[0]} failed there: {complaint(result)}")
        return result.stdout

    if not (out / ".git").exists():
        run("init", "--quiet")
    run("add", "--all", "--force", "--", *entries)
    if run("status", "--porcelain", "--", *entries):
        run("commit", "--quiet", "--message", "Export the bundle", "--", *entries)


def export(project: Project, out: Path) -> Tree:
    tree = source_tree(project)
    if is_inside(out, project.package):
        raise Failure(f"{out} lies inside the package, which would then hold its own export")
    recover(out)
    is_export = (out / _MARKER).is_file()
    ours = {*_ALWAYS_OURS, *read_text(out / _MARKER).splitlines()} if is_export else set()
    if clashes := sorted(name for name in top_entries(tree) - ours if os.path.lexists(out / name)):
        problem = "has files that no export wrote:" if is_export else "is not an earlier export, and already has"
        raise Failure(f"{out} {problem} {', '.join(clashes)}; move those, or name another folder")
    swap(out, tree)
    _commit(out, sorted(top_entries(tree) | ({"flake.lock"} & set(os.listdir(out)))))
    return tree
