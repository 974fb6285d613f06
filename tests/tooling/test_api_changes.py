"""Reading an API from source, and the class of each change."""

import inspect
import itertools

import pytest
from bundler.api.compare import compare
from bundler.api.extract import extract
from bundler.api.release import Release, parse_release, release_bytes
from bundler.command import Failure
from hypothesis import given, settings
from hypothesis import strategies as st


def api(files):
    files = {"__init__.py": files} if isinstance(files, str) else files
    return extract({path: text.encode() for path, text in files.items()})


def classes(old, new):
    return {(change.name, change.label) for change in compare(api(old), api(new))}


def signature(parameters):
    return f"def f({parameters}): ...\n"


SIGNATURES = {
    "a parameter removed": ("a, b=1", "a", "breaking"),
    "a parameter renamed": ("a, b=1", "a, c=1", "breaking"),
    "a keyword-only parameter renamed": ("*, b=1", "*, c=1", "breaking"),
    "a parameter left to **kwargs": ("a, b=1, **kwargs", "a, **kwargs", "breaking"),
    "positionals swapped": ("a, b", "b, a", "breaking"),
    "a positional inserted before another": ("a, b=1", "a, c=2, b=1", "breaking"),
    "a positional inserted before *args": ("a, *args", "a, b=1, *args", "breaking"),
    "a new required parameter": ("a", "a, b", "breaking"),
    "a new required keyword": ("a", "a, *, b", "breaking"),
    "a default changed": ("a=1", "a=2", "breaking"),
    "a default's type changed": ("a=1", "a=True", "breaking"),
    "a default removed": ("a=None", "a", "breaking"),
    "made keyword-only": ("a, b=1", "a, *, b=1", "breaking"),
    "made positional-only": ("a, b", "a, /, b", "breaking"),
    "*args removed": ("a, *args", "a", "breaking"),
    "**kwargs removed": ("a, **kwargs", "a", "breaking"),
    "optional at the end": ("a", "a, b=1", "additive"),
    "optional at the end, before **kwargs": ("a, **kwargs", "a, b=1, **kwargs", "additive"),
    "optional and keyword-only": ("a, *, c=1", "a, *, b=1, c=1", "additive"),
    "a default added": ("a", "a=1", "additive"),
    "**kwargs added": ("a", "a, **kwargs", "additive"),
    "no longer keyword-only": ("a, *, b=1", "a, b=1", "additive"),
    "annotations": ("a, b=1", "a: int, b: 'float' = 1", None),
    "formatting": ("a='x', b=1e-5", '\n    a="x",  # c\n    b=0.00001,\n', None),
    "keyword-only parameters reordered": ("*, a=1, b=2", "*, b=2, a=1", None),
    "**kwargs renamed": ("*args, **kwargs", "*rest, **options", None),
}


@pytest.mark.parametrize("case", SIGNATURES)
def test_a_signature_change(case):
    old, new, expected = SIGNATURES[case]
    labels = {label for _, label in classes(signature(old), signature(new))}
    assert max(labels, default=None) == expected


F = signature("a, b=1")
LAYER = "class L:\n    can_torch_compile = True\n    def forward(self, x): ...\n"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (F, "", {("f", "breaking")}),
        (F, F.replace("f(", "g("), {("f", "breaking"), ("g", "additive")}),
        (F, F + "__all__ = []", {("f", "breaking")}),
        (F, "f = None", {("f", "breaking")}),
        (F, F + "g = f", {("g", "additive")}),
        (F, F + "def _private(): ...", set()),
        (F, "@decorated\ndef f(a, b=1):\n    'Docstring'\n", set()),
        (F, F + "f = compiled(f)", set()),
        (F, "_ONE = 1\ndef f(a, b=_ONE): ...", set()),
        ("_N = 1\ndef f(a=_N): ...", "_N = 2\ndef f(a=_N): ...", {("f", "breaking")}),
        (
            F,
            {"__init__.py": "from .a import f", "a/__init__.py": "from .b import g as f", "a/b.py": F + "g = f"},
            set(),
        ),
        (F, {"__init__.py": "from .f import f", "f.py": F}, set()),
        (F, {"__init__.py": "from .a import *", "a.py": F + "def g(): ...\n__all__ = ['f']"}, set()),
        (F, {"__init__.py": "from . import a\nf = a.f\n__all__ = []\n__all__ += ['f']", "a.py": F}, set()),
        (F, {"__init__.py": "try:\n    from .a import f\nexcept ImportError:\n    f = None", "a.py": F}, set()),
        ({"layers.py": LAYER}, {"layers.py": LAYER.replace("x)", "x, y)")}, {("layers.L.forward", "breaking")}),
        (
            {"layers.py": LAYER},
            {"layers.py": LAYER.replace("True", "False")},
            {("layers.L.can_torch_compile", "breaking")},
        ),
        ({"layers.py": LAYER}, {"layers.py": ""}, {("layers.L", "breaking")}),
        ({"layers.py": LAYER}, {"layers.py": LAYER.replace("L:", "_Base:") + "class L(_Base): ..."}, set()),
        ({"ops/__init__.py": F + "__all__ = ['f']"}, {"ops/__init__.py": F + "__all__ = []"}, {("ops.f", "breaking")}),
        (
            {"modules/__init__.py": "class N:\n    def __init__(self, d): ..."},
            {"modules/__init__.py": "class N:\n    def __init__(self, d, eps=0): ..."},
            {("modules.N", "additive")},
        ),
    ],
)
def test_a_change_of_names_or_files(old, new, expected):
    assert classes(old, new) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("__all__ = ['f']", "exports `f`, which leads to no definition"),
        ({"__init__.py": "from .a import f", "a.py": "from . import f"}, "leads to no definition"),
        ("\n__all__ = sorted(globals())", "__init__.py:2: `__all__` cannot be read"),
    ],
)
def test_an_api_that_cannot_be_read_is_not_guessed(files, message):
    with pytest.raises(Failure, match=message):
        api(files)


@st.composite
def signatures(draw):
    names = draw(st.permutations("abc"))[: draw(st.integers(0, 3))]
    required, slash, star = (draw(st.integers(0, len(names))) for _ in range(3))
    words = [name if index < required else f"{name}=1" for index, name in enumerate(names)]
    words[star:star] = ["*args"] if draw(st.booleans()) else ["*"] * (star < len(names))
    words[slash:slash] = ["/"] * (0 < slash <= star)
    return signature(", ".join(words + ["**kwargs"] * draw(st.booleans())))


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(signatures(), signatures())
def test_a_change_that_is_not_breaking_keeps_every_call_working(old, new):
    release = Release(1, api(old))
    assert parse_release(release_bytes(release), "api.json") == release
    if ("f", "breaking") in classes(old, new):
        return
    scopes = {}, {}
    exec(old.replace("...", "return locals()"), scopes[0])
    exec(new.replace("...", "return locals()"), scopes[1])
    named = [p.name for p in inspect.signature(scopes[0]["f"]).parameters.values() if p.kind in (1, 3)]
    for count, chosen in itertools.product(range(5), itertools.product((0, 1), repeat=len(named))):
        positional, keywords = range(10, 10 + count), {name: name for name in itertools.compress(named, chosen)}
        try:
            expected = scopes[0]["f"](*positional, **keywords)
        except TypeError:
            continue
        assert scopes[1]["f"](*positional, **keywords).items() >= expected.items()
