"""HTTP(S) as a store."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import aiohttp
from aiohttp.http import HttpProcessingError, RawResponseMessage

from aioloader.errors import FetchError
from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.http.connections import Connections
from aioloader.storage.http.exchange import Answer
from aioloader.storage.http.transfer import CUT_SHORT, Transfers, check_status
from aioloader.storage.http.urls import Target, target_of
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Body, Entry, Info, Transient, final

_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")


class Web:
    def __init__(
        self,
        settings: FetchSettings,
        blocking: BlockingCalls,
        connections: int,
        allows: Callable[[str], bool],
    ) -> None:
        self._connections = Connections(settings, blocking, allows if settings.public_only else None, connections)
        self.transfers = Transfers(settings, self._connections)

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        data, head = await self.transfers.get(location, url_of(location), on_length)
        return data, _info(head)

    async def stat(self, location: str, known: Info | None = None) -> Info:
        head = await self._head(location, None, "HEAD")
        # A signed URL allows only GET, and some servers have no HEAD, or one that tells no length.
        if head.code in (400, 401, 403, 404, 405, 501) or (head.code == 200 and _info(head).size == 0):
            headers = {"Range": "bytes=0-0"}
            if known is not None and known.version:
                headers["If-None-Match" if '"' in known.version else "If-Modified-Since"] = known.version
            head = await self._head(location, headers, "GET")
            if head.code == 304 and known is not None:
                return known
        if head.code != 416:
            check_status(location, head, ranged=True)
        return _info(head)

    async def _head(self, location: str, headers: Mapping[str, str] | None, method: str) -> RawResponseMessage:
        answer = await self.transfers.open(location, url_of(location), headers, method=method)
        answer.release()
        return answer.head

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        answer = await self.transfers.open(location, url_of(location), wanted)
        try:
            head = answer.head
            if head.code == 416 and wanted:  # There is nothing from `start` on.
                size = _info(head).size
                return Body(Info(size, None), start, _nothing, answer.release)
            check_status(location, head, ranged=bool(wanted))
            given = _RANGE.fullmatch(head.headers.get("Content-Range", ""))
            if head.code == 206 and not (given and given[1] and int(given[1]) <= start):
                raise final(location, "the server sent another range than the one asked for")
            begins = int(given[1]) if given and head.code == 206 else 0
            return Body(_info(head), begins, partial(_read, answer), answer.release)
        except BaseException:
            answer.release()
            raise

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        raise final(folder, "HTTP has no listings: name the files with a range such as {000..099}, or in a list")

    async def put(self, location: str, data: bytes) -> None:
        raise final(location, "nothing can be written over HTTP: do this on the server's own copy")

    async def close(self) -> None:
        await self._connections.close()


def url_of(location: str) -> Target:
    try:
        return target_of(location)
    except ValueError:
        error: FetchError = final(location, "it is not a valid URL")
    raise error


def _info(head: RawResponseMessage) -> Info:
    headers: Mapping[str, str] = head.headers
    size = headers.get("Content-Length", "")
    if head.code in (206, 416):
        size = given[2] if (given := _RANGE.fullmatch(headers.get("Content-Range", ""))) else ""
    return Info(int(size) if size.isdecimal() else None, headers.get("ETag") or headers.get("Last-Modified"))


async def _nothing() -> bytes:
    return b""


async def _read(answer: Answer) -> bytes:
    try:
        return await answer.body.readany()
    except (aiohttp.ClientError, HttpProcessingError, OSError):
        rest = answer.unread()
    if rest:
        return rest
    raise Transient(CUT_SHORT)
