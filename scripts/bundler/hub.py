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

MOST_OPERATIONS = 1000  # kernel-builder's uploader puts no more than this in a commit.
_NEEDS_APPROVAL = (
    "The Hub knows the token. Creating a kernel repository needs write access to its owner, and also Hugging Face's "
    "approval, for which you ask at https://huggingface.co/spaces/kernels-community/README/discussions"
)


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
    def _asking(self, what: str, if_forbidden: str = "The token has no right to do that.") -> Iterator[None]:
        """Turns the client's errors into one message. The client may quote a reply, and a reply the token."""
        logging.disable()
        try:
            yield
        except Exception as error:  # its HTTP library and its parsing of replies share no narrower base
            text = f"{type(error).__name__}: {error}"
            if token := hf.get_token():
                text = text.replace(token, "***")
            text = " ".join(text.split())
            hints = {401: "Set HF_TOKEN, or run `hf auth login`, with write access.", 403: if_forbidden}
            hint = hints.get(getattr(getattr(error, "response", None), "status_code", 0), "")
            raise Failure(f"cannot {what} {self.repo} at {self._api.endpoint}: {text[:600]} {hint}".strip()) from None
        finally:
            logging.disable(logging.NOTSET)

    def branches(self) -> dict[str, str] | None:
        """Each one's commit, or None if the repository does not exist."""
        with self._asking("read"):
            try:
                refs = self._api.list_repo_refs(self.repo, repo_type="kernel").branches
            except RepositoryNotFoundError:
                return None
            return {ref.name: ref.target_commit for ref in refs}

    def is_private(self) -> bool:
        with self._asking("read"):
            return bool(self._api.repo_info(self.repo, repo_type="kernel").private)

    def head(self, branch: str) -> Head | None:
        """None if the branch or the repository does not exist."""
        if (commit := (self.branches() or {}).get(branch)) is None:
            return None
        with self._asking("read"):
            entries = self._api.list_repo_tree(self.repo, repo_type="kernel", revision=commit, recursive=True)
            return Head(commit, {entry.path: entry for entry in entries if isinstance(entry, RepoFile)})

    def read(self, head: Head, path: str) -> bytes:
        with self._asking(f"read {path} from"), tempfile.TemporaryDirectory() as cache:
            file = self._api.hf_hub_download(self.repo, path, repo_type="kernel", revision=head.commit, cache_dir=cache)
            return Path(file).read_bytes()

    def create(self, branch: str, private: bool) -> None:
        if self.branches() is None:
            with self._asking("create", _NEEDS_APPROVAL):
                self._api.create_repo(self.repo, repo_type="kernel", private=private or None)
        with self._asking(f"create the branch {branch} of"):
            self._api.create_branch(self.repo, repo_type="kernel", branch=branch, exist_ok=True)

    def commit(self, branch: str, parent: Head, files: Tree, removed: list[str], message: str) -> None:
        """One commit, so that the branch moves to the whole new revision or not at all, and only from `parent`.

        A folder in `removed` ends with a slash.
        """
        if (count := len(files) + len(removed)) > MOST_OPERATIONS:
            raise Failure(
                f"this would change {count} files and folders of the branch {branch}, and one commit may change "
                f"{MOST_OPERATIONS}. Remove what --dry-run lists on the Hub first"
            )
        with self._asking(f"upload to the branch {branch} of"):
            operations: list[hf.CommitOperation] = [hf.CommitOperationDelete(path) for path in removed]
            operations += [hf.CommitOperationAdd(path, data) for path, data in files.items()]
            self._api.create_commit(
                self.repo,
                operations,
                commit_message=message,
                repo_type="kernel",
                revision=branch,
                parent_commit=parent.commit,
            )
