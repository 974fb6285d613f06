#!/usr/bin/env python3
"""Writes the source with its generated files, for kernel-builder and Nix. Exit status: 0 done, 2 could not run."""

import argparse

from bundler.command import run_main
from bundler.export import export
from bundler.files import user_path
from bundler.project import Project


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=user_path, metavar="DIR", help="a new folder, or an earlier export")
    out = parser.parse_args().out
    print(f"Exported {len(export(Project(), out))} files to {out}")
    return 0


if __name__ == "__main__":
    run_main(main)
