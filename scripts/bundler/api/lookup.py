"""Finding what a name means in a package's source, through re-exports and aliases. Only the files met are parsed."""

import ast
from dataclasses import dataclass

from ..command import Failure
from ..files import Tree
from ..source import DEFINITIONS, Module, bound_by, bound_name, imported_module, modules_of, parse, statements


@dataclass(frozen=True)
class Found:
    module: Module
    node: ast.AST | None = None  # a definition, an assigned value or an import from outside; None for the module


def _bindings(scope: ast.AST) -> list[ast.stmt]:
    """A scope's statements, those that win first: later ones, but an `except` branch only as a last resort."""
    every = list(statements(scope, nested=False))
    handlers = [handler for node in every if isinstance(node, ast.Try) for handler in node.handlers]
    fallbacks = {node for handler in handlers for node in statements(handler, nested=False)}
    return sorted(every, key=lambda node: (node in fallbacks, -node.lineno, -node.col_offset))


class Package:
    def __init__(self, tree: Tree, where: str) -> None:
        self.tree, self.where, self.modules = tree, where, modules_of(tree)

    def file(self, module: Module) -> str:
        return f"{self.where}{self.modules.get(module) or '/'.join(module)}"

    def scope(self, module: Module) -> ast.Module:
        path = self.modules.get(module)
        return parse(self.file(module), self.tree[path] if path else b"")

    def name(self, module: Module, name: str, seen: frozenset[tuple[Module, str]] = frozenset()) -> Found | None:
        if (module, name) not in seen:
            seen |= {(module, name)}
            for node in _bindings(self.scope(module)):
                if found := self._bound(module, node, name, seen):
                    return found
        return Found((*module, name)) if (*module, name) in self.modules else None

    def _bound(self, module: Module, node: ast.stmt, name: str, seen: frozenset[tuple[Module, str]]) -> Found | None:
        names = bound_by(node)
        if isinstance(node, ast.ImportFrom) and (name in names or "*" in names):
            origin = imported_module(self.modules[module] or "", node)
            if origin is None:
                return Found(module, node) if name in names else None
            if "*" in names:
                return self.name(origin, name, seen) if name in self.exports(origin, seen) else None
            return self.name(origin, next(alias.name for alias in node.names if bound_name(alias) == name), seen)
        if name not in names:
            return None
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and len(names) == 1:
            value = node.value
            # `f = decorate(f)` keeps the signature of the `f` before it.
            if isinstance(value, ast.Call) and [ast.unparse(arg) for arg in value.args] == [name]:
                return None
            return self.expression(module, value, seen) or Found(module, value)
        return Found(module, node)

    def expression(
        self, module: Module, node: ast.expr, seen: frozenset[tuple[Module, str]] = frozenset()
    ) -> Found | None:
        """What a name or a dotted name refers to."""
        if isinstance(node, ast.Name):
            return self.name(module, node.id, seen)
        if isinstance(node, ast.Attribute) and (owner := self.expression(module, node.value, seen)) and not owner.node:
            return self.name(owner.module, node.attr, seen)
        return None

    def exports(self, module: Module, seen: frozenset[tuple[Module, str]] = frozenset()) -> list[str]:
        """`__all__`, or without one the public names that the module defines or imports from the package."""
        if (module, "*") in seen:
            return []
        seen |= {(module, "*")}
        declared = self._declared(module, seen)
        if declared is not None:
            return declared
        names = []
        for node in statements(self.scope(module), nested=False):
            origin = imported_module(self.modules[module] or "", node) if isinstance(node, ast.ImportFrom) else None
            if origin is not None or isinstance(node, (ast.Assign, ast.AnnAssign, *DEFINITIONS)):
                names += self.exports(origin, seen) if origin and bound_by(node) == ["*"] else bound_by(node)
        return [name for name in names if not name.startswith("_")]

    def _declared(self, module: Module, seen: frozenset[tuple[Module, str]]) -> list[str] | None:
        def strings(node: ast.expr | None) -> list[str]:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                return [node.value]
            if isinstance(node, ast.List | ast.Tuple):
                return [name for item in node.elts for name in strings(item)]
            if isinstance(node, ast.Starred):
                return strings(node.value)
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
                return strings(node.left) + strings(node.right)
            if isinstance(node, ast.Attribute) and node.attr == "__all__":
                if (owner := self.expression(module, node.value, seen)) and not owner.node:
                    return self.exports(owner.module, seen)
            raise Failure(f"{self.file(module)}:{getattr(node, 'lineno', 1)}: `__all__` cannot be read without running")

        names: list[str] | None = None
        for node in statements(self.scope(module), nested=False):
            match node:
                case ast.Assign() | ast.AnnAssign() if "__all__" in bound_by(node):
                    names = strings(node.value)
                case ast.AugAssign(ast.Name("__all__"), ast.Add(), more) | ast.Expr(
                    ast.Call(ast.Attribute(ast.Name("__all__"), "append" | "extend"), [more])
                ):
                    names = (names or []) + strings(more)
                case ast.Expr(ast.Call(ast.Attribute(ast.Name("__all__"), "remove"), [gone])):
                    names = [name for name in names or [] if name not in strings(gone)]
        return names
