#!/usr/bin/env python3
"""Writes a variant that `kernels` can load for each backend in build.toml. Exit status: 0 done, 2 could not run."""

import argparse

from bundler.api.extract import extract
from bundler.command import run_main
from bundler.files import user_path
from bundler.manifest import load_manifest
from bundler.project import Project
from bundler.variants import bundle_files, variants, write_variants


def main() -> int:
    project = Project()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=user_path, default=project.root / "build", metavar="DIR", help="default: build")
    out = parser.parse_args().out

    manifest, files = load_manifest(project.manifest), bundle_files(project)
    write_variants(out, variants(files, manifest, extract(files, f"{project.package}/")), project)
    print(f"Built {manifest.name} version {manifest.version} for {', '.join(manifest.backends)} in {out}")
    return 0


if __name__ == "__main__":
    run_main(main)
