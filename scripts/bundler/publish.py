"""From the working tree to a version's branch on the Hub."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from .api.extract import extract
from .api.release import Release, judge, parse_release, read_release, release_bytes
from .api.report import as_text
from .card import model_card
from .command import Failure, Refusal, listing
from .files import Tree, normalised, read_tree
from .hub import Head, Repository
from .manifest import Manifest
from .project import Project
from .variants import bundle_files, variants
from .vendor.rules import load_rules
from .vendor.sync import check

CARD = "README.md"
SIGNATURE = "metadata.json.sigstore"  # It signs the metadata.json beside it.


@dataclass(frozen=True)
class Plan:
    files: Tree  # to add or change
    removed: list[str]
    head: Head | None
    card: Tree  # for main, where the Hub shows it

    def lines(self) -> list[str]:
        old = self.head.files if self.head else {}
        return [
            *(f"{'change' if path in old else 'add'} {path}" for path in self.files),
            *(f"remove {path}" for path in self.removed),
            *(f"write {path} on main" for path in self.card),
        ]

    def removals(self) -> list[str]:
        """`removed`, with one entry for each folder that goes whole, so that it all fits in one commit."""
        staying = {*(self.head.files.keys() - set(self.removed) if self.head else ()), *self.files}
        needed = {folder for path in staying for folder in PurePosixPath(path).parents}
        return sorted(
            {
                next((f"{folder}/" for folder in reversed(PurePosixPath(path).parents) if folder not in needed), path)
                for path in self.removed
            }
        )


def prepare(project: Project, manifest: Manifest, repo: str) -> tuple[Release, Tree]:
    """Checks the working tree, and builds all that the branch is to hold."""
    released = read_release(project.api)
    if drift := check(project, None, project.package):
        raise Refusal(listing("the vendored tree is not what the pin gives; run scripts/sync.py:", drift))
    files = bundle_files(project)
    release = Release(manifest.version, extract(files, f"{project.package}/"))
    if released and not (verdict := judge(released, release, project.breaks)).allowed:
        raise Refusal(f"the API check fails:\n\n{as_text(verdict)}")
    tree = {f"build/{path}": data for path, data in variants(files, manifest, release.api, zipped=True).items()}
    tree |= normalised(read_tree(project.hub, ["benchmarks"]))
    card = model_card(repo, manifest, release.api, load_rules(project.rules).pin.version)
    return release, tree | {CARD: card, "api.json": release_bytes(release)}


def _card_for_main(repository: Repository, version: int, card: bytes) -> Tree:
    """Main shows the newest version's, so a fix to an older one leaves it alone."""
    if any(re.fullmatch(r"v\d+", name) and int(name[1:]) > version for name in repository.branches() or ()):
        return {}
    main = repository.head("main")
    return {} if main and main.holds(CARD, card) else {CARD: card}


def _is_stale(path: str, changed: Tree, variants: set[str], is_new_version: bool) -> bool:
    """For a file on the branch that we do not publish. Someone else's file or variant stays."""
    if is_new_version and path.startswith("build/"):
        return True
    variant = "/".join(path.split("/")[:2])
    return variant in variants and (path != f"{variant}/{SIGNATURE}" or f"{variant}/metadata.json" in changed)


def plan(repository: Repository, branch: str, release: Release, tree: Tree, private: bool) -> Plan:
    if private and repository.branches() is not None and not repository.is_private():
        raise Refusal(f"{repository.repo} is public, and --private only creates one. Make it private in its settings")
    head, card = repository.head(branch), _card_for_main(repository, release.version, tree[CARD])
    if head is None:
        return Plan(tree, [], None, card)
    where = f"the branch {branch} of {repository.repo}"
    published = (
        parse_release(repository.read(head, "api.json"), f"api.json on {where}") if "api.json" in head.files else None
    )
    cure = "Users pin that branch, so set a higher `version` in build.toml"
    # A new branch begins as a copy of main, which may hold another version.
    is_new_version = published is None or published.version != release.version
    if published and not is_new_version and (changes := published.changes_in(release)):
        raise Refusal(listing(f"{where} has another API. {cure}:", (f"{c.name}: {c.detail}" for c in changes)))
    if not published and any(path.startswith("build/") for path in head.files) and head != repository.head("main"):
        raise Refusal(f"{where} holds a build with no api.json, so its API is unknown. {cure}")
    files = {path: data for path, data in tree.items() if not head.holds(path, data)}
    ours = {path.rpartition("/")[0] for path in tree if path.startswith("build/")}
    removed = [path for path in sorted(head.files.keys() - tree.keys()) if _is_stale(path, files, ours, is_new_version)]
    return Plan(files, removed, head, card)


def upload(repository: Repository, manifest: Manifest, release: Release, tree: Tree, private: bool) -> Plan:
    steps = plan(repository, manifest.branch, release, tree, private)
    if steps.head is None:
        repository.create(manifest.branch, private)
        steps = plan(repository, manifest.branch, release, tree, private)
    if steps.head is None:
        raise Failure(f"the Hub does not list the branch {manifest.branch} of {repository.repo} after creating it")
    message = f"Publish {manifest.name} version {manifest.version}"
    if steps.files or steps.removed:
        repository.commit(manifest.branch, steps.head, steps.files, steps.removals(), message)
    if steps.card and manifest.branch != "main" and (main := repository.head("main")):
        repository.commit("main", main, steps.card, [], message)
    return steps
