"""The package's shape: which file may import which, and where kernel code and host code live."""

import ast
import graphlib
from pathlib import Path

from support.bundle import PACKAGE, ROOT
from support.every_kernel import SCENARIOS

NATIVE = PACKAGE / "native"
TREES = {path: ast.parse(path.read_bytes()) for path in NATIVE.rglob("*.py")}
# A part may import those before it.
LAYERS = [
    "runtime",
    "device",
    "context.py",
    "attention.py",
    "vendored.py",
    "norm",
    "conv",
    "mla",
    "delta_rule",
    "step",
    "self_test.py",
    "integrations",
]


def imports_of(path):
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = Path(path.parents[node.level - 1], *(node.module or "").split("."))
            candidates = [base.with_suffix(".py"), *(base / f"{alias.name}.py" for alias in node.names)]
            yield from (candidate for candidate in candidates if candidate in TREES)


def test_imports_have_no_cycle_and_run_down_the_layers():
    graph = {path: set(imports_of(path)) for path in TREES}
    assert sum(map(len, graph.values())) > 200
    graphlib.TopologicalSorter(graph).prepare()
    for path, imported in graph.items():
        for other in imported:
            assert LAYERS.index(other.relative_to(NATIVE).parts[0]) <= LAYERS.index(path.relative_to(NATIVE).parts[0])


def is_compiled(node):
    return isinstance(node, ast.FunctionDef) and any(".jit" in ast.unparse(each) for each in node.decorator_list)


def test_a_file_with_kernel_code_launches_nothing_and_holds_no_tensor():
    files = [path for path, tree in TREES.items() if any(map(is_compiled, tree.body))]
    assert len(files) > 30
    for path in files:
        names = {node.id for node in ast.walk(TREES[path]) if isinstance(node, ast.Name)}
        assert not names & {"torch", "Tensor", "launch"}, path


def test_every_kernel_has_a_docstring_about_its_programs():
    kernels = {name for scenario in SCENARIOS.values() for name in scenario.kernels.split()} | {"attend_gfx950"}
    found = {node.name: node for tree in TREES.values() for node in tree.body if is_compiled(node)}
    words = "program", "grid"
    assert [
        name for name in kernels if not any(w in (ast.get_docstring(found[name]) or "").lower() for w in words)
    ] == []


def test_what_the_benchmarks_take_from_the_tests_does_not_import_them():
    for path in (ROOT / "tests" / "support").glob("*.py"):
        modules = [
            node.module or "" for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)
        ]
        assert not [name for name in modules if name.partition(".")[0] in ("harness", "suites")], path
