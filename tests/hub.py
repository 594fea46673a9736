"""A stand-in for the Hugging Face Hub on loopback, with a second origin for its signed URLs."""

import base64
import contextlib
import hashlib
import json
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub import HfFileSystem, close_session, constants
from tqdm import tqdm

from tests.server import Request, Server

TOKEN = "hf_rightSecret"
_API = re.compile(r"/api/(models|datasets|spaces)/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/(?:(datasets|spaces)/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
_SMALL_FILE = re.compile(r"/api/resolve-cache/(\w+)/([^/]+/[^/]+)/()([^/]+)/(.+)")


def blob_id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def _is_lfs(path):
    return not path.endswith((".md", ".py", ".json", ".aioidx"))


def _entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
    if not _is_lfs(path):
        return entry
    sha = hashlib.sha256(data).hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha}\nsize {len(data)}\n".encode()
    return entry | {"oid": blob_id(pointer), "lfs": {"oid": sha, "size": len(data), "pointerSize": len(pointer)}}


@dataclass
class Repo:
    access: str = "public"  # or "private", or "gated"
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        """Adds the files to those of the branch, and returns the commit."""
        sha = os.urandom(20).hex()
        added = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        self.commits[sha] = self.commits.get(self.refs.get(branch), {}) | added
        self.refs[branch] = sha
        return sha


class _HubRequest(Request):
    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


