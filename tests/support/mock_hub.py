"""As much of the Hub as `kernels` and `huggingface_hub` use for kernel repositories, in memory, on loopback."""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

TOKEN = "hf_TestTokenOfTheMockHub"
PAGE = 1000  # entries in one page of a listing
MOST_OPERATIONS = 1000  # in a commit, and files in one request before it


class HubError(Exception):
    def __init__(self, status, code="", message=""):
        self.reply = status, {"error": message or code}, {"X-Error-Code": code, "X-Error-Message": message or code}


def blob_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


class MockHub:
    def __init__(self):
        self.branches = {}  # by repository, each branch's commit
        self.commits = {}  # each commit's files
        self.private = set()  # repositories
        self.is_approved = True  # whether the token's owner may create kernel repositories
        self.writes = []  # the path of each request that could have changed something
        self.before = lambda method, path: None  # a test's chance to raise HubError, or ConnectionError to hang up
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def environment(self, home):
        """For a client process that talks to this Hub alone, and has no other token or cache."""
        env = {k: v for k, v in os.environ.items() if not re.match("HF_|HUGGING|KERNELS_|.*_PROXY$", k.upper())}
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_XET": "1"}
        return env | quiet | {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN}

    def put(self, repo, branch, files):
        commit = hashlib.sha1(f"commit {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        self.branches.setdefault(repo, {})[branch] = commit
        return commit

    def files(self, repo, revision):
        return self.commits[self._resolve(repo, revision)]

    def _refs(self, repo):
        if repo not in self.branches:
            raise HubError(404, "RepoNotFound")
        return self.branches[repo]

    def _resolve(self, repo, revision):
        commit = self._refs(repo).get(unquote(revision).removeprefix("refs/heads/"), revision)
        if commit not in self.commits:
            raise HubError(404, "RevisionNotFound")
        return commit

    def _tree(self, repo, revision, folder, recursive):
        entries = {}
        for path, data in self.files(repo, revision).items():
            if path.startswith(folder):
                first, _, rest = path[len(folder) :].partition("/")
                if rest:
                    entries[folder + first] = {"type": "directory", "oid": "0" * 40, "size": 0}
                if recursive or not rest:
                    entries[path] = {"type": "file", "oid": blob_id(data), "size": len(data)}
        if folder and not entries:
            raise HubError(404, "EntryNotFound")
        return [{"path": path, **entry} for path, entry in entries.items()]

    def _page(self, entries, parts, query):
        start = int(query.get("cursor", [0])[0])
        following = f"{self.url}/{'/'.join(parts)}?{urlencode(query | {'cursor': [start + PAGE]}, doseq=True)}"
        links = {"Link": f'<{following}>; rel="next"'} if start + PAGE < len(entries) else {}
        return 200, entries[start : start + PAGE], links

    def _commit(self, repo, branch, body):
        if len(body.splitlines()) > 1 + MOST_OPERATIONS:
            raise HubError(413, message="Too many files in one commit")
        files = dict(self.files(repo, branch))
        for line in map(json.loads, body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit") not in (None, self._resolve(repo, branch)):
                raise HubError(412, message="A commit has happened since")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "deletedFile":
                del files[value["path"]]
            elif key == "deletedFolder":
                folder = value["path"].rstrip("/") + "/"
                files = {path: data for path, data in files.items() if not path.startswith(folder)}
        commit = self.put(repo, branch, files)
        return {"commitUrl": f"{self.url}/kernels/{repo}/commit/{commit}", "commitOid": commit}

    def get(self, parts, query):
        match parts:
            case ["api", "organizations", org, "overview"]:
                return {"name": org, "fullname": org, "avatarUrl": "", "trustedKernelPublisher": org == "org"}
            case ["api", "kernels", org, name]:
                return {"id": f"{org}/{name}", "private": f"{org}/{name}" in self.private}
            case ["api", "kernels", org, name, "refs"]:
                refs = self._refs(f"{org}/{name}").items()
                branches = [{"name": b, "ref": f"refs/heads/{b}", "targetCommit": commit} for b, commit in refs]
                return {"branches": branches, "tags": [], "converts": []}
            case ["api", "kernels", org, name, "revision", revision]:
                return {"id": f"{org}/{name}", "sha": self._resolve(f"{org}/{name}", revision)}
            case ["api", "kernels", org, name, "tree", revision, *folder]:
                recursive = query.get("recursive", [""])[0].lower() == "true"
                entries = self._tree(f"{org}/{name}", revision, "".join(f"{unquote(p)}/" for p in folder), recursive)
                return self._page(entries, parts, query)
            case ["kernels", org, name, "resolve", revision, *path]:
                commit = self._resolve(f"{org}/{name}", revision)
                if (data := self.commits[commit].get(unquote("/".join(path)))) is None:
                    status, body, headers = HubError(404, "EntryNotFound").reply
                    return status, body, headers | {"X-Repo-Commit": commit}
                return 200, data, {"ETag": f'"{blob_id(data)}"', "X-Repo-Commit": commit}
        raise HubError(404)

    def post(self, parts, body):
        match parts:
            case ["api", "validate-yaml"]:
                return {}
            case ["api", "repos", "create"]:
                request = json.loads(body)
                repo = f"{request['organization']}/{request['name']}"
                if request["type"] != "kernel":
                    raise HubError(400, message="not a kernel repository")
                if not self.is_approved:
                    raise HubError(403, message="Forbidden")
                status = 409 if repo in self.branches else 200
                if status == 200:
                    self.put(repo, "main", {".gitattributes": b"*.so filter=lfs\n"})
                    if request.get("private") or request.get("visibility") == "private":
                        self.private.add(repo)
                return status, {"url": f"{self.url}/kernels/{repo}"}, {}
            case ["api", "kernels", org, name, "branch", branch]:
                if branch in (refs := self._refs(f"{org}/{name}")):
                    raise HubError(409, message="Reference already exists")
                refs[branch] = refs["main"]
                return {}
            case ["api", "kernels", _, _, "preupload", _]:
                files = json.loads(body)["files"]
                if len(files) > MOST_OPERATIONS:
                    raise HubError(413, message="Too many files")
                return {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            case ["api", "kernels", org, name, "commit", branch]:
                return self._commit(f"{org}/{name}", branch, body)
        raise HubError(404)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _answer(self):
        hub, url = self.server.hub, urlsplit(self.path)
        body, parts = self.rfile.read(int(self.headers.get("Content-Length", 0))), url.path.strip("/").split("/")
        try:
            hub.before(self.command, url.path)
            if self.command == "POST":
                hub.writes.append(url.path)
                if (given := self.headers.get("Authorization")) != f"Bearer {TOKEN}":
                    raise HubError(401, message=f"Invalid credentials: {given}")  # as a careless proxy might
            reply = hub.post(parts, body) if self.command == "POST" else hub.get(parts, parse_qs(url.query))
        except HubError as error:
            reply = error.reply
        except ConnectionError:
            return
        status, content, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = _answer
