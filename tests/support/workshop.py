"""A small copy of the project, with the real scripts and a made-up upstream, for tests to break as they like."""

import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from .bundle import PACKAGE, ROOT

OLD_STACK = Path(sys.prefix) / "stacks" / "old"
UPSTREAM = {
    "fla/__init__.py": '__version__ = "9.0.0"\n',
    "fla/backends.py": "def register(function):\n    return function\n",
    "fla/utils/__init__.py": "from fla import __version__\n\nIS_NPU = False\nIS_AMD = False\nSCALE = 2\n",
    "fla/ops/__init__.py": "from fla.ops.gla import chunk_gla\n\n__all__ = ['chunk_gla']\n",
    "fla/ops/gla/__init__.py": "from fla.ops.gla.chunk import chunk_gla\n",
    "fla/ops/gla/chunk.py": "from fla.utils import SCALE\n\n\ndef chunk_gla(q, scale=None):\n    return q * SCALE\n",
    "fla/ops/rare/__init__.py": "def rare():\n    return 'rare'\n",
    "fla/modules/__init__.py": "class Norm:\n    def forward(self, x):\n        return x\n\n\n__all__ = ['Norm']\n",
    "LICENSE": "Upstream's terms\n",
}
ROOT_MODULE = """\
from . import layers
from .native.double import double
from .native.vendored import attribute as __getattr__

__all__ = ["__version__", "double", "layers", "modules", "ops"]
"""


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            path.write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not {"__pycache__", ".git"} & set(path.parts))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def zipped(files):
    """Keys are names, or `ZipInfo` for a member with attributes."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            if text is not None:
                member = name if isinstance(name, zipfile.ZipInfo) else zipfile.ZipInfo(name)
                archive.writestr(member, text, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    command = ["git", *identity, "-c", "init.defaultBranch=main", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(folder):
    if not (folder / ".git").exists():
        git(folder, "init")
    git(folder, "add", "--all")
    git(folder, "commit", "--message", "Change")
    return git(folder, "rev-parse", "HEAD")


def python(*arguments, status=0, **options):
    """Runs Python and checks its exit status. No failure may end in a traceback."""
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    result.output = result.stdout + result.stderr
    assert result.returncode == status, result.output
    assert "Traceback" not in result.output, result.output
    return result


def copy_project(root):
    """The project's own files, without the package."""
    shutil.copytree(ROOT / "scripts", root / "scripts")
    shutil.copytree(ROOT / "hub", root / "hub")
    for name in ("build.toml", "upstream.toml", "flake.nix", "pyproject.toml", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, root)


class Workshop:
    """Its paths have spaces and accents, its pip sees one folder and no index, and its version is 1."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "mon projét"
        self.package, self.index, self.cache = self.root / "torch-ext" / "fla", folder / "index", folder / "le caché"
        copy_project(self.root)
        write(self.root, {"api.json": '{"format": 1, "version": null, "api": {}}'})
        write(
            self.package,
            {
                "__init__.py": ROOT_MODULE,
                "layers.py": "class Double:\n    has_backward = True\n\n    def forward(self, x):\n        return x\n",
                "native/__init__.py": "",
                "native/double.py": "def double(x, times=2):\n    return x * times\n",
                "native/vendored.py": (PACKAGE / "native" / "vendored.py").read_text(),
            },
        )
        self.set_version(1)
        digest = hashlib.sha256(self.release("9.0.0").read_bytes()).hexdigest()
        self.edit("upstream.toml", r"(?s)\[pin\].*?\n\n", f'[pin]\nversion = "9.0.0"\nsha256 = "{digest}"\n\n')
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("PIP_")} | {
            "FLA_BUNDLE_CACHE": str(self.cache),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": self.index.as_uri(),
        }
        shutil.copytree(self.index, self.cache)

    def release(self, version, changes=None, distribution="fla_core", base=UPSTREAM):
        """Puts a wheel on the index."""
        info = f"{distribution}-{version}.dist-info"
        files = {**base, "fla/__init__.py": f'__version__ = "{version}"\n', **(changes or {})}
        files[f"{info}/licenses/LICENSE"] = files.pop("LICENSE", None)
        files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n"
        files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        name = f"{distribution}-{version}-py3-none-any.whl"
        return write(self.index, {name: zipped(files)}) / name

    def checkout(self, changes=None):
        """Upstream as a folder."""
        shutil.rmtree(self.folder / "up stream", ignore_errors=True)
        return write(self.folder / "up stream", UPSTREAM | (changes or {}))

    def edit(self, name, pattern, replacement):
        path = self.root / name
        text, count = re.subn(pattern, replacement, path.read_text("utf-8"), count=1)
        assert count, f"{name} has no {pattern}"
        path.write_text(text, "utf-8")

    def set_version(self, version):
        self.edit("build.toml", r"(?m)^version = .*", f"version = {version}")

    def set_signature(self, parameters):
        self.edit("torch-ext/fla/native/double.py", r"\(.*\)", f"({parameters})")

    def run(self, script, *arguments, status=0, env=None, **options):
        path = self.root / "scripts" / f"{script}.py"
        return python(path, *arguments, status=status, env=self.env | (env or {}), cwd=self.root, **options)

    def refuses(self, script, *arguments, saying, status=2, **options):
        """Checks that the command fails with a message that matches, and changes nothing."""
        before = snapshot(self.root)
        result = self.run(script, *arguments, status=status, **options)
        assert re.search(saying, result.output, re.S), result.output
        assert snapshot(self.root) == before
        return result
