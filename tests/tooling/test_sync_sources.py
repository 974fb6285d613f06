"""Where upstream comes from, and sources that must be refused."""

import json
import shutil
import stat
import zipfile

import pytest
from bundler.command import Failure, redact
from bundler.vendor.download import split_git
from support.workshop import UPSTREAM, commit_all, git, snapshot, write, zipped


def origin(shop):
    return json.loads((shop.package / "UPSTREAM.json").read_text())


def code(shop):
    return {path: data for path, data in snapshot(shop.package).items() if path != "UPSTREAM.json"}


def test_the_pin_is_downloaded_once_and_then_needs_no_index(shop):
    shutil.rmtree(shop.cache)
    shop.run("sync")
    shutil.rmtree(shop.index)
    shop.run("sync", "--dest", shop.folder / "again")
    assert snapshot(shop.folder / "again").items() <= snapshot(shop.package).items()
    assert origin(shop)["sha256"] in (shop.root / "upstream.toml").read_text()
    assert (shop.package / "UPSTREAM_LICENSE").read_text() == UPSTREAM["LICENSE"]


def test_every_kind_of_source_gives_the_same_code(synced):
    expected, folder = code(synced), synced.checkout()
    commit = commit_all(folder)
    git(folder, "tag", "release/v9")
    url = f"git+{folder.as_uri()}"
    sources = [(next(synced.index.iterdir()), "wheel"), (folder, "folder"), (folder / "fla", "folder")]
    sources += [(f"{url}{ref}", "git") for ref in ("", "@main", "@release/v9", f"@{commit[:9]}", f"@{commit}")]
    for source, kind in sources:
        synced.run("sync", "--source", source)
        assert code(synced) == expected
        assert origin(synced)["source"] == kind
    assert origin(synced)["git"] == f"{url}@{commit}"


def test_only_update_pin_rewrites_the_pin(synced):
    synced.release("9.1.0")
    rules = synced.root / "upstream.toml"
    before = rules.read_text()
    assert "9.0.0 to 9.1.0" in synced.run("sync", "--source", "9.1.0").stdout
    assert rules.read_text() == before
    assert "_version.py: out of date" in synced.run("sync", "--check", status=1).stdout
    synced.run("sync", "--source", "latest", "--update-pin")
    changed = [new for old, new in zip(before.split("\n"), rules.read_text().split("\n"), strict=True) if old != new]
    assert changed == ['version = "9.1.0"', f'sha256 = "{origin(synced)["sha256"]}"']
    synced.run("sync", "--check")


def test_a_git_pin_names_the_commit_and_is_cached(synced):
    folder = synced.checkout({"fla/ops/new.py": ""})
    commit = commit_all(folder)
    synced.refuses("sync", "--source", folder, "--update-pin", saying="a folder cannot be pinned")
    synced.run("sync", "--source", f"git+{folder.as_uri()}@main", "--update-pin")
    assert commit in (synced.root / "upstream.toml").read_text()
    shutil.rmtree(folder)
    synced.run("sync", "--check")


def test_a_pin_of_a_repository_named_by_its_path_can_be_fetched_again(synced):
    folder = synced.checkout()
    commit = commit_all(folder)
    synced.run("sync", "--source", f"git+../{folder.name}@main", "--update-pin")
    assert origin(synced)["git"] == f"git+{folder.as_uri()}@{commit}"
    shutil.rmtree(synced.cache)
    synced.run("sync", "--check")


def test_relative_paths_in_pips_settings_apply(shop):
    shutil.rmtree(shop.cache)
    shop.run("sync", env={"PIP_FIND_LINKS": "../index"})


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(shop):
    shop.env |= {"HOME": str(shop.folder), "FLA_BUNDLE_CACHE": "~/other cache"}
    wheel = next(shop.index.iterdir()).name
    shop.run("sync", f"--source=~/index/{wheel}", "--dest=~/copy")
    assert (shop.folder / "other cache" / wheel).exists() and (shop.folder / "copy/ops").exists()
    shop.refuses("sync", "--source=~no-such-user/x.whl", saying="is not a version")


@pytest.mark.parametrize("name", ["2024backup", "2024backupofflashlinearattentioncheckout/"])
def test_a_folder_whose_name_begins_with_a_digit_is_no_version(shop, name):
    shop.checkout({"fla/__init__.py": '__version__ = "9.1.0rc1.dev2+g1f.3"'}).rename(shop.root / name)
    assert "9.1.0rc1.dev2+g1f.3" in shop.run("sync", "--source", name, timeout=60).stdout


def test_a_wrong_hash_is_refused(synced):
    synced.edit("upstream.toml", r'sha256 = "\w+"', f'sha256 = "{"0" * 64}"')
    synced.refuses("sync", saying=r"has sha256 \w{64}, but upstream.toml pins 0{64}")


