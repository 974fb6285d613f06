"""scripts/check_public_api.py: the version rule, and what it compares with."""

import json
import shutil

import pytest
from support.workshop import commit_all, git, python, write

CHECK = "check_public_api"


def acknowledge(shop, version=2, name="double", reason="It was wrong"):
    write(shop.root, {"api-breaks.toml": f'[[break]]\nversion = {version}\nname = "{name}"\nreason = "{reason}"\n'})


def recorded(shop):
    return json.loads((shop.root / "api.json").read_text())


def test_the_api_is_free_until_the_first_release(synced):
    synced.set_signature("y")
    assert "Nothing was released" in synced.run(CHECK).stdout
    synced.run(CHECK, "--update")
    assert recorded(synced)["version"] == 1
    assert {"double", "layers.Double.forward", "ops.chunk_gla", "modules.Norm"} <= recorded(synced)["api"].keys()
    assert "is that of version 1" in synced.run(CHECK).stdout


def test_an_addition_needs_a_higher_version_and_update_is_no_way_round(released):
    released.set_signature("x, times=2, plus=0")
    message = r"additive: new optional parameter `plus=0`.*old +new.*> plus=0.*Set `version = 2` in build.toml"
    released.refuses(CHECK, status=1, saying=message)
    released.refuses(CHECK, "--update", status=1, saying=message)
    (change,) = json.loads(released.run(CHECK, "--json", status=1).stdout)
    assert change == {"name": "double", "class": "additive", "detail": "new optional parameter `plus=0`"}

    released.set_version(2)
    released.run(CHECK)
    before = (released.root / "api.json").read_text().splitlines()
    released.run(CHECK, "--update")
    added = set((released.root / "api.json").read_text().splitlines()) - set(before)
    assert {line.strip() for line in added} == {'"version": 2,', '"times=2",', '"plus=0"'}
    released.set_signature("x, times=2, plus=0, minus=0")
    released.refuses(CHECK, status=1, saying="Set `version = 3`")


def test_a_breaking_change_needs_a_version_and_an_acknowledgement(released):
    released.set_signature("x, times=3")
    acknowledge(released)
    released.refuses(CHECK, status=1, saying="Set `version = 2`")
    released.set_version(2)
    for wrong in ({"name": "other"}, {"version": 1}, {"version": 3}):
        acknowledge(released, **wrong)
        released.refuses(CHECK, "--update", status=1, saying='api-breaks.toml.*version = 2\nname = "double"')
    acknowledge(released, reason="")
    released.refuses(CHECK, saying="api-breaks.toml.*`reason` should be a string that is not blank")
    acknowledge(released)
    assert "acknowledged: It was wrong" in released.run(CHECK).stdout
    released.run(CHECK, "--update")

    released.set_version(3)
    released.set_signature("x, times=4")
    released.refuses(CHECK, status=1, saying="version = 3\nname")


def test_a_record_in_format_1_opens_and_what_it_could_not_hold_is_no_change(released):
    released.edit("api.json", '"format": 2', '"format": 1')
    deep = {"fla/ops/rare/__init__.py": "def rare():\n    pass\n\n\n__all__ = ['rare']\n"}
    released.run("sync", "--source", released.checkout(deep))
    assert "is that of version 1" in released.run(CHECK).stdout
    released.run(CHECK, "--update")
    assert recorded(released)["format"] == 2 and "ops.rare.rare" in recorded(released)["api"]
    released.run("sync")
    released.refuses(CHECK, status=1, saying="ops.rare.rare.*breaking")


def test_a_reason_with_accents_prints_in_any_locale(released):
    released.set_signature("x")
    released.set_version(2)
    acknowledge(released, reason="Zoë asked")
    assert "acknowledged: Zo" in released.run(CHECK, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_the_version_cannot_go_down(released):
    released.set_version(2)
    released.run(CHECK, "--update")
    released.set_version(1)
    released.refuses(CHECK, "--update", status=1, saying="Version 2 is released, and build.toml says 1")


def test_base_is_the_merge_base(released):
    commit_all(released.root)
    git(released.root, "branch", "feature")
    released.set_signature("x, times=2, plus=0")
    released.set_version(2)
    released.run(CHECK, "--update")
    commit_all(released.root)
    git(released.root, "switch", "feature")
    assert released.run(CHECK, "--base", "main", "--json").stdout == "[]\n"


def test_base_sees_through_a_rewritten_api_json(released):
    commit_all(released.root)
    released.set_signature("x")
    write(released.root, {"api.json": '{"format": 1, "version": null, "api": {}}'})
    released.run(CHECK, "--update")
    released.refuses(CHECK, "--base", "main", status=1, saying="`times` was removed")
    released.refuses(CHECK, "--base", "no-such-ref", saying="'no-such-ref' names no commit")
    released.refuses(CHECK, "--base=--all", saying="'--all' names no commit")


def test_two_folders_with_and_without_versions_of_their_own(released):
    old = shutil.copytree(released.package, released.folder / "old")
    assert released.run(CHECK, "--old", old, "--new", released.package, "--json").stdout == "[]\n"
    released.run("build")
    released.set_signature("x, times=2, plus=0")
    for folder in (old, "build/torch-cpu"):
        released.refuses(CHECK, "--old", folder, "--new", released.package, status=1, saying="plus=0")
    released.set_version(2)
    released.run(CHECK, "--old", old, "--new", released.package)
    released.refuses(CHECK, "--old", "scripts", "--new", old, saying="scripts is not a package folder")
    released.refuses(CHECK, "--old", old, saying="--old and --new go together")


def test_it_runs_none_of_the_package(released):
    released.edit("torch-ext/fla/__init__.py", r"\A", "raise SystemExit(9)\n")
    assert "is that of version 1" in released.run(CHECK).stdout


@pytest.mark.parametrize("version", [(3, 9), (3, 10), (3, 11)])
def test_a_python_that_lacks_what_the_scripts_need_is_told_so(shop, version):
    code = f"import sys; sys.version_info = {version}; import bundler.files"
    assert "3.10 with tomli" in python("-S", "-c", code, status=2, cwd=shop.root / "scripts").stderr


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("api.json", None, "api.json is missing"),
        ("api.json", '{"format": 1, "ver', "api.json is not valid JSON"),
        ("api.json", "[]", "api.json: the file should be a table"),
        ("api.json", '{"format": 3}', "`format` should be 1 or 2"),
        ("api.json", '{"format": 1, "api": {}}', "`version` is missing"),
        (
            "api.json",
            '{"format": 1, "version": 1, "api": {"f": {"kind": "function", "parameters": ["1"]}}}',
            "`api.f.parameters` should be",
        ),
        ("build.toml", "# é".encode("utf-16"), "build.toml is not UTF-8 text"),
        ("build.toml", None, "cannot read .*build.toml"),
        ("torch-ext/fla/native/double.py", "\ndef double(", "native/double.py:2: does not parse"),
        ("torch-ext/fla/UPSTREAM.json", None, "run scripts/sync.py"),
    ],
)
def test_bad_input(released, name, text, message):
    (released.root / name).unlink()
    write(released.root, {name: text})
    assert released.refuses(CHECK, "--update", saying=message).stderr.count("\n") == 1
