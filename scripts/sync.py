#!/usr/bin/env python3
"""Vendors flash-linear-attention into the package. Exit status: 0 done, 1 --check found drift, 2 could not run."""

import argparse

from bundler.command import listing, run_main
from bundler.files import user_path
from bundler.project import Project
from bundler.vendor.sync import check, save_patch, sync


def main() -> int:
    project = Project()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source", help="a fla-core version, `latest`, a wheel, a folder or git+URL@REF (default: the pin)"
    )
    parser.add_argument(
        "--dest", type=user_path, default=project.package, metavar="DIR", help="the package folder to fill"
    )
    parser.add_argument("--force", action="store_true", help="overwrite generated files that were edited by hand")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="report drift and write nothing")
    mode.add_argument("--update-pin", action="store_true", help="also pin this source in upstream.toml")
    mode.add_argument("--save-patch", metavar="NAME", help="save hand edits of generated files in patches/, then sync")
    options = parser.parse_args()

    if options.check:
        drift = check(project, options.source, options.dest)
        print(listing(f"{options.dest} is not what a sync would leave:", drift, 100) if drift else "No drift.")
        return 1 if drift else 0
    if options.save_patch is not None:
        print(save_patch(project, options.source, options.dest, options.save_patch))
    else:
        print(sync(project, options.source, options.dest, force=options.force, update_pin=options.update_pin))
    return 0


if __name__ == "__main__":
    run_main(main)
