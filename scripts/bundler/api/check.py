"""The two sides of an API check."""

from pathlib import Path

from ..command import Failure
from ..files import read_bytes, write_whole
from ..manifest import load_manifest
from ..project import Project
from ..swap import interrupted
from ..tables import Table, from_json
from ..vendor.record import RECORD
from .extract import extract_folder
from .release import Release, read_release, release_bytes


def working_tree(project: Project) -> Release:
    version = load_manifest(project.manifest).version
    if interrupted(project.package) or not (project.package / RECORD).is_file():
        raise Failure(f"{project.package} has no complete vendored tree; run scripts/sync.py")
    return Release(version, extract_folder(project.package))


class _Metadata(Table, extra="ignore"):
    version: int


def _own_version(folder: Path) -> int | None:
    """The version of a built variant, or of a package that lies in a project."""
    metadata, project = folder / "metadata.json", Project(folder.resolve().parent.parent)
    if metadata.is_file():
        return from_json(_Metadata, read_bytes(metadata), metadata).version
    in_project = project.package == folder.resolve() and project.manifest.is_file()
    return load_manifest(project.manifest).version if in_project else None


def folders(project: Project, old: Path, new: Path) -> tuple[Release, Release]:
    """A folder with no version of its own counts as the last release if old, and as the working tree if new."""
    apis = extract_folder(old), extract_folder(new)
    current, released = load_manifest(project.manifest).version, read_release(project.api)
    was = _own_version(old) or (released.version if released else current)
    return Release(was, apis[0]), Release(_own_version(new) or current, apis[1])


def record(project: Project, release: Release) -> bool:
    """Makes `release` the last release. Returns whether that changed api.json."""
    if read_release(project.api) == release:
        return False
    write_whole(project.api, release_bytes(release))
    return True
