"""The package's files for pip."""

from .command import Failure, listing
from .files import Tree, normalised, read_tree
from .project import Project
from .vendor.generate import generate
from .vendor.install import inspect
from .vendor.record import read_package, refuse_strays
from .vendor.rules import load_rules


def package_files(project: Project) -> Tree:
    """An sdist carries its generated half. A checkout's may be absent or stale, so it is made afresh from the pin."""
    if (project.root / "PKG-INFO").is_file():
        return read_package(project.package)
    generated = generate(None, load_rules(project.rules), project.patches).tree
    present = inspect(project.package, generated)
    if present.edits:
        heading = "these hand edits of generated files would be left out; run scripts/sync.py --save-patch NAME:"
        raise Failure(listing(heading, present.edits))
    ours = {path: data for path, data in normalised(read_tree(project.package)).items() if path not in present.tree}
    refuse_strays(project.package, ours, set())
    return ours | generated
