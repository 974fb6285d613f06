"""The build: one folder a backend, each with the package and what `kernels` needs to load it."""

import base64
import hashlib
import io
import zipfile
from pathlib import Path

from .api.model import Api
from .command import Failure
from .files import Tree, is_inside, json_bytes, normalised, read_bytes, sha256, top_entries
from .manifest import BACKENDS, Manifest
from .project import Project
from .source import parse, python_files
from .swap import swap
from .vendor.record import read_package, read_record


def bundle_files(project: Project) -> Tree:
    """What every copy of the bundle holds, however it is installed."""
    tree = read_package(project.package)
    record = read_record(project.package)
    for path, data in python_files(tree).items():
        if record and path not in record.files:  # the sync has parsed the others
            parse(str(project.package / path), data)
    return tree | normalised({"LICENSE": read_bytes(project.root / "LICENSE")})


def _symbols(api: Api) -> bytes:
    """What `kernels describe-api` prints."""
    layers = [name.split(".")[1] for name, entry in api.items() if name.startswith("layers.") and entry.kind == "class"]

    def flags(layer: str) -> dict[str, bool | None]:
        entries = {flag: api.get(f"layers.{layer}.{flag}") for flag in ("has_backward", "can_torch_compile")}
        return {flag: entry.value == "True" if entry else None for flag, entry in entries.items()}

    return json_bytes(
        {
            "schema_version": 1,
            "functions": [{"name": name} for name, e in api.items() if e.kind == "function" and "." not in name],
            "layers": [{"name": layer, "attributes": flags(layer)} for layer in layers],
        }
    )


def _digests(files: Tree) -> dict[str, str]:
    return {path: base64.b64encode(hashlib.sha256(data).digest()).decode() for path, data in sorted(files.items())}


def _archive(files: Tree) -> bytes:
    """Its members have no date and are not compressed, so that the same files give the same bytes with any zlib."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, contents in sorted(files.items()):
            member = zipfile.ZipInfo(path)
            member.create_system, member.external_attr = 3, 0o644 << 16
            archive.writestr(member, contents)
    return data.getvalue()


def variants(files: Tree, manifest: Manifest, api: Api, zipped: bool = False) -> Tree:
    """A client downloads each file by itself, so for the Hub the code is `zipped` into one."""
    files = files | {"symbols.json": _symbols(api)}
    # `kernels` imports a variant under its id, which also names its custom ops: other contents need another id.
    fingerprint = sha256(json_bytes([manifest.version, _digests(files), *["zip"] * zipped]))[:12]
    code = {path: data for path, data in files.items() if "/" in path or path.endswith(".py")}
    archive = _archive(code) if zipped else b""
    built: Tree = {}
    for backend in manifest.backends:
        module, variant = f"_{manifest.name.replace('-', '_')}_{backend}_{fingerprint}", files
        if zipped:
            variant = {path: data for path, data in files.items() if path not in code}
            variant |= {f"{module}.zip": archive, "__init__.py": read_bytes(Path(__file__).with_name("zip_entry.py"))}
        metadata = {
            "name": manifest.name,
            "id": module,
            "version": manifest.version,
            "license": manifest.license,
            **manifest.model_dump(include={"upstream", "source"}, exclude_none=True),
            **({"build-layout": "zip"} if zipped else {}),
            "python-depends": manifest.python_depends,
            "backend": {"type": backend},
            "digest": {"algorithm": "sha256", "files": _digests(variant)},
        }
        variant = variant | {"metadata.json": json_bytes(metadata)}
        built |= {f"torch-{backend}/{path}": data for path, data in sorted(variant.items())}
    return built


def write_variants(out: Path, built: Tree, project: Project) -> None:
    if is_inside(out, project.package):
        raise Failure(f"--out {out} lies inside the package, which would then hold its own build")
    every = [f"torch-{backend}" for backend in BACKENDS]
    ours = [name for name in every if (out / name / "metadata.json").is_file()]
    for name in top_entries(built):
        if name not in ours and (out / name).exists() and (not (out / name).is_dir() or any((out / name).iterdir())):
            raise Failure(f"{out / name} exists and is not a build (it has no metadata.json); move it away")
    swap(out, built, outgoing=ours)
