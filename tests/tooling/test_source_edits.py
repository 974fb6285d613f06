"""Stripping and rewriting, on the shapes of code that upstream has or could have."""

import importlib.util
import itertools
import sys
import textwrap

import pytest
from bundler.vendor.rewrite import rewrite
from bundler.vendor.rules import load_rules
from bundler.vendor.strip import strip
from hypothesis import given, settings
from hypothesis import strategies as st
from support.bundle import ROOT
from support.workshop import write

RULES = load_rules(ROOT / "upstream.toml")
TOPS = {"ops", "modules", "utils", "backends", "layers"}


def stripped(text, path="ops/gla/chunk.py"):
    return strip({path: text.encode()}, RULES)[path].decode()


def rewritten(text, path):
    return rewrite({path: text.encode()}, TOPS, {})[path].decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("BD = [64] if IS_NPU else [32, 64]\n", "BD = [32, 64]\n"),
        ("if IS_NPU and N > _NPU_MAX_GRID:\n    a()\nb()\n", "b()\n"),
        ("# why\n\n# the limit\n_NPU_MAX_GRID = 65535\nx = 1\n", "# why\n\nx = 1\n"),
        ("if a:\n    b()\nelif IS_NPU:\n    c()\nelse:\n    d()\n", "if a:\n    b()\nelse:\n    d()\n"),
        ("if IS_NPU:\n    b()\nelif c:\n    d()\n", "if c:\n    d()\n"),
        ("if not IS_NPU:\n    # kept\n    s = '''a\n    b'''\n", "# kept\ns = '''a\n    b'''\n"),
        ("if IS_NPU:\n    f = 1\nelse:\n    @jit\n    def f():\n        pass\n", "@jit\ndef f():\n    pass\n"),
        ("def f():\n    if not IS_NPU:\n        return 1\n    return torch.npu.x\n", "def f():\n    return 1\n"),
        ("def f():\n    if IS_NPU: return\n", "def f():\n    pass\n"),
        ("if x.device.type == 'npu' or y:\n    z()\n", "if y:\n    z()\n"),
        ("k[g](\n    x,\n    **ascend_compile_kwargs(),\n)\n", "k[g](\n    x,\n)\n"),
        ("NPU_OPTIONS = {}\nk(**NPU_OPTIONS, y=1)\n", "k(y=1)\n"),
        ("k(x, **ascend_compile_kwargs(a=1))\n", "k(x)\n"),
        ("from fla.utils import IS_NPU, a\nf(zero=IS_NPU)\n", "from fla.utils import a\nf(zero=False)\n"),
        ("from fla.utils import a, ascend_compile_kwargs\n", "from fla.utils import a\n"),
        ("@register('x')\nclass TritonAscendBackend:\n    pass\nx = 1\n", "x = 1\n"),
        ("if TritonAscendBackend.is_available():\n    a()\n", ""),
        ("if TileLangBackend.is_available():\n    from fla.ops.kda.backends import tilelang\n", ""),
        ("from .backends.flash_qla import Fast\nr.add(Fast())\n__all__ = ['Fast', 'a']\n", "__all__ = ['a']\n"),
        ("try:\n    import torch_npu\n    ok = True\nexcept ImportError:\n    ok = False\n", "ok = False\n"),
        ("try:\n    import tl\n    if hasattr(tl, 'cann'):\n        tl.a = 1\nexcept ImportError:\n    log()\n", ""),
        ("é = 'é'; import torch_npu\n", "é = 'é'; pass\n"),
    ],
)
def test_npu_code_is_folded_away(before, after):
    assert stripped(before) == after


@pytest.mark.parametrize(
    "text",
    [
        "IS_NPU = platform == 'npu'\nis_npu = IS_NPU\nIS_AMD = platform == 'hip'\nIS_INTEL = platform == 'xpu'\n",
        "def input_guard(ascending, cannot, INPUT):\n    '''Not on Ascend.'''\n    return IS_AMD  # or IS_NPU\n",
        "if TileLangBackend.is_available():\n    from fla.ops.common.backends import tilelang\n",
    ],
)
def test_flags_and_innocent_words_stay(text):
    assert stripped(text) == text


expressions = st.recursive(
    st.sampled_from(["IS_NPU", "IS_NPU", "a", "b", "(kind == 'npu')"]),
    lambda inner: (
        st.builds("(not {})".format, inner)
        | st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or"]), inner)
        | st.builds("({} and {} or {})".format, inner, inner, inner)
        | st.builds("({} if {} else {})".format, inner, inner, inner)
    ),
    max_leaves=6,
)


