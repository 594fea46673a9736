"""One HTTP request with its redirects, and what its failures mean."""

import socket
import ssl
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress

import aiohttp
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from aioloader.storage.addresses import redact
from aioloader.storage.http.connections import Connections, NotPublic
from aioloader.storage.http.exchange import Answer, header_lines
from aioloader.storage.http.urls import Target, redirected
from aioloader.storage.pacing import retry_after
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Transient, final, is_transient, too_large

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
MOST_REDIRECTS = 10
_FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError)
CUT_SHORT = "the body was cut short or could not be decoded"
_DEFAULT_HEADERS = {"User-Agent": "aioloader", "Accept": "*/*", "Accept-Encoding": "identity"}
_HARMLESS_HEADERS = frozenset({"user-agent", "accept", "accept-language", "accept-encoding", "range"})


class Transfers:
    def __init__(self, settings: FetchSettings, connections: Connections) -> None:
        self._limit = settings.max_bytes or 1 << 62
        self._connections = connections
        given = {name.lower() for name in settings.headers}
        self._ranged = "range" in given
        headers = {name: text for name, text in _DEFAULT_HEADERS.items() if name.lower() not in given}
        headers.update(settings.headers)
        self._headers = header_lines(headers)
        # Any other header may be a credential, so it stays with the origin that it was meant for.
        self._elsewhere = header_lines({name: headers[name] for name in headers if name.lower() in _HARMLESS_HEADERS})

    async def get(
        self, location: str, target: Target, on_length: Callable[[int], None]
    ) -> tuple[bytes, RawResponseMessage]:
        """Raises Transient, or FetchError for a failure that is final."""
        answer = await self.open(location, target)
        try:
            head = answer.head
            check_status(location, head, ranged=self._ranged)
            data = answer.arrived() or await self._whole(location, answer, on_length)
            if head.compression and len(data) <= self._limit:
                data = _inflated(location, data, head.compression, self._limit)
            if len(data) > self._limit:
                raise too_large(redact(location), self._limit)
            return data, head
        except _FAILURES as error:
            failure = _meaning(location, error)
        finally:
            answer.release()
        raise failure

    async def open(
        self, location: str, target: Target, more: Mapping[str, str] | None = None, *, method: str = "GET"
    ) -> Answer:
        """The answer after any redirects, whatever its status, with its body unread."""
        first, headers, extra = target.origin, self._headers, header_lines(more) if more else ""
        for _ in range(MOST_REDIRECTS + 1):
            try:
                route = self._connections.route(target.origin.url)
                if route.proxied:
                    await self._connections.check_behind_proxy(target.origin.url)
                answer = await route.ask(method, target.path, headers + extra)
            except _FAILURES as error:
                failure = _meaning(location, error)
                break
            if answer.head.code not in _REDIRECTS or not (following := answer.head.headers.get("Location")):
                return answer
            answer.release()
            target = _following(location, target, following)
            if target.origin.name != first.name and not _is_upgrade(first.url, target.origin.url):
                headers = self._elsewhere
        else:
            failure = final(location, f"it redirects more than {MOST_REDIRECTS} times")
        # Raised out here, because aiohttp's error may show a secret and must not become the context.
        raise failure

    async def _whole(self, location: str, answer: Answer, on_length: Callable[[int], None]) -> bytes:
        length = 0 if answer.body.is_eof() else int(answer.head.headers.get("Content-Length", 0))
        on_length(length)
        pieces: list[bytes] = []
        size = 0
        while max(size, length) <= self._limit:
            if not (piece := await answer.body.readany()):
                return b"".join(pieces)
            pieces.append(piece)
            size += len(piece)
        raise too_large(redact(location), self._limit)


def _following(location: str, target: Target, header: str) -> Target:
    try:
        return redirected(target, header)
    except ValueError:
        raise final(location, f"it redirects to {redact(header.partition('?')[0])}, which is no HTTP URL") from None


def _is_upgrade(old: URL, new: URL) -> bool:
    return new.raw_host == old.raw_host and (old.port, new.port, new.scheme) == (80, 443, "https")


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
