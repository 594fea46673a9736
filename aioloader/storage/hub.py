"""The repos of the Hugging Face Hub as a store. A file's version is its git blob's id, which outlives a commit."""

import asyncio
import dataclasses
import json
import os
import posixpath
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin

from aioloader.checks import require
from aioloader.errors import FetchError, NothingMatches, log
from aioloader.storage.addresses import HubPath, Target, hub_path, redact, target_of
from aioloader.storage.client import LONGEST_RETRY_AFTER, Client
from aioloader.storage.connections import Response, asked_pause
from aioloader.storage.filesystems import FsspecStore
from aioloader.storage.http import HttpStore
from aioloader.storage.settings import FetchSettings, Headers
from aioloader.storage.store import (
    Body,
    Entry,
    Info,
    Store,
    Transient,
    changed,
    final,
    read_all,
    status_error,
)

_MOST_SIGNED = 4096
_LOGIN_LASTS = 60.0  # A saved token may be one that huggingface_hub renews.
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next\b')
_LIMITED = "the Hub's rate limit is used up"
_LOG_IN = "log in with `hf auth login`, set HF_TOKEN, or pass storage={'token': ...}"
_Files = dict[str, Info]  # by their paths in the repo
_Revision = tuple[str, str, str | None]  # the kind of repo, its name, and the revision
_MOST_SINGLE_FOLDERS = 4


class HubLogin(NamedTuple):
    endpoint: str
    token: str | None

    def __repr__(self) -> str:
        return f"HubLogin({redact(self.endpoint)!r})"


class HubHttp(HttpStore):
    """Reads the files at pinned `hf://` locations. The token goes to the endpoint's origin, and nowhere else.

    It also calls the API. huggingface_hub's own calls sleep through a rate limit in a thread that nothing can
    interrupt, and know neither our `timeout` nor our `proxy` and `ssl`.
    """

    def __init__(self, client: Client, settings: FetchSettings) -> None:
        # `headers` are meant for the HTTP URLs beside these.
        super().__init__(client, dataclasses.replace(settings, headers=Headers()))
        self.options = {**settings.store_options, **settings.store_options.get("hf", {})}
        if "revision" in self.options:
            raise ValueError("storage takes no revision for the Hub: write it in the URL, as ORG/NAME@REVISION")
        self._login: HubLogin | None = None
        self._login_until = 0.0
        self._limited_until = 0.0
        self._signed: OrderedDict[str, Target] = OrderedDict()

    async def login(self, location: str) -> HubLogin:
        if self._login is None or monotonic() > self._login_until:
            self._login = await self.blocking.run(lambda: _login(location, self.options), "looking for the Hub's token")
            self._login_until = monotonic() + _LOGIN_LASTS
        return self._login

    async def api(self, location: str, url: str) -> tuple[Any, str | None]:
        """The answer to a call that is made for `location`, and the URL of its next page."""
        response, _ = await self._ask_hub(location, url, "GET", "")
        try:
            body = await read_all(location, response.read)
        finally:
            response.release()
        following = _NEXT_PAGE.search(", ".join(response.head.headers.getall("Link", ())))
        try:
            return json.loads(body), urljoin(url, following[1]) if following else None
        except (ValueError, RecursionError):
            raise not_a_hub(location) from None

    async def _request(self, location: str, method: str = "GET", more: str = "") -> Response:
        """The Hub limits how often it is asked where a file is, so its answer is used until that stops working."""
        login = await self.login(location)
        if signed := self._signed.get(location):
            with suppress(Transient, FetchError):
                response, _ = await self._follow(location, signed, method, more)
                if _is_answer(response):
                    return response
                response.release()
            self._signed.pop(location, None)
        file = hub_path(location)
        assert file is not None
        kind = "" if file.kind == "models" else f"{file.kind}/"
        url = f"{login.endpoint}/{kind}{file.repo}/resolve/{file.revision}/{quote(file.path)}"
        response, self._signed[location] = await self._ask_hub(location, url, method, more)
        if len(self._signed) > _MOST_SIGNED:
            self._signed.popitem(last=False)
        return response

    async def _ask_hub(self, location: str, url: str, method: str, more: str) -> tuple[Response, Target]:
        login = await self.login(location)
        if (left := self._limited_until - monotonic()) > 0:
            raise Transient(_LIMITED, 429, min(left, LONGEST_RETRY_AFTER))
        response, target = await self._follow(location, target_of(url), method, more)
        if _is_answer(response):
            return response, target
        response.release()
        status, headers = response.head.code, response.head.headers
        if status == 429:
            raise self._rate_limited(login, asked_pause(response.head))
        if not _is_hub(login, target) and "X-Error-Code" not in headers:
            reason = f"the Hub redirects to {target.origin.name}, which answers HTTP {status}"
            raise Transient(reason, status, asked_pause(response.head))  # The next try has a new signature.
        raise _refusal(location, login, status, headers, asked_pause(response.head))

    def _headers_for(self, origin: str) -> str:
        login, lines = self._login, super()._headers_for(origin)
        sends = login and login.token and origin == target_of(login.endpoint).origin.name
        return f"{lines}Authorization: Bearer {login.token}\r\n" if login and sends else lines

    def _rate_limited(self, login: HubLogin, pause: float | None) -> Transient:
        now = monotonic()
        if pause and pause <= LONGEST_RETRY_AFTER and self.settings.retries and now >= self._limited_until:
            self._limited_until = now + pause
            log.warning(
                "%s: waiting %.0f s, which does not count against timeout%s",
                _LIMITED,
                pause,
                "" if login.token else f". The limit is higher with a token: {_LOG_IN}",
            )
        return Transient(_LIMITED, 429, pause)


