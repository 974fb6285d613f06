"""A kernel repository on the Hub."""

import contextlib
import hashlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .command import Failure
from .files import Tree

try:
    import huggingface_hub as hf
    from huggingface_hub.errors import RepositoryNotFoundError
    from huggingface_hub.hf_api import RepoFile
except ImportError:
    hf = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Head:
    commit: str
    files: dict[str, "RepoFile"]

    def holds(self, path: str, data: bytes) -> bool:
        if (file := self.files.get(path)) is None:
            return False
        if file.lfs:
            return file.lfs.sha256 == hashlib.sha256(data).hexdigest()
        blob = b"blob %d\0%b" % (len(data), data)
        return file.blob_id in (hashlib.sha1(blob).hexdigest(), hashlib.sha256(blob).hexdigest())


class Repository:
    def __init__(self, repo: str) -> None:
        if hf is None or int(hf.__version__.partition(".")[0]) < 2:
            raise Failure("publishing a kernel needs huggingface_hub 2 or later; run this with .venv/bin/python")
        self.repo, self._api = repo, hf.HfApi()

    @contextlib.contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        """Turns the client's errors into one message. The client may quote a reply, and a reply the token."""
        logging.disable()
        try:
            yield
        except Exception as error:  # its HTTP library and its parsing of replies share no narrower base
            text = f"{type(error).__name__}: {error}"
            if token := hf.get_token():
                text = text.replace(token, "***")
            text = " ".join(text.split())
            refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
            hint = " Set HF_TOKEN, or run `hf auth login`, with write access." if refused else ""
            raise Failure(f"cannot {what} {self.repo} at {self._api.endpoint}: {text[:600]}{hint}") from None
        finally:
            logging.disable(logging.NOTSET)

    def head(self, branch: str) -> Head | None:
        """None if the branch or the repository does not exist."""
        with self._asking("read"):
            try:
                branches = self._api.list_repo_refs(self.repo, repo_type="kernel").branches
            except RepositoryNotFoundError:
                return None
            if (commit := next((ref.target_commit for ref in branches if ref.name == branch), None)) is None:
                return None
            entries = self._api.list_repo_tree(self.repo, repo_type="kernel", revision=commit, recursive=True)
            return Head(commit, {entry.path: entry for entry in entries if isinstance(entry, RepoFile)})

    def read(self, head: Head, path: str) -> bytes:
        with self._asking(f"read {path} from"), tempfile.TemporaryDirectory() as cache:
            file = self._api.hf_hub_download(self.repo, path, repo_type="kernel", revision=head.commit, cache_dir=cache)
            return Path(file).read_bytes()

    def create(self, branch: str) -> None:
        with self._asking(f"create the branch {branch} of"):
            self._api.create_repo(self.repo, repo_type="kernel", exist_ok=True)
            self._api.create_branch(self.repo, repo_type="kernel", branch=branch, exist_ok=True)

    def commit(self, branch: str, parent: Head, files: Tree, removed: list[str], message: str) -> None:
        """One commit, so that the branch moves to the whole new revision or not at all, and only from `parent`."""
        with self._asking(f"upload to the branch {branch} of"):
            operations: list[hf.CommitOperation] = [hf.CommitOperationDelete(path, is_folder=False) for path in removed]
            operations += [hf.CommitOperationAdd(path, data) for path, data in files.items()]
            self._api.create_commit(
                self.repo,
                operations,
                commit_message=message,
                repo_type="kernel",
                revision=branch,
                parent_commit=parent.commit,
            )
