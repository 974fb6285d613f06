"""Replacing the tree in the package folder: drift, hand edits, the summary, and failures on the way."""

import itertools
import resource
import subprocess
import sys

import pytest
from support.workshop import UPSTREAM, python, snapshot, write

NEXT = {
    "fla/ops/rare/__init__.py": None,
    "fla/ops/fresh/__init__.py": "",
    "fla/backends.py": None,
    "fla/ops/gla/chunk.py": UPSTREAM["fla/ops/gla/chunk.py"].replace("None", "None, fast=False"),
}
KILL_AT_RENAME = """
import os, runpy, sys
left = int(sys.argv[1])

def hook(event, arguments):
    global left
    if event == "os.rename" and ".swap" in str(arguments):
        left -= 1
        if left < 0:
            os._exit(137)

sys.addaudithook(hook)
sys.argv, sys.path[0] = sys.argv[2:], "scripts"
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_what_upstream_deleted_goes_and_the_summary_says_what_changed(synced):
    summary = synced.run("sync", "--source", synced.release("9.1.0", NEXT)).stdout
    assert not (synced.package / "ops/rare").exists() and not (synced.package / "backends.py").exists()
    for line in [
        "## Sync fla-core 9.0.0 to 9.1.0",
        "1 added, 2 removed, 2 changed.",
        "- added: `fresh`\n- removed: `rare`",
        "- **additive** `ops.chunk_gla`: new optional parameter `fast=False`",
        "- changed: `_version.py`, `ops/gla/chunk.py`",
    ]:
        assert line in summary


def test_a_second_sync_touches_nothing(synced):
    write(synced.package, {"ops/__pycache__/x.pyc": "", "ops/.DS_Store": ""})
    before = (synced.package / "ops/__init__.py").stat()
    assert "0 added, 0 removed, 0 changed" in synced.run("sync").stdout
    assert (synced.package / "ops/__init__.py").stat().st_mtime_ns == before.st_mtime_ns
    assert synced.run("sync", "--check").stdout == "No drift.\n"


def test_check_writes_nothing(shop):
    shop.refuses("sync", "--check", status=1, saying="nothing is vendored yet")


def test_hand_edits_are_named_and_not_overwritten_unasked(synced):
    clean = snapshot(synced.package)
    write(synced.package, {"ops/gla/chunk.py": "def chunk_gla(): ...\n", "ops/mine.py": ""})
    (synced.package / "backends.py").unlink()
    drift = "backends.py: missing.*ops/gla/chunk.py: edited by hand.*ops/mine.py: added by hand"
    synced.refuses("sync", "--check", status=1, saying=drift)
    synced.refuses("sync", saying="edited by hand.*--force.*ops/gla/chunk.py.*ops/mine.py")
    synced.refuses("build", saying="ops/gla/chunk.py")
    synced.run("sync", "--force")
    assert snapshot(synced.package) == clean


def test_a_folder_that_no_sync_wrote_is_not_overwritten(shop):
    write(shop.root, {"other/utils/precious.py": "x = 1\n"})
    shop.refuses("sync", "--dest", "other", saying="utils/precious.py")


def test_a_corrupt_record_cannot_remove_our_files(synced):
    clean = snapshot(synced.package)
    synced.edit("torch-ext/fla/UPSTREAM.json", '"backends.py"', '"native/double.py"')
    synced.refuses("sync", saying="'native' cannot be a generated file.*--force")
    synced.run("sync", "--force")
    assert snapshot(synced.package) == clean


def test_hand_edits_become_patches(synced):
    synced.refuses("sync", "--save-patch", "none", saying="nothing to save")
    for number, name in enumerate(("tune", "again"), 1):
        synced.edit("torch-ext/fla/ops/gla/chunk.py", r"\n\Z| \+ 1\Z", f" + {number}")
        write(synced.package, {f"ops/{name}.py": "x = 'é'\n", f"ops/é {name}/__init__.py": ""})
        assert f"00{number}-{name}.patch" in synced.run("sync", "--save-patch", name).stdout
    synced.run("sync", "--dest", synced.folder / "fresh")
    fresh = snapshot(synced.folder / "fresh")
    assert fresh["ops/gla/chunk.py"].endswith(b"SCALE + 2") and fresh.items() <= snapshot(synced.package).items()
    assert fresh["ops/é tune/__init__.py"] == b""


@pytest.mark.parametrize(("text", "cause"), [("def f(:", "does not parse"), ("import fla.ops", "its absolute name")])
def test_an_edit_that_fails_the_sync_is_not_saved(synced, text, cause):
    write(synced.package, {"ops/rare/__init__.py": text})
    synced.refuses("sync", "--save-patch", "bad", saying=f"not saved.*ops/rare/__init__.py:1: .*{cause}")
    assert not (synced.root / "patches").exists()


def test_after_a_kill_at_any_step_the_next_run_restores_the_old_tree(synced):
    old, wheel = snapshot(synced.package), synced.release("9.1.0", NEXT)
    for step in itertools.count():
        command = [sys.executable, "-c", KILL_AT_RENAME, str(step), "scripts/sync.py", "--source", wheel]
        if subprocess.run(command, cwd=synced.root, env=synced.env, capture_output=True).returncode != 137:
            break
        if step == 3:
            synced.refuses("sync", "--check", status=1, saying="cut short")
            synced.refuses("build", saying="run scripts/sync.py")
        if step == 10:  # the recovery is killed too
            python("-c", KILL_AT_RENAME, 3, "scripts/sync.py", status=137, cwd=synced.root, env=synced.env)
        synced.run("sync", "--source", "nowhere", status=2)
        assert snapshot(synced.package) == old
    assert step > 10 and (synced.package / "ops/fresh").exists()


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_full_disk_leaves_the_old_tree(synced):
    wheel = synced.release("9.1.0", {"fla/ops/large.py": "\n" * 200_000})
    message = "cannot write to .*File too large. Its old contents are kept"
    synced.refuses("sync", "--source", wheel, "--update-pin", preexec_fn=limit_file_size, saying=message)


def test_a_pin_that_cannot_be_written_leaves_the_old_tree(synced):
    wheel, rules = synced.release("9.1.0", NEXT), synced.root / "upstream.toml"
    rules.write_text(rules.read_text() + "\n" * 200_000)
    message = "cannot write .*upstream.toml: File too large"
    synced.refuses("sync", "--source", wheel, "--update-pin", preexec_fn=limit_file_size, saying=message)


def test_a_refused_sync_leaves_the_old_pin(synced):
    write(synced.package, {"ops/rare/__init__.py": "edited = True"})
    synced.refuses("sync", "--source", synced.release("9.1.0", NEXT), "--update-pin", saying="edited by hand")