def not_a_hub(location: str) -> FetchError:
    return final(location, "the answer is not that of a Hub: check HF_ENDPOINT and storage['endpoint']")


def _is_answer(response: Response) -> bool:
    return 200 <= response.head.code < 300 or response.head.code == 416


def _is_hub(login: HubLogin, target: Target) -> bool:
    return target.origin.name == target_of(login.endpoint).origin.name


def _login(location: str, given: Mapping[str, Any]) -> HubLogin:
    constants = require("huggingface_hub.constants", "hub", "reading from the Hugging Face Hub")
    utils = require("huggingface_hub.utils", "hub", "reading from the Hugging Face Hub")
    # huggingface_hub reads these two variables only as it is imported.
    if constants.HF_HUB_OFFLINE or os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES:
        raise final(location, "HF_HUB_OFFLINE is set: unset it, or read a local copy of the files")
    endpoint = str(given.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
    try:
        target_of(endpoint)
    except ValueError:
        raise final(location, f"the Hub's endpoint must be an HTTP(S) URL, not {redact(endpoint)!r}") from None
    if not isinstance(given.get("token"), str | bool | None):
        raise TypeError(f"the Hub's token must be a string or a bool, not a {type(given['token']).__name__}")
    try:
        token = (utils.get_token_to_send(given.get("token")) or "").strip()
    except OSError as error:
        raise final(location, f"there is no token ({type(error).__name__}): {_LOG_IN}") from None
    if not (token.isascii() and token.isprintable()):
        raise final(location, "the token has a line break or another character that HTTP forbids")
    return HubLogin(endpoint, token or None)


def _refusal(location: str, login: HubLogin, status: int, headers: Mapping[str, str], pause: float | None) -> Exception:
    code, said = headers.get("X-Error-Code"), headers.get("X-Error-Message", "")[:300]
    said = said.replace(login.token, "...") if login.token else said
    remedy = "the token that was sent has no access to it" if login.token else f"it needs a token: {_LOG_IN}"
    if code == "GatedRepo":
        return final(location, f"the repo is gated, and {remedy}. Ask for access on its page on the Hub", status)
    if status == 401 and login.token and "invalid credentials" in said.lower():
        return final(location, f"the Hub says that the token is not valid: {_LOG_IN}", status)
    if code == "RevisionNotFound":
        return _missing(location, "the repo has no such branch, tag or commit")
    if code == "RepoNotFound" or status == 401:  # The Hub does not tell a stranger which it is.
        hint = "" if "://datasets/" in location else ". A dataset's URL begins with hf://datasets/"
        return _missing(location, f"there is no such repo, or it is private and {remedy}{hint}")
    if code == "EntryNotFound":
        return final(location, "there is no such file", 404)
    return status_error(location, f"HTTP {status}" + f" ({said})" * bool(said), status, pause)


def _missing(location: str, reason: str) -> NothingMatches:
    return NothingMatches(f"cannot fetch {redact(location)}: {reason}", redact(location), 404)


class _CommitFiles:
    """What has been listed of one commit. A listing is added only once it is whole, and never changes."""

    def __init__(self) -> None:
        self.trees: dict[str, _Files] = {}  # everything below a folder
        self.folders: dict[str, _Files] = {}  # only what is directly in one
        self.revision: str | None = None  # the latest that was found to stand for it

    def tree(self, folder: str) -> _Files | None:
        """A listing that has everything below `folder`, and perhaps more."""
        while folder not in self.trees and folder.strip("/"):
            folder = posixpath.dirname(folder)
        return self.trees.get(folder)


@lru_cache(maxsize=32)
def _commit_files(login: HubLogin, commit: _Revision) -> _CommitFiles:
    """Shared by a process's sources and loaders, each of which has a store of its own."""
    return _CommitFiles()


class HubStore(Store):
    """It asks once what a branch stands for, and reads that commit from then on."""

    def __init__(self, client: Client, settings: FetchSettings) -> None:
        super().__init__(client, settings)
        self._http = HubHttp(client, settings)
        self._fsspec = FsspecStore(client, settings)  # for writing
        self._commits: dict[_Revision, str] = {}
        self._known: dict[_Revision, _CommitFiles] = {}
        self._unfinished: dict[str, tuple[str, _Files]] = {}  # by a listing's URL: its next page, and its files so far
        self._repo_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # so that no call is doubled

    def host(self, location: str) -> str:
        return "hf://"

    async def pin(self, pattern: str) -> str:
        if hub_path(pattern) is None:  # Braces may stand for several repos.
            return pattern
        file = await self._pinned(pattern)
        return file.at(file.revision) + ("" if file.rest else "/")  # A repo is a folder, also in a list of patterns.

    async def stat(self, location: str, known: Info | None = None) -> Info:
        file = await self._pinned(location)
        if not file.path or (info := (await self._listing_with(location, file)).get(file.path)) is None:
            raise final(location, "there is no such file", 404)
        return info

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        info = await self.stat(location)
        if start >= (info.size or 0):
            return Body(info, start)
        body = await self._http.open(await self.pin(location), start, stop)
        if body.info.size not in (None, info.size):
            body.close()
            raise changed(location)
        return body._replace(info=info)

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        file = await self._pinned(location)
        info = await self.stat(location) if self.settings.wants_versions else Info(None, None)
        return (await self._http.get(file.at(file.revision), on_length))[0], info

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        place = await self._pinned(folder)
        known = await self._known_of(folder, place)
        async with self._repo_locks[place.repo]:
            if (files := known.tree(place.path)) is None:
                files = known.trees[place.path] = await self._listing(folder, place, place.path, True, on_page)
        above = f"{place.path}/" if place.path else ""
        return [Entry(folder + path[len(above) :], info.size) for path, info in files.items() if path.startswith(above)]

    async def put(self, location: str, data: bytes) -> None:
        """Nothing can be added to a commit, so this makes a new one on the branch that was pinned."""
        if (file := hub_path(location)) and file.is_pinned:
            location = file.at((await self._known_of(location, file)).revision or file.revision)
        await self._fsspec.put(location, data)

    async def close(self) -> None:
        await self._http.close()

    async def _pinned(self, location: str) -> HubPath:
        if (file := hub_path(location)) is None:
            raise final(location, "it names no repo: write hf://datasets/ORG/NAME, then any @REVISION and /PATH")
        if file.is_pinned:
            return file
        key, revision = (file.kind, file.repo, file.revision), file.revision or "main"
        if key not in self._commits:
            async with self._repo_locks[file.repo]:
                if key not in self._commits:
                    url = f"{await self._api_of(location, file)}/revision/{quote(revision, safe='')}?expand=sha"
                    answer, _ = await self._http.api(location, url)
                    commit = str(answer.get("sha")) if isinstance(answer, dict) else ""
                    if not (pinned := file._replace(revision=commit)).is_pinned:
                        raise not_a_hub(location)
                    (await self._known_of(location, pinned)).revision = revision
                    self._commits[key] = commit
        return file._replace(revision=self._commits[key])

    async def _api_of(self, location: str, file: HubPath) -> str:
        return f"{(await self._http.login(location)).endpoint}/api/{file.kind}/{file.repo}"

    async def _known_of(self, location: str, file: HubPath) -> _CommitFiles:
        if (commit := (file.kind, file.repo, file.revision)) not in self._known:
            self._known[commit] = _commit_files(await self._http.login(location), commit)
        return self._known[commit]

    async def _listing_with(self, location: str, file: HubPath) -> _Files:
        """A listing that has the file, if it exists. A repo may hold millions, so at first it is of one folder."""
        known, folder = await self._known_of(location, file), posixpath.dirname(file.path)
        if (files := known.tree(folder)) is not None or (files := known.folders.get(folder)) is not None:
            return files
        async with self._repo_locks[file.repo]:
            if (files := known.tree(folder)) is not None or (files := known.folders.get(folder)) is not None:
                return files
            if len(known.folders) < _MOST_SINGLE_FOLDERS:
                files = known.folders[folder] = await self._listing(location, file, folder, False)
            else:
                shared = posixpath.commonpath([folder, *known.folders])
                files = known.trees[shared] = await self._listing(location, file, shared, True)
        return files

    async def _listing(
        self, location: str, repo: HubPath, folder: str, recursive: bool, on_page: Callable[[], None] = lambda: None
    ) -> _Files:
        """After a failure, the next try goes on from the same page."""
        first = f"{await self._api_of(location, repo)}/tree/{repo.revision}/{quote(folder, safe='')}".rstrip("/")
        first += f"?recursive={str(recursive).lower()}&expand=false"
        url: str | None
        url, files = self._unfinished.get(first, (first, {}))
        while url is not None:
            self._unfinished[first] = url, files
            try:
                page, url = await self._http.api(location, url)
            except FetchError as error:
                if error.status != 404 or isinstance(error, NothingMatches) or url != first:
                    raise
                break  # There is no such folder.
            try:
                files |= {each["path"]: Info(int(each["size"]), each["oid"]) for each in page if each["type"] == "file"}
            except (TypeError, LookupError, ValueError):
                raise not_a_hub(location) from None
            on_page()
        del self._unfinished[first]
        return files
