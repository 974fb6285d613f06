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
    assert "add build/torch-cuda/metadata.json\n" in dry.stdout and not hub.writes
    assert "api.json now records version 1" in synced.run("publish").stdout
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
    assert hub.files(REPO, "v1") == first and "benchmarks/benchmark.py" in first and not hub.private
    assert hub.files(REPO, "main")["README.md"] == hub.files(REPO, "v2")["README.md"] != first["README.md"]

    expected = "10 2 9.0.0\n15 7 9.1.0\n"
    assert python("-c", LOAD, 1, 2, env=synced.env).stdout == expected
    hub.stop()
    assert python("-c", LOAD, 1, 2, env=synced.env | {"HF_HUB_OFFLINE": "1"}).stdout == expected


def test_a_fix_replaces_our_files_and_keeps_everyone_elses(synced, hub):
    write(synced.package, {"native/spare.py": ""})
    synced.run("publish", REPO)
    theirs, signature = {"notes.md": b"", "build/torch-tpu/x.py": b""}, "build/torch-cpu/metadata.json.sigstore"
    hub.put(REPO, "v1", old := hub.files(REPO, "v1") | theirs | {signature: b""})
    hub.writes.clear()
    assert "Nothing to upload" in synced.run("publish", REPO).stdout
    (synced.package / "native/spare.py").unlink()
    dry = synced.run("publish", REPO, "--dry-run").stdout
    assert "change build/torch-cpu/metadata.json\n" in dry and f"remove {signature}\n" in dry
    assert not hub.writes
    assert "10 files uploaded, 6 removed.\nThe signatures" in synced.run("publish", REPO).stdout
    files = hub.files(REPO, "v1")
    assert {".gitattributes", *theirs} <= files.keys() and len(files) == len(old) - 1
    assert not any(b"native/spare.py" in data for data in files.values())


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


def test_a_branch_of_loose_files_and_a_format_1_api_is_replaced_in_one_commit(synced, hub):
    """As version 1's scripts left it. Its listing has several pages."""
    synced.run("check_public_api", "--update")
    record = json.loads((synced.root / "api.json").read_text())
    loose = {f"build/torch-{backend}/ops/{n}.py": b"" for backend in ("cpu", "xpu") for n in range(1100)}
    hub.put(REPO, "main", {})
    hub.put(REPO, "v1", loose | {"api.json": json.dumps(record | {"format": 1}).encode()})
    assert "2200 removed" in synced.run("publish").stdout
    assert sum(path.endswith("/commit/v1") for path in hub.writes) == 1 and not loose.keys() & hub.files(REPO, "v1")
    crowded = hub.files(REPO, "v1") | {f"build/torch-cpu/{n}.py": b"" for n in range(1001)}
    hub.put(REPO, "v1", crowded)
    synced.refuses("publish", saying="would change 1001 files and folders.*may change 1000")
    assert hub.files(REPO, "v1") == crowded


def test_a_new_version_takes_no_build_from_main_and_an_older_one_leaves_its_card(synced, hub):
    hub.put(REPO, "main", {"build/torch29-cu128/old.so": b"", "README.md": b"Version 7", "notes.md": b""})
    hub.put(REPO, "v7", {})
    hub.is_approved = False  # The repository exists, so that does not matter.
    synced.run("publish")
    assert "notes.md" in hub.files(REPO, "v1") and "build/torch29-cu128/old.so" not in hub.files(REPO, "v1")
    assert hub.files(REPO, "main")["README.md"] == b"Version 7"


def test_private_never_uploads_to_a_public_repository(synced, hub):
    synced.run("publish", "--private")
    assert hub.private == {REPO} and "Nothing to upload" in synced.run("publish", "--private").stdout
    hub.put("org/open", "main", {})
    hub.writes.clear()
    synced.refuses("publish", "org/open", "--private", status=1, saying="org/open is public")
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

    hub.is_approved = False
    assert "HF_TOKEN" not in synced.refuses("publish", saying="cannot create org/fla.*403.*approval").output

    def fail(method, path):
        raise HubError(403, message=f"{TOKEN} is read-only")

    hub.before = fail
    assert TOKEN not in synced.refuses("publish", REPO, saying=r"\*\*\* is read-only").output
    hub.stop()
    synced.refuses("publish", REPO, saying=f"cannot read org/fla at {hub.url}")
    assert json.loads((synced.root / "api.json").read_text())["version"] is None
