"""One HTTP request with its redirects, and what its failures mean."""

import socket
import ssl
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from aioloader.storage.addresses import redact, sendable
from aioloader.storage.connections import Connections, KeptConnections, NotPublic
from aioloader.storage.exchange import Answer, header_lines
from aioloader.storage.pacing import retry_after
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Transient, final, is_transient, too_large

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
MOST_REDIRECTS = 10
_FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError)
CUT_SHORT = "the body was cut short or could not be decoded"
_DEFAULT_HEADERS = {"User-Agent": "aioloader", "Accept": "*/*", "Accept-Encoding": "identity"}
_HARMLESS_HEADERS = frozenset({"user-agent", "accept", "accept-language", "accept-encoding", "range"})


def parse(location: str, base: URL | None = None) -> URL:
    """The URL exactly as written, apart from characters that cannot be sent. Raises ValueError."""
    url = URL(sendable(location), encoded=True)
    if not location.isascii() and url.raw_host and "%" in url.raw_host:
        url = url.with_host(URL(location).host or "")
    if base is not None and not url.absolute and location.startswith("/"):
        url = URL(f"{base.scheme}://{base.raw_authority}{sendable(location)}", encoded=True)
    elif base is not None and not url.scheme:
        url = base.join(url)
    if url.scheme not in ("http", "https") or not url.raw_host or url.port is None:
        raise ValueError("it is not an HTTP URL")
    return url


class Transfers:
    def __init__(self, settings: FetchSettings, connections: Connections, most_kept: int) -> None:
        self._limit = settings.max_bytes or 1 << 62
        self._kept = KeptConnections(most_kept)
        self._connections = connections
        given = {name.lower() for name in settings.headers}
        self._ranged = "range" in given
        headers = {name: text for name, text in _DEFAULT_HEADERS.items() if name.lower() not in given}
        headers.update(settings.headers)
        self._headers = header_lines(headers)
        # Any other header may be a credential, so it stays with the origin that it was meant for.
        self._elsewhere = header_lines({name: headers[name] for name in headers if name.lower() in _HARMLESS_HEADERS})

    async def get(self, location: str, url: URL, on_length: Callable[[int], None]) -> tuple[bytes, RawResponseMessage]:
        """Raises Transient, or FetchError for a failure that is final."""
        answer = await self.open(location, url)
        try:
            check_status(location, answer.head, ranged=self._ranged)
            return await self._whole(location, answer, on_length), answer.head
        except _FAILURES as error:
            failure = _meaning(location, error)
        finally:
            answer.connection.release()
        raise failure

    async def open(
        self, location: str, url: URL, more: Mapping[str, str] | None = None, *, method: str = "GET"
    ) -> Answer:
        """The answer after any redirects, whatever its status, with its body unread."""
        first, headers, extra = url, self._headers, header_lines(more) if more else ""
        for _ in range(MOST_REDIRECTS + 1):
            answer = await self._ask(location, url, headers + extra, method)
            if answer.head.code not in _REDIRECTS or not (target := answer.head.headers.get("Location")):
                return answer
            answer.connection.release()
            try:
                url = parse(target, url)
            except ValueError:
                shown = redact(target.partition("?")[0])
                raise final(location, f"it redirects to {shown}, which is no HTTP URL") from None
            if (url.scheme, url.raw_host, url.port) != (first.scheme, first.raw_host, first.port):
                upgraded = url.raw_host == first.raw_host and (first.port, url.port, url.scheme) == (80, 443, "https")
                headers = headers if upgraded else self._elsewhere
        raise final(location, f"it redirects more than {MOST_REDIRECTS} times")

    async def _ask(self, location: str, url: URL, headers: str, method: str) -> Answer:
        try:
            route = self._connections.route(url)
            if route.proxied:
                await self._connections.check_behind_proxy(url)
            route.requests += 1
            keep = self._kept.acquire(route.origin, time.monotonic(), seen_before=route.requests > 1)
            try:
                connector = self._connections.connector(keep=keep, proxied=route.proxied)
                answer = await route.get(connector, url, headers, method)
            except BaseException:
                if keep:
                    self._release(route.origin)
                raise
            if keep and answer.body.is_eof():
                self._release(route.origin)
            elif keep:
                answer.connection.add_callback(partial(self._release, route.origin))
            return answer
        except _FAILURES as error:
            failure = _meaning(location, error)
        # Raised out here, because aiohttp's error may show a secret and must not become the context.
        raise failure

    def _release(self, origin: str) -> None:
        self._kept.release(origin, time.monotonic())

    async def _whole(self, location: str, answer: Answer, on_length: Callable[[int], None]) -> bytes:
        head, body, _ = answer
        length = 0 if body.is_eof() else int(head.headers.get("Content-Length", 0))
        on_length(length)
        pieces: list[bytes] = []
        size = 0
        while max(size, length) <= self._limit:
            if not (piece := await body.readany()):
                data = b"".join(pieces)
                data = _inflated(location, data, head.compression, self._limit) if head.compression else data
                if len(data) > self._limit:
                    break
                return data
            pieces.append(piece)
            size += len(piece)
        raise too_large(redact(location), self._limit)


def check_status(location: str, head: RawResponseMessage, *, ranged: bool) -> None:
    status = head.code
    if not 200 <= status < 300 or (status == 206 and not ranged):
        reason = f"HTTP {status} {head.reason}".rstrip()
        if is_transient(status):
            raise Transient(reason, status, retry_after(head.headers.get("Retry-After"), time.time()))
        raise final(location, reason, status)


def _inflated(location: str, data: bytes, encoding: str, limit: int) -> bytes:
    """Stops just past `limit`. aiohttp's own decoder would pass a gzip stream that is cut short."""
    if encoding.lower() not in ("gzip", "deflate"):
        raise final(location, f"its body is encoded as {encoding}, and only gzip and deflate are undone")
    plain = bytearray()
    with suppress(zlib.error):
        while data and len(plain) <= limit:
            inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
            plain += inflater.decompress(data, limit + 1 - len(plain))
            if not inflater.eof and len(plain) <= limit:
                break
            data = inflater.unused_data
        else:
            return bytes(plain)
    raise Transient(CUT_SHORT)


def _meaning(location: str, error: Exception) -> Exception:
    cause: BaseException = error
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
    if isinstance(cause, NotPublic) or str(NotPublic()) in str(cause):
        return final(location, str(NotPublic()))
    if isinstance(cause, ssl.SSLCertVerificationError):
        return final(location, f"its certificate is bad: {getattr(cause, 'verify_message', cause)}")
    if isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN:
        return final(location, f"its host name is unknown ({cause.strerror})")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        reason = f"the proxy answered HTTP {error.status}"
        return Transient(reason) if error.status >= 500 else final(location, reason, error.status)
    if isinstance(error, aiohttp.ClientPayloadError):
        return Transient(CUT_SHORT)
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return Transient("the answer is not valid HTTP")
    if isinstance(error, ValueError):
        return final(location, f"it cannot be requested ({type(error).__name__})")
    through = " to the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
    return Transient(f"the connection{through} failed ({getattr(cause, 'strerror', None) or type(cause).__name__})")
