"""One request for a whole body, with its redirects, and what its failures mean."""

import socket
import ssl
import time
from collections.abc import Callable, Mapping

import aiohttp
from yarl import URL

from aioloader.errors import FetchError
from aioloader.storage.addresses import redact, scheme_of, sendable
from aioloader.storage.connections import NotPublic, Sessions
from aioloader.storage.local import too_large
from aioloader.storage.pacing import retry_after
from aioloader.storage.settings import FetchSettings

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
MOST_REDIRECTS = 10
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
    if base is not None:
        url = base.join(url)
    if not url.raw_host or url.port is None:
        raise ValueError("it has no host")
    return url


class Transfers:
    def __init__(self, settings: FetchSettings, sessions: Sessions) -> None:
        self._limit = settings.max_bytes
        self._sessions = sessions
        given = {name.lower() for name in settings.headers}
        self._ranged = "range" in given
        self._headers = dict(settings.headers)
        if "accept-encoding" not in given:
            self._headers["Accept-Encoding"] = "identity"
        # Any other header may be a credential, so it stays with the origin that it was meant for.
        self._elsewhere = {
            name: text for name, text in self._headers.items() if name.lower() in _HARMLESS_HEADERS
        }

    async def get(self, location: str, url: URL, keep: bool, on_length: Callable[[int], None]) -> bytes:
        """Raises Transient, or FetchError for a failure that is final."""
        first, headers = url, self._headers
        for _ in range(MOST_REDIRECTS + 1):
            found = await self._step(location, url, headers, keep, on_length)
            if isinstance(found, bytes):
                return found
            if scheme_of(found) not in ("", "http", "https"):
                raise _final(location, f"it redirects to {redact(found)}, which is not HTTP")
            try:
                url = parse(found, url)
            except ValueError:
                raise _final(location, "it redirects to something that is not a URL") from None
            if url.origin() != first.origin():
                keep = False  # The right to keep a connection was for the first host.
                upgraded = url.raw_host == first.raw_host and (first.port, url.port) == (80, 443)
                headers = headers if upgraded else self._elsewhere
        raise _final(location, f"it redirects more than {MOST_REDIRECTS} times")

    async def _step(
        self,
        location: str,
        url: URL,
        headers: Mapping[str, str],
        keep: bool,
        on_length: Callable[[int], None],
    ) -> bytes | str:
        """The body, or where it redirects to."""
        proxy = self._sessions.proxy_for(url)
        session = self._sessions.get(keep=keep, proxied=proxy is not None)
        try:
            if proxy is not None:
                await self._sessions.check_behind_proxy(url)
            response = await session.get(url, headers=headers, proxy=proxy, allow_redirects=False)
            try:
                status = response.status
                if status == 200 or (200 < status < 300 and (status != 206 or self._ranged)):
                    return await self._body(location, response, on_length)
                if status in _REDIRECTS and (target := response.headers.get("Location")):
                    return target
                reason = f"HTTP {status} {response.reason or ''}".rstrip()
                if status in (408, 429) or status >= 500:
                    raise Transient(
                        reason, status, retry_after(response.headers.get("Retry-After"), time.time())
                    )
                raise _final(location, reason, status)
            finally:
                response.release()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            failure = _meaning(location, error)
        # Raised out here, because aiohttp's error shows the whole URL and must not become the context.
        raise failure

    async def _body(
        self, location: str, response: aiohttp.ClientResponse, on_length: Callable[[int], None]
    ) -> bytes:
        limit, content = self._limit, response.content
        pieces, size = [], 0
        if not content.is_eof():
            size = response.content_length or 0
            on_length(size)
        while limit is None or size <= limit:
            if content.at_eof():
                if error := content.exception():
                    raise error
                return b"".join(pieces)
            pieces.append(await content.readany())
            size = content.total_bytes
        raise too_large(redact(location), limit)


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
        return Transient("the body was cut short or could not be decoded")
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
        return Transient("the answer is not valid HTTP")
    if isinstance(error, ValueError):
        return _final(location, f"it cannot be requested ({type(error).__name__})")
    through = " to the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
    return Transient(
        f"the connection{through} failed ({getattr(cause, 'strerror', None) or type(cause).__name__})"
    )
