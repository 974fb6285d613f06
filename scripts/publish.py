#!/usr/bin/env python3
"""Checks, builds and uploads to the branch v<version>. Exit status: 0 done, 1 a check refused, 2 could not run."""

import argparse

from bundler.api.check import record
from bundler.command import Failure, run_main
from bundler.hub import Repository
from bundler.manifest import REPO_ID, load_manifest
from bundler.project import Project
from bundler.publish import SIGNATURE, plan, prepare, upload


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The token comes from HF_TOKEN or `hf auth login`.")
    parser.add_argument("repo", nargs="?", metavar="org/name", help="created if need be; default: build.toml's repo-id")
    parser.add_argument("--private", action="store_true", help="create it as private, and refuse a public one")
    parser.add_argument("--dry-run", action="store_true", help="list what would change, and change nothing")
    options, unknown = parser.parse_known_args()
    if unknown:  # argparse would repeat them, and one may be a token
        raise Failure(f"the only arguments are org/name, --private and --dry-run. {parser.epilog}")
    project = Project()
    manifest = load_manifest(project.manifest)
    repo = manifest.hub.repo_id if options.repo is None else options.repo
    if repo is None or not REPO_ID.fullmatch(repo):
        raise Failure("the repository must be named as org/name, here or as `repo-id` in build.toml")

    repository = Repository(repo)
    release, tree = prepare(project, manifest, repo)
    target = f"the branch {manifest.branch} of {repo}"
    if options.dry_run:
        steps = plan(repository, manifest.branch, release, tree, options.private)
        print(*steps.lines(), sep="\n")
        action = "update" if steps.head else "create"
        print(
            f"Dry run: would {action} {target}, uploading {len(steps.files)} files and removing {len(steps.removed)}."
        )
        return 0
    steps = upload(repository, manifest, release, tree, options.private)
    done = f"Published to {target}: {len(steps.files)} files uploaded, {len(steps.removed)} removed."
    print(done if steps.lines() else f"Nothing to upload: {target} is up to date.")
    if any(path.endswith(SIGNATURE) for path in steps.removed):
        print("The signatures of the builds that changed no longer held, and were removed. Sign those again.")
    if record(project, release):
        print(f"api.json now records version {release.version} as released. Commit it.")
    return 0


if __name__ == "__main__":
    run_main(main)
