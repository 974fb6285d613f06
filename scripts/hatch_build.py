"""Puts both halves of the bundle into wheels and sdists, without writing to the checkout."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.append(str(Path(__file__).parent))
from bundler.command import Failure, redact
from bundler.distribution import package_files
from bundler.files import write_tree
from bundler.project import Project


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("error: the folder fla is installed as fla_bundle, so it cannot be editable; drop -e")
        try:
            tree = package_files(Project(Path(self.root)))
        except Failure as error:
            sys.exit(f"error: {redact(str(error))}")
        self._staged = tempfile.TemporaryDirectory()
        write_tree(Path(self._staged.name), tree)
        folder = "fla_bundle" if self.target_name == "wheel" else "torch-ext/fla"
        build_data["force_include"][self._staged.name] = folder

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staged.cleanup()
