"""Real releases of fla-core. Their wheels come through pip once, and from the cache after that."""

import json
import resource

import pytest
from bundler.api.extract import extract
from bundler.api.release import Release, read_release
from bundler.files import read_tree
from support.bundle import PACKAGE, ROOT
from support.workshop import python, snapshot


def timed(script, *arguments, **options):
    """The command's output. Its time is counted in CPU seconds, which other tests running beside it do not add to."""

    def spent():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    result = python(ROOT / "scripts" / f"{script}.py", *arguments, **options)
    assert spent() - before < 10
    return result.stdout


def test_the_pin_gives_the_tree_in_the_package_in_under_ten_seconds(tmp_path):
    assert "Needs attention" not in timed("sync", "--dest", tmp_path)
    tree = snapshot(tmp_path)
    assert tree.items() <= snapshot(PACKAGE).items()
    assert {"ops/common/backends/tilelang.py", "ops/attn/backends/tilelang.py", "ops/atk/__init__.py"} <= tree.keys()
    assert not [path for path in tree if "ascend" in path or "flash_" in path]
    for remnant in (b"ascend_compile_kwargs", b"extra.cann", b"TritonAscend", b"triton_ascend", b"if IS_NPU"):
        assert not [path for path, data in tree.items() if remnant in data]


def test_our_api_is_read_in_under_ten_seconds():
    assert timed("check_public_api", "--old", PACKAGE, "--new", PACKAGE, "--json") == "[]\n"


@pytest.mark.parametrize(
    ("word", "name"),
    [
        (b"chunk_gdn2", "ops.gdn2.chunk_gdn2"),
        (b"def undo", "kernelize().undo"),
        (b"def shard", "build_cp_context().shard"),
        (b"left_alone", "kernelize().left_alone"),
    ],
)
def test_renaming_a_familys_op_or_a_member_of_a_result_is_breaking(word, name):
    tree = read_tree(PACKAGE)
    before = read_release(ROOT / "api.json")
    renamed = Release(2, extract({path: data.replace(word, word + b"_x") for path, data in tree.items()}))
    assert name in {change.name for change in before.changes_in(renamed) if change.breaking}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    for version in ("0.5.2", "0.6.0", "0.6.1"):
        python(ROOT / "scripts/sync.py", "--source", version, "--dest", folder / version)
    return folder


def changes(history, old, new):
    arguments = ("--old", history / old, "--new", history / new, "--json")
    found = json.loads(python(ROOT / "scripts/check_public_api.py", *arguments, status=1).stdout)
    return [(change["class"], change["detail"]) for change in found if change["name"] == "ops.chunk_gated_delta_rule"]


def test_real_changes_are_classed(history):
    added = ["return_intermediate_states=False", "disable_recompute=False", "use_graph=False", "max_num_seqs=None"]
    assert changes(history, "0.6.0", "0.6.1") == [("additive", f"new optional parameter `{p}`") for p in added]
    inserted = "new parameter `chunk_indices=None` was inserted before `cp_context`"
    assert ("breaking", inserted) in changes(history, "0.5.2", "0.6.0")


@pytest.mark.parametrize("version", ["0.6.0", "0.6.1"])
def test_earlier_releases_import_whole(history, version):
    assert (history / version / "utils/layers.py").exists() == (version == "0.6.0")
    (history / version / "__init__.py").write_text("from ._version import __version__\n")
    report = json.loads(python(ROOT / "tests/support/import_everything.py", history / version).stdout)
    # Upstream's own fault: the module imports a function that 0.6.0 no longer has.
    assert list(report["failed"]) == (["ops.delta_rule.parallel"] if version == "0.6.0" else [])
    assert report["imported"] > 300