def test_a_damaged_cache_is_filled_again(synced):
    (cached,) = synced.cache.iterdir()
    whole = cached.read_bytes()
    cached.write_bytes(whole[:500])
    synced.run("sync", "--check")
    assert cached.read_bytes() == whole


def test_no_index_and_no_cache(synced):
    shutil.rmtree(synced.cache)
    shutil.rmtree(synced.index)
    synced.refuses("sync", saying="pip cannot download fla-core==9.0.0.*has no copy")


def test_the_pinned_wheel_can_be_brought_by_hand(shop):
    wheel = shutil.move(next(shop.index.iterdir()), shop.folder / "by hand.whl")
    shutil.rmtree(shop.cache)
    shop.run("sync", "--source", wheel)
    shop.run("sync", "--check")


def symlink(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


BAD_WHEELS = {
    "truncated": (zipped(UPSTREAM)[:-200], "truncated"),
    "empty": (b"", "truncated"),
    "parent": (zipped(UPSTREAM | {"fla/ops/../../../escaped.py": ""}), "escaped.py' has a path that leaves"),
    "backslash": (zipped(UPSTREAM | {"fla/ops/..\\escaped.py": ""}), "has a path that leaves"),
    "absolute": (zipped(UPSTREAM | {"/escaped.py": ""}), "has an absolute path"),
    "drive": (zipped(UPSTREAM | {"C:/escaped.py": ""}), "has an absolute path"),
    "symlink": (zipped(UPSTREAM | {symlink("fla/ops/link.py"): "../x"}), "link.py' is a symbolic link"),
    "too large": (zipped(UPSTREAM | {"fla/ops/big.py": "\n" * (1 << 20)}), "past max-unpacked-mb = 1"),
    "another package": (zipped({"six.py": ""}), "has no fla/ops"),
    "no version": (zipped(UPSTREAM | {"fla/__init__.py": ""}), "does not set __version__"),
    "does not parse": (zipped(UPSTREAM | {"fla/ops/bad.py": "\ndef f(:\n"}), "ops/bad.py:2: does not parse"),
    "not UTF-8": (zipped(UPSTREAM | {"fla/ops/bad.py": b"x = '\xe9'\n"}), "ops/bad.py:1: does not parse"),
}


@pytest.mark.parametrize("case", BAD_WHEELS)
def test_a_bad_wheel_is_refused_before_anything_is_written(synced, case):
    data, message = BAD_WHEELS[case]
    synced.edit("upstream.toml", "max-unpacked-mb = 64", "max-unpacked-mb = 1")
    write(synced.folder, {"bad.whl": data})
    before = snapshot(synced.folder)
    synced.refuses("sync", "--source", synced.folder / "bad.whl", saying=message)
    assert snapshot(synced.folder) == before


def test_sources_that_do_not_exist_or_hold_links(synced):
    folder = synced.checkout()
    commit_all(folder)
    synced.refuses("sync", "--source", "nowhere.whl", saying="'nowhere.whl' is not a version")
    synced.refuses("sync", "--source", synced.root, saying="has no fla/ops")
    synced.refuses("sync", "--source", f"git+{folder.as_uri()}@no-such-ref", saying="cannot fetch 'no-such-ref'")
    synced.refuses("sync", "--dest", "build.toml", saying="build.toml is not a folder")
    (folder / "fla/ops/link.py").symlink_to(synced.root / "build.toml")
    commit_all(folder)
    for source in (folder, f"git+{folder.as_uri()}@main"):
        synced.refuses("sync", "--source", source, saying="link.py'? is a symbolic link")


@pytest.mark.parametrize(
    ("source", "url", "ref"),
    [
        ("git+https://example.invalid/a/b.git@v1", "https://example.invalid/a/b.git", "v1"),
        ("git+ssh://git@example.invalid/a/b@fix/x", "ssh://git@example.invalid/a/b", "fix/x"),
        ("git+ssh://git@example.invalid/a/b", "ssh://git@example.invalid/a/b", "HEAD"),
        ("git+git@example.invalid:a/b.git@main", "git@example.invalid:a/b.git", "main"),
        ("git+../up stream@main", "../up stream", "main"),
    ],
)
def test_git_sources_split_at_the_right_sign(source, url, ref):
    assert split_git(source) == (url, ref)


@pytest.mark.parametrize("source", ["git+--option@main", "git+file:///a@--option", "git+file:///a@x:y", "git+"])
def test_a_git_source_is_never_an_option(source):
    with pytest.raises(Failure, match=r"expected git\+URL@REF"):
        split_git(source)


def test_credentials_in_urls_are_not_repeated():
    assert redact("at https://me:secret@example.invalid/a@main") == "at https://example.invalid/a@main"