class Hub:
    """`calls` counts requests by kind. `fault(kind, request)` may answer one itself, and then returns True."""

    def __init__(self, origin, cdn):
        self.origin, self.cdn, self.url = origin, cdn, origin.url
        origin.RequestHandlerClass, origin.answer, cdn.answer = _HubRequest, self._answer, self._answer_signed
        self.repos, self.calls, self.sent = {}, Counter(), 0
        self.page = 1000
        self.signature = 0  # Signed URLs expire when it changes.
        self.fault = lambda kind, request: False
        self._blobs = {}

    def add(self, name, files, access="public"):
        """`name` is as in `datasets/org/name`."""
        repo = self.repos[name] = Repo(access)
        repo.commit(files)
        return repo

    @property
    def api_calls(self):
        return sum(count for kind, count in self.calls.items() if kind not in ("resolve", "small", "signed"))

    def _counted(self, kind, request):
        with self.origin.lock:
            self.calls[kind] += 1
            return not self.fault(kind, request)

    def _answer(self, request):
        url = urlsplit(request.path)
        small = _SMALL_FILE.fullmatch(url.path)
        if not (route := small or _API.fullmatch(url.path) or _FILE.fullmatch(url.path)):
            return request.reply(404)
        kind, name, action, revision, path = route.groups()
        kind, action, path = kind or "models", "small" if small else action or "revision", unquote(path or "")
        if not self._counted(action, request):
            return None
        repo, login = self.repos.get(f"{kind}/{name}"), request.headers["Authorization"]
        if login and not login.startswith("Bearer hf_"):
            return request.reply(401, X_Error_Message="Invalid credentials in Authorization header")
        allowed = login == f"Bearer {TOKEN}"
        if repo is None or (repo.access == "private" and not allowed):
            return request.reply(404 if login else 401, X_Error_Code="RepoNotFound")
        if repo.access == "gated" and not allowed and action == "resolve" and path != "README.md":
            return request.reply(403 if login else 401, X_Error_Code="GatedRepo")
        revision = unquote(revision or "main")
        if (sha := repo.refs.get(revision, revision)) not in repo.commits:
            return request.reply(404, X_Error_Code="RevisionNotFound")
        files = repo.commits[sha]
        if action == "revision":
            return _json(request, {"id": name, "sha": sha})
        if action == "tree":
            return self._tree(request, files, path, url)
        if request.command == "POST":
            return self._post(request, action, repo, revision, files)
        if path not in files:
            return request.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        data = files[path]
        if action == "small":
            return self._send(request, data, blob_id(data), X_Repo_Commit=sha)
        if not _is_lfs(path):
            there = f"/api/resolve-cache/{kind}/{name}/{sha}/{quote(path, safe='')}"
            return request.reply(307, Location=there, X_Repo_Commit=sha, X_Linked_Etag=f'"{blob_id(data)}"')
        self._blobs[key := hashlib.sha256(data).hexdigest()] = data
        there = f"{self.cdn.url}/{key}?Signature=signed{self.signature}"
        return request.reply(302, Location=there, X_Repo_Commit=sha, X_Linked_Etag=f'"{key}"', X_Linked_Size=len(data))

    def _tree(self, request, files, folder, url):
        query, above = parse_qs(url.query), f"{folder}/" if folder else ""
        inside = [path for path in files if path.startswith(above)]
        if folder and not inside:
            return request.reply(404, X_Error_Code="EntryNotFound")
        folders = {path[:at] for path in inside for at in range(len(above), len(path)) if path[at] == "/"}
        paths = sorted([*folders, *inside])
        if query.get("recursive", ["false"])[0].lower() != "true":
            paths = [path for path in paths if "/" not in path[len(above) :]]
        start = int(query.get("cursor", [0])[0])
        stop, plain = start + self.page, url.query.partition("&cursor")[0]
        link = {"Link": f'<{self.url}{url.path}?{plain}&cursor={stop}>; rel="next"'} if stop < len(paths) else {}
        entries = [
            _entry(path, files[path]) if path in files else {"type": "directory", "path": path, "size": 0, "oid": "0"}
            for path in paths[start:stop]
        ]
        return _json(request, entries, **link)

    def _post(self, request, action, repo, branch, files):
        if action == "paths-info":
            paths = parse_qs(request.body.decode())["paths"]
            return _json(request, [_entry(path, files[path]) for path in paths if path in files])
        if branch not in repo.refs:
            return request.reply(404, X_Error_Code="RevisionNotFound")
        if action == "preupload":
            paths = [file["path"] for file in json.loads(request.body)["files"]]
            modes = [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]
            return _json(request, {"files": modes})
        added = [line["value"] for line in map(json.loads, request.body.splitlines()) if line["key"] == "file"]
        sha = repo.commit({file["path"]: base64.b64decode(file["content"]) for file in added}, branch)
        return _json(request, {"commitUrl": f"{self.url}/datasets/org/name/commit/{sha}", "commitOid": sha})

    def _answer_signed(self, request):
        if self._counted("signed", request):
            key, _, query = request.path[1:].partition("?")
            if query != f"Signature=signed{self.signature}":
                return request.reply(403)
            self._send(request, self._blobs[key], "of-the-cdn")
        return None

    def _send(self, request, data, etag, **headers):
        status, size = 200, len(data)
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or ""):
            start, stop = int(asked[1]), min(size, int(asked[2] or size) + 1)
            if start >= size:
                return request.reply(416, Content_Range=f"bytes */{size}")
            status, data, headers["Content_Range"] = 206, data[start:stop], f"bytes {start}-{stop - 1}/{size}"
        with self.origin.lock:
            self.sent += len(data) * (request.command == "GET")
        return request.reply(status, data, ETag=f'"{etag}"', **headers)


def _json(request, value, **headers):
    request.reply(200, json.dumps(value).encode(), Content_Type="application/json", **headers)


@contextlib.contextmanager
def serving(monkeypatch, folder):
    """A Hub that this process and its children use by default, without any token of this machine's."""
    with Server() as origin, Server() as cdn:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        for name, value in {"ENDPOINT": origin.url, "HOME": str(folder), "HUB_DISABLE_TELEMETRY": "1"}.items():
            monkeypatch.setenv(f"HF_{name}", value)
        for name, value in {
            "ENDPOINT": origin.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": origin.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": str(folder / "token"),
            "HF_STORED_TOKENS_PATH": str(folder / "stored_tokens"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(tqdm, "monitor_interval", 0)  # or its thread would outlive the test
        try:
            yield Hub(origin, cdn)
        finally:
            close_session()
            HfFileSystem.clear_instance_cache()
