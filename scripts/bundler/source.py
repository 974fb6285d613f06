"""Python source without running it: parsing, what a module binds and imports, and edits that splice bytes."""

import ast
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .command import Failure
from .files import Tree

Module = tuple[str, ...]  # a dotted name below the package's root; () is the root
Located = ast.stmt | ast.expr | ast.keyword | ast.alias
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@functools.lru_cache(maxsize=2048)
def parse(path: str, data: bytes) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # invalid escapes in someone else's docstrings
            return ast.parse(data, path)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise Failure(f"{path}:{line}: does not parse: {getattr(error, 'msg', error)}") from None


def python_files(tree: Tree) -> Tree:
    return {path: data for path, data in tree.items() if path.endswith(".py")}


def module_of(path: str) -> Module:
    parts = tuple(path.removesuffix(".py").split("/"))
    return parts[:-1] if parts[-1] == "__init__" else parts


def modules_of(tree: Iterable[str]) -> dict[Module, str | None]:
    """Each importable module's file; None for a folder with no `__init__.py`."""
    files = {module_of(path): path for path in tree if path.endswith(".py")}
    return {**{module[:depth]: None for module in files for depth in range(len(module))}, **files}


def own_module(dotted: str) -> Module | None:
    """An absolute name under `fla`, or None for any other package."""
    top, *rest = dotted.split(".")
    return tuple(rest) if top == "fla" else None


def imported_module(path: str, node: ast.ImportFrom) -> Module | None:
    """The module that `node` imports from, or None if it lies outside the package."""
    if not node.level:
        return own_module(node.module or "")
    folders = path.split("/")[:-1]
    if node.level - 1 > len(folders):
        return None
    return (*folders[: len(folders) - node.level + 1], *(node.module.split(".") if node.module else ()))


def blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for field in ("body", "handlers", "cases", "orelse", "finalbody"):
        children = getattr(node, field, None)
        if field in ("handlers", "cases"):
            yield from (child.body for child in children or ())
        elif children:
            yield children


def statements(node: ast.AST, *, nested: bool = True) -> Iterator[ast.stmt]:
    """Statements in source order; those inside functions and classes only if `nested`."""
    for block in blocks(node):
        for statement in block:
            yield statement
            if hasattr(statement, "body") or hasattr(statement, "cases"):
                if nested or not isinstance(statement, DEFINITIONS):
                    yield from statements(statement, nested=nested)


@functools.lru_cache(maxsize=2048)
def imports(path: str, data: bytes) -> list[tuple[ast.stmt, Module, str | None]]:
    """Each import from inside the package: its statement, the module, and the name taken from it."""
    found: list[tuple[ast.stmt, Module, str | None]] = []
    for node in statements(parse(path, data)):
        if isinstance(node, ast.ImportFrom) and (module := imported_module(path, node)) is not None:
            found += [(node, module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Import):
            found += [(node, m, None) for alias in node.names if (m := own_module(alias.name)) is not None]
    return found


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def bound_by(node: ast.stmt) -> list[str]:
    """The names that a statement itself binds; "*" for a star import."""
    if isinstance(node, DEFINITIONS):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [bound_name(alias) for alias in node.names]
    targets: list[ast.AST] = []
    if isinstance(node, ast.Assign):
        targets += node.targets
    elif isinstance(node, ast.AnnAssign | ast.For):
        targets.append(node.target)
    elif isinstance(node, ast.With):
        targets += node.items
    names = (inner for target in targets for inner in ast.walk(target) if isinstance(inner, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


class Edit(NamedTuple):
    start: int
    end: int
    text: bytes


class Source:
    """A file and its syntax tree. Offsets count UTF-8 bytes, as `ast`'s columns do."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.data, self.tree = path, data, parse(path, data)
        self._lines = [0, *itertools.accumulate(len(line) + 1 for line in data.split(b"\n"))]

    def line_start(self, line: int) -> int:
        return min(self._lines[line - 1], len(self.data))

    def start(self, node: Located) -> int:
        if isinstance(node, DEFINITIONS) and node.decorator_list:
            return self.data.rindex(b"@", 0, self.start(node.decorator_list[0]))
        return self.line_start(node.lineno) + node.col_offset

    def end(self, node: Located) -> int:
        return self.line_start(node.end_lineno or node.lineno) + (node.end_col_offset or 0)

    def text(self, node: Located) -> bytes:
        return self.data[self.start(node) : self.end(node)]

    def before(self, node: Located) -> bytes:
        """What precedes `node` on its first line."""
        start = self.start(node)
        return self.data[self.data.rfind(b"\n", 0, start) + 1 : start]

    def replace(self, node: Located, text: str | bytes) -> Edit:
        return Edit(self.start(node), self.end(node), text.encode() if isinstance(text, str) else text)

    def edited(self, edits: Iterable[Edit]) -> bytes:
        """The file with `edits` made. Of two that overlap, only the one that starts first is."""
        pieces, position = [], 0
        for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
            if edit.start >= position:
                pieces += [self.data[position : edit.start], edit.text]
                position = edit.end
        return b"".join([*pieces, self.data[position:]])
