#!/usr/bin/env python3
"""Compares the public API with the last release. Exit status: 0 fine, 1 the rules forbid a change, 2 could not run."""

import argparse
import sys

from bundler.api.check import folders, record, working_tree
from bundler.api.release import Release, judge, read_release, release_at_merge_base
from bundler.api.report import advice, as_json, as_text
from bundler.command import run_main
from bundler.files import user_path
from bundler.project import Project


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    side = parser.add_mutually_exclusive_group()
    side.add_argument("--base", metavar="REF", help="compare with api.json at the merge base of HEAD and REF")
    side.add_argument("--old", type=user_path, metavar="DIR", help="compare this package folder with --new")
    parser.add_argument("--new", type=user_path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print the changes as a list of {name, class, detail}")
    parser.add_argument("--update", action="store_true", help="if the rules allow, record this API as released")
    options = parser.parse_args()
    if (options.old is None) != (options.new is None):
        parser.error("--old and --new go together")
    if options.update and (options.old or options.base is not None):
        parser.error("--update compares the working tree with api.json, so it takes neither --base nor --old")
    return options


def main() -> int:
    project, options = Project(), parse_options()
    old: Release | None
    if options.old:
        old, new = folders(project, options.old, options.new)
    else:
        old, new = read_release(project.api), working_tree(project)
        if options.base is not None:
            old = release_at_merge_base(project.api, options.base)
    verdict = judge(old, new, project.breaks) if old else None
    allowed = verdict is None or verdict.allowed

    if options.update and allowed and record(project, new):
        outcome = f"api.json now records version {new.version} ({len(new.api)} names) as released. Commit it."
    elif verdict is None:
        outcome = f"Nothing was released before, so the API ({len(new.api)} names) is free to change."
    else:
        outcome = advice(verdict) if options.json else as_text(verdict)
    if options.json:
        print(as_json(verdict.changes if verdict else []))
    print(outcome, file=sys.stderr if options.json else sys.stdout)
    return 0 if allowed else 1


if __name__ == "__main__":
    run_main(main)
