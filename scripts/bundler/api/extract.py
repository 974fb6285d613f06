"""The public API of a package: our root names, what those return, the layers, and every `__all__` of upstream's."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..command import Failure
from ..files import Tree, normalised, read_tree
from ..source import Module, bound_by
from .lookup import Found, Package
from .model import TOP_MODULES, Api, Entry, Kind, Parameter, parameters_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LAYER_FLAGS = ("has_backward", "can_torch_compile")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _decorators(node: _Function | ast.ClassDef) -> set[str]:
    return {ast.unparse(d.func if isinstance(d, ast.Call) else d).rpartition(".")[2] for d in node.decorator_list}


def _default(package: Package, module: Module, text: str | None) -> str | None:
    """A default that names a constant is the constant's value, since that is what a caller gets."""
    found = package.expression(module, ast.parse(text, mode="eval").body) if text else None
    if found and isinstance(found.node, ast.Constant | ast.UnaryOp | ast.Tuple | ast.BinOp | ast.Attribute):
        return ast.unparse(found.node)
    return text


def _signature(package: Package, module: Module, node: _Function, method: bool = False) -> tuple[Parameter, ...]:
    parameters = parameters_of(node.args)
    if method and "staticmethod" not in _decorators(node) and parameters and parameters[0].positional:
        parameters = parameters[1:]
    return tuple(replace(p, default=_default(package, module, p.default)) for p in parameters)


def _lineage(package: Package, found: Found | None, seen: tuple[Found, ...] = ()) -> list[tuple[Module, ast.ClassDef]]:
    """A class, then those of its bases that the package defines."""
    if not found or found in seen or not isinstance(found.node, ast.ClassDef):
        return []
    bases = (package.expression(found.module, base) for base in found.node.bases)
    return [(found.module, found.node), *(c for base in bases for c in _lineage(package, base, (*seen, found)))]


def _class(package: Package, name: str, found: Found) -> Iterator[tuple[str, Entry]]:
    lineage = _lineage(package, found)
    members = {n: (module, node) for module, cls in reversed(lineage) for node in cls.body for n in bound_by(node)}
    constructor = tuple(
        Parameter(member, Kind.ORDINARY, ast.unparse(node.value) if node.value else None)
        for member, (_, node) in members.items()
        if isinstance(node, ast.AnnAssign) and "dataclass" in _decorators(lineage[0][1])
    )
    for member, (module, node) in members.items():
        value = getattr(node, "value", None)
        if isinstance(value, ast.Name | ast.Attribute):  # forward = some_function
            target = package.expression(module, value)
            if target and isinstance(target.node, _FUNCTIONS):
                module, node = target.module, target.node
        if member == "__init__" and isinstance(node, _FUNCTIONS):
            constructor = _signature(package, module, node, method=True)
        elif isinstance(node, _FUNCTIONS) and not member.startswith("_"):
            attribute = _decorators(node) & {"property", "cached_property", "setter"}
            entry = Entry("value") if attribute else Entry("function", _signature(package, module, node, method=True))
            yield f"{name}.{member}", entry
        elif member in _LAYER_FLAGS and isinstance(value, ast.Constant):
            yield f"{name}.{member}", Entry("flag", value=str(bool(value.value)))
    yield name, Entry("class", constructor)


def _returned(package: Package, name: str, module: Module, annotation: ast.expr | None) -> Iterator[tuple[str, Entry]]:
    """The members of a class of ours that a function returns, as `f().member`. Its own name and its constructor are
    not public. The items of a list among its fields count too, as `f().field[].member`."""
    found = package.expression(module, annotation) if annotation else None
    if not found or not isinstance(found.node, ast.ClassDef):
        return
    yield from ((member, entry) for member, entry in _class(package, name, found) if member != name)
    for node in found.node.body:
        if isinstance(node, ast.AnnAssign) and not (field := ast.unparse(node.target)).startswith("_"):
            yield f"{name}.{field}", Entry("value")
            match node.annotation:
                case ast.Subscript(ast.Name("list"), item) if f".{field}[]" not in name:
                    yield from _returned(package, f"{name}.{field}[]", found.module, item)


def _entries(package: Package, module: Module) -> Iterator[tuple[str, Entry]]:
    for export in package.exports(module):
        name, found = ".".join((*module, export)), package.name(module, export)
        if name == "__version__":
            yield name, Entry("value")
        elif export.startswith("_"):
            continue
        elif found is None and ".".join(module) not in TOP_MODULES:
            continue  # Upstream has a few such names, which nobody can import.
        elif found is None:
            raise Failure(f"{package.file(module)} exports `{export}`, which leads to no definition")
        elif isinstance(found.node, ast.ClassDef):
            yield from _class(package, name, found)
        elif isinstance(found.node, _FUNCTIONS):
            yield name, Entry("function", _signature(package, found.module, found.node))
            if not module:
                yield from _returned(package, f"{name}()", found.module, found.node.returns)
        else:
            yield name, Entry("value" if found.node else "module")


def _is_public(module: Module, source: bytes) -> bool:
    if ".".join(module) in TOP_MODULES:
        return True
    is_upstreams = module[0] in ("ops", "modules", "utils", "backends")
    is_private = any(part.startswith("_") for part in module)
    return is_upstreams and not is_private and re.search(rb"(?m)^__all__\b", source) is not None


def extract(tree: Tree, where: str = "") -> Api:
    """`where` goes before the paths in messages."""
    package = Package(tree, where)
    public = [module for module, path in package.modules.items() if path and _is_public(module, tree[path])]
    return dict(sorted(entry for module in public for entry in dict(_entries(package, module)).items()))


def extract_folder(folder: Path) -> Api:
    if not any((folder / name).is_file() for name in ("__init__.py", "ops/__init__.py")):
        raise Failure(f"{folder} is not a package folder: it has neither __init__.py nor ops/__init__.py")
    return extract(normalised(read_tree(folder)), f"{folder}/")
