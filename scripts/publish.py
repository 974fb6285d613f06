#!/usr/bin/env python3
"""Checks, builds and uploads to the branch v<version>. Exit status: 0 done, 1 a check refused, 2 could not run."""

import argparse

from bundler.api.check import record
from bundler.command import Failure, run_main
from bundler.hub import Repository
from bundler.manifest import is_repo_id, load_manifest
from bundler.project import Project
from bundler.publish import plan, prepare, upload


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The token comes from HF_TOKEN or `hf auth login`.")
    parser.add_argument("repo", metavar="org/name", help="the kernel repository, which is created if need be")
    parser.add_argument("--dry-run", action="store_true", help="list what would change, and change nothing")
    options, unknown = parser.parse_known_args()
    if unknown:  # argparse would repeat them, and one may be a token
        raise Failure(f"the only arguments are org/name and --dry-run. {parser.epilog}")
    if not is_repo_id(options.repo):
        raise Failure("the repository must be named as org/name")

    project, repository = Project(), Repository(options.repo)
    manifest = load_manifest(project.manifest)
    release, tree = prepare(project, manifest, options.repo)
    target = f"the branch {manifest.branch} of {options.repo}"
    if options.dry_run:
        steps = plan(repository, manifest.branch, release, tree)
        print(*steps.lines(), sep="\n")
        action = "update" if steps.head else "create"
        print(
            f"Dry run: would {action} {target}, uploading {len(steps.files)} files and removing {len(steps.removed)}."
        )
        return 0
    steps = upload(repository, manifest, release, tree)
    done = f"Published to {target}: {len(steps.files)} files uploaded, {len(steps.removed)} removed."
    print(done if steps.lines() else f"Nothing to upload: {target} is up to date.")
    if record(project, release):
        print(f"api.json now records version {release.version} as released. Commit it.")
    return 0


if __name__ == "__main__":
    run_main(main)
