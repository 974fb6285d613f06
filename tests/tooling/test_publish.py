"""scripts/publish.py with the real clients, against the mock Hub."""

import json

import pytest
from support.mock_hub import TOKEN, HubError, MockHub
from support.workshop import python, write

REPO = "org/fla"
LOAD = """
import sys, kernels
for version in sys.argv[1:]:
    fla = kernels.get_kernel("org/fla", version=int(version))
    print(fla.double(5), fla.ops.chunk_gla(1), fla.__version__)
"""


@pytest.fixture
def hub(synced):
    hub = MockHub()
    synced.env = hub.environment(synced.folder / "hf") | {
        k: v for k, v in synced.env.items() if k[:4] in ("FLA_", "PIP_")
    }
    yield hub
    hub.stop()


def test_two_versions_are_published_loaded_together_and_loaded_from_the_cache(synced, hub):
    dry = synced.refuses("publish", REPO, "--dry-run", status=0, saying="would create the branch v1")
    assert "add build/torch-cuda/ops/gla/chunk.py\n" in dry.stdout and not hub.writes
    assert "api.json now records version 1" in synced.run("publish", REPO).stdout
    first = hub.files(REPO, "v1")
    assert first["api.json"] == (synced.root / "api.json").read_bytes()
    for text in ('license: "mit"', 'get_kernel("org/fla", version=1', "double(x, times=2)", "`Double`", "`chunk_gla`"):
        assert text in first["README.md"].decode()

    synced.release("9.1.0", {"fla/utils/__init__.py": "SCALE = 7\n"})
    synced.run("sync", "--source", "9.1.0", "--update-pin")
    synced.set_signature("x, times=3")
    synced.set_version(2)
    write(synced.root, {"api-breaks.toml": '[[break]]\nversion = 2\nname = "double"\nreason = "More"'})
    synced.run("publish", REPO)
    assert hub.files(REPO, "v1") == first

    expected = "10 2 9.0.0\n15 7 9.1.0\n"
    assert python("-c", LOAD, 1, 2, env=synced.env).stdout == expected
    hub.stop()
    assert python("-c", LOAD, 1, 2, env=synced.env | {"HF_HUB_OFFLINE": "1"}).stdout == expected


def test_a_fix_updates_the_branch_and_removes_files_that_are_gone(synced, hub):
    write(synced.package, {"native/spare.py": ""})
    synced.run("publish", REPO)
    hub.writes.clear()
    assert "Nothing to upload" in synced.run("publish", REPO).stdout
    (synced.package / "native/spare.py").unlink()
    dry = synced.run("publish", REPO, "--dry-run").stdout
    assert "change build/torch-cpu/metadata.json\n" in dry and "remove build/torch-cpu/native/spare.py\n" in dry
    assert not hub.writes
    assert "4 files uploaded, 4 removed" in synced.run("publish", REPO).stdout
    files = hub.files(REPO, "v1")
    assert ".gitattributes" in files and not [path for path in files if "spare" in path]


def test_the_api_of_an_existing_branch_cannot_change(synced, hub):
    unreleased = (synced.root / "api.json").read_bytes()
    synced.run("publish", REPO)
    hub.writes.clear()
    synced.set_signature("x, times=2, plus=0")
    synced.refuses("publish", REPO, status=1, saying="the API check fails.*Set `version = 2`")
    write(synced.root, {"api.json": unreleased})
    synced.refuses("publish", REPO, status=1, saying="v1 of org/fla has another API.*plus=0")
    hub.put(REPO, "v1", {"build/torch-cpu/__init__.py": b""})
    synced.refuses("publish", REPO, status=1, saying="its API is unknown")
    assert not hub.writes


def test_drift_and_bad_names_stop_it_before_any_request(synced, hub):
    requests = []
    hub.before = lambda method, path: requests.append(path)
    synced.refuses("publish", "fla", saying="must be named as org/name")
    for arguments in ([REPO, "--token", TOKEN], ["--token", TOKEN, REPO], [REPO, f"--token={TOKEN}"], [REPO, TOKEN]):
        assert TOKEN not in synced.refuses("publish", *arguments, saying="token comes from HF_TOKEN").output
    write(synced.package, {"ops/mine.py": ""})
    synced.refuses("publish", REPO, status=1, saying="ops/mine.py: added by hand")
    assert not requests


def test_an_upload_that_is_cut_off_or_overtaken_leaves_the_branch_loadable(synced, hub):
    def hang_up(method, path):
        if "/commit/" in path:
            raise ConnectionError

    def overtake(method, path):
        if "/commit/" in path:
            hub.put(REPO, "v1", old)

    accept, hub.before = hub.before, hang_up
    synced.refuses("publish", REPO, saying="cannot upload to the branch v1")
    hub.before = accept
    synced.run("publish", REPO)  # the branch that the first try left empty is no obstacle
    old = hub.files(REPO, "v1")
    synced.edit("torch-ext/fla/native/double.py", r"\*", "+")
    for hub.before in (hang_up, overtake):
        synced.refuses("publish", REPO, saying="cannot upload to the branch v1")
        assert hub.files(REPO, "v1") == old
    assert python("-c", LOAD, 1, env=synced.env).stdout == "10 2 9.0.0\n"


def test_hub_errors_are_one_message_without_the_token(synced, hub):
    wrong = "hf_NotTheRightToken  # pasted with its comment"
    result = synced.refuses("publish", REPO, env={"HF_TOKEN": wrong, "HF_DEBUG": "1"}, saying="401.*Set HF_TOKEN")
    assert wrong.split()[0] not in result.output and result.stderr.count("\n") == 1

    def fail(method, path):
        raise HubError(403, message=f"{TOKEN} is read-only")

    hub.before = fail
    assert TOKEN not in synced.refuses("publish", REPO, saying=r"\*\*\* is read-only").output
    hub.stop()
    synced.refuses("publish", REPO, saying=f"cannot read org/fla at {hub.url}")
    assert json.loads((synced.root / "api.json").read_text())["version"] is None
