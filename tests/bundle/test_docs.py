"""The Python blocks of the README and the docs. Those that are whole programs and need no Hub are run."""

import ast
import inspect
import os
import re

import fla_bundle
import pytest
from support.bundle import PACKAGE, ROOT
from support.workshop import python

BLOCKS = {
    f"{page.name}:{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")), 1)
}


def runs_offline(code):
    tree = ast.parse(code)
    return isinstance(tree.body[0], ast.Import | ast.ImportFrom) and "org/fla" not in ast.unparse(tree)


PROGRAMS = [name for name, code in BLOCKS.items() if runs_offline(code)]


def test_the_first_examples_are_among_those_that_run():
    assert {"README.md:2", "delta-rule.md:1", "mla.md:1"} <= set(PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_example_runs(name, build, tmp_path):
    (tmp_path / "build").symlink_to(build)
    (tmp_path / "fla_bundle").symlink_to(PACKAGE)
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | {"HF_HUB_OFFLINE": "1"}
    assert python("-c", BLOCKS[name] + "print('finished')", cwd=tmp_path, env=env).stdout.endswith("finished\n")


def test_the_calls_in_the_other_examples_fit_the_api():
    nodes = [node for name in BLOCKS.keys() - PROGRAMS for node in ast.walk(ast.parse(BLOCKS[name]))]
    calls = [node for node in nodes if isinstance(node, ast.Call) and re.fullmatch(r"fla\.\w+", ast.unparse(node.func))]
    assert calls
    for call in calls:
        signature = inspect.signature(getattr(fla_bundle, call.func.attr))
        signature.bind_partial(*call.args, **{keyword.arg: None for keyword in call.keywords if keyword.arg})


def test_the_api_page_lists_every_public_name():
    table = (ROOT / "docs" / "api.md").read_text("utf-8").partition("\n## ")[0]
    cells = re.findall(r"(?m)^\| (`.*?) \|", table)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(fla_bundle.__all__)


def test_every_link_between_pages_leads_to_a_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text("utf-8"))]
    assert len(links) > 40
    for page, link in links:
        path, _, anchor = link.partition("#")
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / path if path else page).read_text("utf-8"))
        anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
        assert not anchor or anchor in anchors, f"{page.name}: {link}"
