"""The repos of the Hugging Face Hub as a store. A file's version is its git blob's id, which outlives a commit."""

import asyncio
import posixpath
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import quote

from aioloader.errors import FetchError, NothingMatches
from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.filesystems import FsspecStore
from aioloader.storage.hub_http import HubHttp, HubLogin, not_a_hub
from aioloader.storage.hub_paths import HubPath, hub_path
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Body, Entry, Info, Store, changed, final

_Files = dict[str, Info]  # by their paths in the repo
_Revision = tuple[str, str, str | None]  # the kind of repo, its name, and the revision

_MOST_SINGLE_FOLDERS = 4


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

    def __init__(self, settings: FetchSettings, blocking: BlockingCalls, connections: int) -> None:
        super().__init__(settings, blocking, connections)
        self._http = HubHttp(settings, blocking, connections)
        self._fsspec = FsspecStore(settings, blocking, connections)  # for the Hub's buckets, and for writing
        self._commits: dict[_Revision, str] = {}
        self._known: dict[_Revision, _CommitFiles] = {}
        self._unfinished: dict[str, tuple[str, _Files]] = {}  # by a listing's URL: its next page, and its files so far
        self._asking: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # for each repo, so that no call is doubled

    def host(self, location: str) -> str:
        return "hf://"

    async def pin(self, pattern: str) -> str:
        if hub_path(pattern) is None or _is_bucket(pattern):  # Braces may stand for several repos.
            return pattern
        file = await self._pinned(pattern)
        return file.at(file.revision) + ("" if file.rest else "/")  # A repo is a folder, also in a list of patterns.

    async def stat(self, location: str, known: Info | None = None) -> Info:
        if _is_bucket(location):
            return await self._fsspec.stat(location, known)
        file = await self._pinned(location)
        if not file.path or (info := (await self._beside(location, file)).get(file.path)) is None:
            raise final(location, "there is no such file", 404)
        return info

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        if _is_bucket(location):
            return await self._fsspec.open(location, start, stop)
        info = await self.stat(location)
        if start >= (info.size or 0):
            return Body(info, start)
        body = await self._http.open(await self.pin(location), start, stop)
        if body.info.size not in (None, info.size):
            body.close()
            raise changed(location)
        return body._replace(info=info)

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        if _is_bucket(location):
            return await self._fsspec.get(location, on_length)
        file = await self._pinned(location)
        info = await self.stat(location) if self.settings.wants_versions else Info(None, None)
        return (await self._http.get(file.at(file.revision), on_length))[0], info

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        if _is_bucket(folder):
            return await self._fsspec.list(folder, on_page)
        place = await self._pinned(folder)
        known = await self._known_of(folder, place)
        async with self._asking[place.repo]:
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
            async with self._asking[file.repo]:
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

    async def _beside(self, location: str, file: HubPath) -> _Files:
        """A listing that has the file, if it exists. A repo may hold millions, so at first it is of one folder."""
        known, folder = await self._known_of(location, file), posixpath.dirname(file.path)
        if (files := known.tree(folder)) is not None or (files := known.folders.get(folder)) is not None:
            return files
        async with self._asking[file.repo]:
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


def _is_bucket(location: str) -> bool:
    return location.partition("://")[2].startswith("buckets/")
