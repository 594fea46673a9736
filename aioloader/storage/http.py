"""HTTP(S) as a store."""

import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache

from aiohttp.http import RawResponseMessage
from yarl import URL

from aioloader.storage.addresses import Target, redact, sendable, target_of
from aioloader.storage.client import Client
from aioloader.storage.connections import (
    CUT_SHORT,
    FAILURES,
    Connections,
    NotPublic,
    Response,
    check_status,
    translated,
)
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Body, Entry, Info, Store, Transient, check_size, final, read_all

_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MOST_REDIRECTS = 10
_UNKNOWN = Info(None, None)
_DEFAULT_HEADERS = {"User-Agent": "aioloader", "Accept": "*/*", "Accept-Encoding": "identity"}
_NOT_PUBLIC = "it is not at a public address that is known here. If you trust it, pass public_only=False to fetch()"
_PRIVATE_REDIRECT = (
    "it redirects from a public host to a private address. If you trust that host, pass "
    "storage={'private_redirects': True}, or public_only=False to fetch()"
)


class HttpStore(Store):
    def __init__(self, client: Client, settings: FetchSettings) -> None:
        super().__init__(client, settings)
        self._connections = Connections(settings, client.blocking, client.connections)
        self._limit = settings.max_bytes or 1 << 62
        self._ranged = any(name.lower() == "range" for each in settings.headers.by_origin.values() for name in each)
        self._lines = lru_cache(1024)(self._header_lines)

    def host(self, location: str) -> str:
        return _target(location).origin.name

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        response = await self._request(location)
        try:
            head, body = response.head, response.body
            check_status(location, head, ranged=self._ranged)
            if body.is_eof():
                data = body.read_nowait()
            else:
                check_size(location, length := int(head.headers.get("Content-Length", 0)), self._limit)
                on_length(length)
                data = await read_all(location, body.readany, self._limit)
            if head.compression and len(data) <= self._limit:
                data = _inflated(location, data, head.compression, self._limit)
            check_size(location, len(data), self._limit)
            return data, _info(head) if self.settings.wants_versions else _UNKNOWN
        except FAILURES as error:
            failure = translated(location, error)
        finally:
            response.release()
        raise failure

    async def stat(self, location: str, known: Info | None = None) -> Info:
        head = await self._head(location, "HEAD")
        # A signed URL allows only GET, and some servers have no HEAD, or one that tells no length.
        if head.code in (400, 401, 403, 404, 405, 501) or (head.code == 200 and _info(head).size == 0):
            headers = "Range: bytes=0-0\r\n"
            if known is not None and known.version:
                condition = "If-None-Match" if '"' in known.version else "If-Modified-Since"
                headers += f"{condition}: {known.version}\r\n"
            head = await self._head(location, "GET", headers)
            if head.code == 304 and known is not None:
                return known
        if head.code != 416:
            check_status(location, head, ranged=True)
        return _info(head)

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        # Even from 0, because the Hub refuses a plain GET of a very large file.
        wanted = f"Range: bytes={start}-{'' if stop is None else stop - 1}\r\n"
        response = await self._request(location, "GET", wanted)
        if not (start or stop) and _needs_plain_get(response.head):
            response.release()
            response = await self._request(location, "GET", wanted := "")
        try:
            head = response.head
            if head.code == 416 and wanted:  # There is nothing from `start` on.
                return Body(Info(_info(head).size, None), start, close=response.release)
            check_status(location, head, ranged=bool(wanted))
            given = _RANGE.fullmatch(head.headers.get("Content-Range", ""))
            if head.code == 206 and not (given and given[1] and int(given[1]) <= start):
                raise final(location, "the server sent another range than the one asked for")
            begins = int(given[1]) if given and head.code == 206 else 0
            return Body(_info(head), begins, response.read, response.release)
        except BaseException:
            response.release()
            raise

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        raise final(folder, "HTTP has no listings: name the files with a range such as {000..099}, or in a list")

    async def put(self, location: str, data: bytes) -> None:
        raise final(location, "nothing can be written over HTTP: do this on the server's own copy")

    async def close(self) -> None:
        await self._connections.close()

    async def _head(self, location: str, method: str, more: str = "") -> RawResponseMessage:
        response = await self._request(location, method, more)
        response.release()
        return response.head

    async def _request(self, location: str, method: str = "GET", more: str = "") -> Response:
        """The response after any redirects, whatever its status, with its body unread. `more` is header lines."""
        self.settings.headers.claim(location)
        return (await self._follow(location, _target(location), method, more))[0]

    async def _follow(self, location: str, target: Target, method: str, more: str) -> tuple[Response, Target]:
        """Also gives where the response came from."""
        settings, connections = self.settings, self._connections
        guarded, named = settings.public_only, target.origin
        for _ in range(_MOST_REDIRECTS + 1):
            origin = target.origin
            try:
                route = connections.route(origin.url, guarded)
                if guarded and route.proxied:
                    public = await connections.are_public(route, origin.url)
                    if not all(public) or (settings.public_only and not public):
                        raise NotPublic
                response = await route.ask(method, target.path, self._headers_for(named.name) + more)
            except FAILURES as error:
                failure = translated(location, error, _NOT_PUBLIC if settings.public_only else _PRIVATE_REDIRECT)
                break
            if response.head.code not in _REDIRECTS or not (following := response.head.headers.get("Location")):
                return response, target
            response.release()
            target = _following(location, target, following)
            if target.origin.name != origin.name:
                named = named if _is_upgrade(origin.url, target.origin.url) else target.origin
                if not (guarded or settings.private_redirects):
                    guarded = any(await connections.are_public(route, origin.url) or [True])
        else:
            failure = final(location, f"it redirects more than {_MOST_REDIRECTS} times")
        # Raised out here, because aiohttp's error may show a secret and must not become the context.
        raise failure

    def _headers_for(self, origin: str) -> str:
        return self._lines(origin)

    def _header_lines(self, origin: str) -> str:
        own = self.settings.headers.sent_to(origin)
        given = {name.lower() for name in own}
        defaults = {name: text for name, text in _DEFAULT_HEADERS.items() if name.lower() not in given}
        return "".join(f"{name}: {text}\r\n" for name, text in (defaults | own).items())