def branches(blocks):
    def join(tests, last):
        heads = [f"{'elif' if i else 'if'} {test}:" for i, (test, _) in enumerate(tests)] + ["else:"] * len(last)
        bodies = [body for _, body in tests] + last
        return "".join(f"{head}\n{textwrap.indent(body, '    ')}" for head, body in zip(heads, bodies, strict=True))

    return st.builds(
        join, st.lists(st.tuples(expressions, blocks), min_size=1, max_size=3), st.lists(blocks, max_size=1)
    )


programs = st.recursive(
    st.builds("out.append(({}, {}))\n".format, st.integers(0, 99), expressions) | st.just("return\n"),
    lambda inner: branches(inner) | st.builds("{}{}".format, inner, inner),
    max_leaves=6,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(programs)
def test_folding_never_changes_what_code_does_without_an_npu(body):
    before = "def f(a, b, out):\n" + textwrap.indent(body, "    ")
    after = stripped(before)
    assert "npu" not in after.lower()
    for a, b in itertools.product((0, 3), ("", "b")):
        outputs = [], []
        for text, out in zip((before, after), outputs, strict=True):
            exec(text + "\nf(a, b, out)", {"IS_NPU": False, "kind": "cuda", "a": a, "b": b, "out": out})
        assert repr(outputs[0]) == repr(outputs[1]), after


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("ops/gla/chunk.py", "from fla.utils import a", "from ...utils import a"),
        ("ops/gla/__init__.py", "from fla.utils import a", "from ...utils import a"),
        ("ops/gla.py", "from fla.utils import a", "from ..utils import a"),
        ("ops/__init__.py", "from fla.ops.gla import a", "from .gla import a"),
        ("backends.py", "from fla.utils import (a,  # b\n c)", "from .utils import (a,  # b\n c)"),
        ("ops/gla/chunk.py", "from fla.ops.gla import a as b", "from . import a as b"),
        ("ops/gla/chunk.py", "from fla import ops", "from ... import ops"),
        ("ops/gla/chunk.py", "from \\\n  fla.ops.kda import *", "from ..kda import *"),
        ("ops/gla/chunk.py", "import os, fla.ops.x as y", "import os; from .. import x as y"),
        ("ops/x.py", "def f():\n  if a: from fla.utils import b", "def f():\n  if a: from ..utils import b"),
        ("ops/x.py", "if TYPE_CHECKING:\n  from fla.utils import b", "if TYPE_CHECKING:\n  from ..utils import b"),
    ],
)
def test_imports_become_relative(path, before, after):
    assert rewritten(before, path) == after


def test_prose_and_other_packages_stay():
    text = '''"""fla.ops\n>>> from fla.ops import x"""
import flash_attn, flax  # from fla.ops import x
from flash_attn import fla
def f():
    "fla.ops.x"
    warn("fla.ops.x is slow", "fla.log", "fla", "from fla.ops import x")
'''
    assert rewritten(text, "ops/x.py") == text


@pytest.mark.parametrize("path", ["backends.py", "ops/gla/__init__.py", "ops/gla/chunk.py"])
def test_rewritten_code_reaches_its_own_copy(tmp_path, monkeypatch, path):
    text = """
import importlib, sys
import fla.ops.kda
import fla.ops.kda as alias
name = 'kda'
found = [
    fla.ops.kda,
    alias,
    importlib.import_module(f'fla.ops.{name}'),
    importlib.import_module('fla.ops.' + name),
    importlib.import_module("fla.ops.{}".format(name)),
    importlib.import_module('fla.%s.%s' % ('ops', name)),
    importlib.import_module('fla').ops.kda,
    sys.modules.get('fla.ops.kda'),
]
"""
    write(tmp_path, {"__init__.py": "", "ops/__init__.py": "", "ops/kda.py": "", path: rewritten(text, path)})
    root = f"copy_{tmp_path.name}"
    spec = importlib.util.spec_from_file_location(root, tmp_path / "__init__.py")
    monkeypatch.setitem(sys.modules, root, importlib.util.module_from_spec(spec))
    module = importlib.import_module(f"{root}.{path.removesuffix('.py').removesuffix('/__init__').replace('/', '.')}")
    assert [found.__name__ for found in module.found] == [f"{root}.ops.kda"] * 8
