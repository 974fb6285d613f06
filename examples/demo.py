#!/usr/bin/env python3
"""Load a build through `kernels`, and check and time each op on this device."""

import argparse
import sys
import time
from pathlib import Path

import kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "build",
        nargs="?",
        type=lambda text: Path(text).expanduser(),
        default=Path(__file__).resolve().parents[1] / "build",
    )
    build = parser.parse_args().build
    if not any(build.glob("torch-*")):
        sys.exit(f"error: {build} holds no build; `make build` makes one")
    start = time.perf_counter()
    fla = kernels.get_local_kernel(build)
    print(f"Loaded the bundle in {time.perf_counter() - start:.2f} s.\n")
    sys.exit(0 if fla.self_test().passed else 1)


if __name__ == "__main__":
    main()