def _target(location: str) -> Target:
    try:
        return target_of(location)
    except ValueError:
        error = final(location, "it is not a valid URL")
    raise error


def redirected(base: Target, location: str) -> Target:
    written, url = URL(sendable(location), encoded=True), base.origin.url
    if written.absolute and not written.scheme:
        location = f"{url.scheme}:{location}"
    elif not written.absolute and location.startswith("/"):
        location = f"{url.scheme}://{url.raw_authority}{location}"
    elif not written.scheme:
        location = str(URL(f"{url.scheme}://{url.raw_authority}{base.path}", encoded=True).join(written))
    return target_of(location)


def _following(location: str, target: Target, header: str) -> Target:
    try:
        return redirected(target, header)
    except ValueError:
        raise final(location, f"it redirects to {redact(header.partition('?')[0])}, which is no HTTP URL") from None


def _is_upgrade(old: URL, new: URL) -> bool:
    return new.raw_host == old.raw_host and (old.port, new.port, new.scheme) == (80, 443, "https")


def _info(head: RawResponseMessage) -> Info:
    headers: Mapping[str, str] = head.headers
    size = headers.get("Content-Length", "")
    if head.code in (206, 416):
        size = given[2] if (given := _RANGE.fullmatch(headers.get("Content-Range", ""))) else ""
    return Info(int(size) if size.isdecimal() else None, headers.get("ETag") or headers.get("Last-Modified"))


def _needs_plain_get(head: RawResponseMessage) -> bool:
    """After asking for all of a file as a range: the server refuses ranges, the file is empty, or its end is untold."""
    return head.code in (400, 403, 405, 406, 416, 501) or (head.code == 206 and not _info(head).size)


def _is_wrapped(data: bytes) -> bool:
    """Whether it starts with the header of zlib or of gzip."""
    head = int.from_bytes(data[:2], "big")
    return head == 0x1F8B or (head & 0x0F00 == 0x0800 and head % 31 == 0)


def _inflated(location: str, data: bytes, encoding: str, limit: int) -> bytes:
    """Stops just past `limit`. aiohttp's own decoder would pass a gzip stream that is cut short."""
    if encoding.lower() not in ("gzip", "deflate"):
        raise final(location, f"its body is encoded as {encoding}, and only gzip and deflate are undone")
    # Some servers send deflate without the zlib wrapper that HTTP asks for.
    raw = encoding.lower() == "deflate" and not _is_wrapped(data)
    plain = bytearray()
    with suppress(zlib.error):
        while data and len(plain) <= limit:
            inflater = zlib.decompressobj(-zlib.MAX_WBITS if raw else 32 + zlib.MAX_WBITS)
            plain += inflater.decompress(data, limit + 1 - len(plain))
            if not inflater.eof and len(plain) <= limit:
                break
            data = inflater.unused_data
        else:
            return bytes(plain)
    raise Transient(CUT_SHORT)
