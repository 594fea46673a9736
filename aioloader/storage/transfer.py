"""One request for a whole body, with its redirects, and what its failures mean."""

import socket
import ssl
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from aioloader.errors import FetchError
from aioloader.storage.addresses import redact, sendable
from aioloader.storage.connections import Connections, KeptConnections, NotPublic
from aioloader.storage.exchange import Answer, header_lines
from aioloader.storage.local import too_large
from aioloader.storage.pacing import retry_after
from aioloader.storage.settings import FetchSettings

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
MOST_REDIRECTS = 10
_CUT_SHORT = "the body was cut short or could not be decoded"
_DEFAULT_HEADERS = {"User-Agent": "aioloader", "Accept": "*/*", "Accept-Encoding": "identity"}
_HARMLESS_HEADERS = frozenset({"user-agent", "accept", "accept-language", "accept-encoding", "range"})


class Transient(Exception):
    """A failure that another try may not have."""

    def __init__(self, reason: str, status: int | None = None, pause: float | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.pause = pause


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

    async def get(self, location: str, url: URL, on_length: Callable[[int], None]) -> bytes:
        """Raises Transient, or FetchError for a failure that is final."""
        first, headers = url, self._headers
        for _ in range(MOST_REDIRECTS + 1):
            found = await self._step(location, url, headers, on_length)
            if isinstance(found, bytes):
                return found
            try:
                url = parse(found, url)
            except ValueError:
                raise _final(
                    location, f"it redirects to {redact(found.partition('?')[0])}, which is no HTTP URL"
                ) from None
            if (url.scheme, url.raw_host, url.port) != (first.scheme, first.raw_host, first.port):
                upgraded = url.raw_host == first.raw_host and (first.port, url.port, url.scheme) == (
                    80,
                    443,
                    "https",
                )
                headers = headers if upgraded else self._elsewhere
        raise _final(location, f"it redirects more than {MOST_REDIRECTS} times")

    async def _step(self, location: str, url: URL, headers: str, on_length: Callable[[int], None]) -> bytes | str:
        """The body, or where it redirects to."""
        try:
            route = self._connections.route(url)
            if route.proxied:
                await self._connections.check_behind_proxy(url)
            route.requests += 1
            keep = self._kept.acquire(route.origin, time.monotonic(), seen_before=route.requests > 1)
            try:
                answer = await route.get(self._connections.connector(keep=keep, proxied=route.proxied), url, headers)
                try:
                    return await self._outcome(location, answer, on_length)
                finally:
                    answer.connection.release()
            finally:
                if keep:
                    self._kept.release(route.origin, time.monotonic())
        except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
            failure = _meaning(location, error)
        # Raised out here, because aiohttp's error may show a secret and must not become the context.
        raise failure

    async def _outcome(self, location: str, answer: Answer, on_length: Callable[[int], None]) -> bytes | str:
        head, body, _ = answer
        status = head.code
        if status in _REDIRECTS and (target := head.headers.get("Location")):
            return target
        if not 200 <= status < 300 or (status == 206 and not self._ranged):
            reason = f"HTTP {status} {head.reason}".rstrip()
            if status in (408, 429) or status >= 500:
                raise Transient(reason, status, retry_after(head.headers.get("Retry-After"), time.time()))
            raise _final(location, reason, status)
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


def _inflated(location: str, data: bytes, encoding: str, limit: int) -> bytes:
    """Stops just past `limit`. aiohttp's own decoder would pass a gzip stream that is cut short."""
    if encoding.lower() not in ("gzip", "deflate"):
        raise _final(location, f"its body is encoded as {encoding}, and only gzip and deflate are undone")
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
    raise Transient(_CUT_SHORT)


def _final(location: str, reason: str, status: int | None = None) -> FetchError:
    shown = redact(location)
    return FetchError(f"cannot fetch {shown}: {reason}", shown, status)


def _meaning(location: str, error: Exception) -> Exception:
    cause: BaseException = error
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
    if isinstance(cause, NotPublic) or str(NotPublic()) in str(cause):
        return _final(location, str(NotPublic()))
    if isinstance(cause, ssl.SSLCertVerificationError):
        return _final(location, f"its certificate is bad: {getattr(cause, 'verify_message', cause)}")
    if isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN:
        return _final(location, f"its host name is unknown ({cause.strerror})")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        reason = f"the proxy answered HTTP {error.status}"
        return Transient(reason) if error.status >= 500 else _final(location, reason, error.status)
    if isinstance(error, aiohttp.ClientPayloadError):
        return Transient(_CUT_SHORT)
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return Transient("the answer is not valid HTTP")
    if isinstance(error, ValueError):
        return _final(location, f"it cannot be requested ({type(error).__name__})")
    through = " to the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
    return Transient(f"the connection{through} failed ({getattr(cause, 'strerror', None) or type(cause).__name__})")
