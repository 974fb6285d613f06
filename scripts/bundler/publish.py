"""From the working tree to a version's branch on the Hub."""

from dataclasses import dataclass

from .api.compare import compare
from .api.extract import extract
from .api.release import Release, judge, parse_release, read_release, release_bytes
from .api.report import as_text
from .card import model_card
from .command import Failure, Refusal, listing
from .files import Tree
from .hub import Head, Repository
from .manifest import Manifest
from .project import Project
from .variants import bundle_files, variants
from .vendor.rules import load_rules
from .vendor.sync import check

_HUBS_OWN = (".gitattributes", "kernel-status.toml")  # files on a branch that are not ours to remove


@dataclass(frozen=True)
class Plan:
    files: Tree  # to add or change
    removed: list[str]
    head: Head | None

    def lines(self) -> list[str]:
        old = self.head.files if self.head else {}
        return [
            *(f"{'change' if path in old else 'add'} {path}" for path in self.files),
            *(f"remove {path}" for path in self.removed),
        ]


def prepare(project: Project, manifest: Manifest, repo: str) -> tuple[Release, Tree]:
    """Checks the working tree, and builds all that the branch is to hold."""
    released = read_release(project.api)
    if drift := check(project, None, project.package):
        raise Refusal(listing("the vendored tree is not what the pin gives; run scripts/sync.py:", drift))
    files = bundle_files(project)
    release = Release(manifest.version, extract(files, f"{project.package}/"))
    if released and not (verdict := judge(released, release, project.breaks)).allowed:
        raise Refusal(f"the API check fails:\n\n{as_text(verdict)}")
    tree = {f"build/{path}": data for path, data in variants(files, manifest, release.api).items()}
    card = model_card(repo, manifest, release.api, load_rules(project.rules).pin.version)
    return release, tree | {"README.md": card, "api.json": release_bytes(release)}


def plan(repository: Repository, branch: str, release: Release, tree: Tree) -> Plan:
    head = repository.head(branch)
    if head is None:
        return Plan(tree, [], None)
    where = f"the branch {branch} of {repository.repo}"
    published = (
        parse_release(repository.read(head, "api.json"), f"api.json on {where}") if "api.json" in head.files else None
    )
    cure = "Users pin that branch, so set a higher `version` in build.toml"
    # A new branch begins as a copy of main, which may hold another version.
    if published and published.version == release.version and (changes := compare(published.api, release.api)):
        raise Refusal(listing(f"{where} has another API. {cure}:", (f"{c.name}: {c.detail}" for c in changes)))
    if not published and any(path.startswith("build/") for path in head.files) and head != repository.head("main"):
        raise Refusal(f"{where} holds a build with no api.json, so its API is unknown. {cure}")
    files = {path: data for path, data in tree.items() if not head.holds(path, data)}
    return Plan(files, sorted(head.files.keys() - tree.keys() - set(_HUBS_OWN)), head)


def upload(repository: Repository, manifest: Manifest, release: Release, tree: Tree) -> Plan:
    steps = plan(repository, manifest.branch, release, tree)
    if steps.head is None:
        repository.create(manifest.branch)
        steps = plan(repository, manifest.branch, release, tree)
    if steps.head is None:
        raise Failure(f"the Hub does not list the branch {manifest.branch} of {repository.repo} after creating it")
    if steps.lines():
        message = f"Publish {manifest.name} version {manifest.version}"
        repository.commit(manifest.branch, steps.head, steps.files, steps.removed, message)
    return steps
