"""Which HTTP statuses and connection errors are worth another try, and how each is told to the user."""

import socket
import ssl
import time

import aiohttp
from aiohttp.http import HttpProcessingError, RawResponseMessage

from aioloader.storage.retries import rate_limit_reset, retry_after
from aioloader.storage.store import Transient, final, status_error

FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError)
CUT_SHORT = "the body was cut short or could not be decoded"


class NotPublic(OSError):
    """The guard has refused an address."""

    def __str__(self) -> str:
        return "it is not at a public address"


def check_status(location: str, head: RawResponseMessage, *, ranged: bool) -> None:
    status = head.code
    if not 200 <= status < 300 or (status == 206 and not ranged):
        reason = f"HTTP {status} {head.reason}".rstrip()
        raise status_error(location, reason, status, asked_pause(head))


def asked_pause(head: RawResponseMessage) -> float | None:
    pause = retry_after(head.headers.get("Retry-After"), time.time())
    return rate_limit_reset(head.headers.get("RateLimit")) if pause is None and head.code == 429 else pause


def meaning(location: str, error: Exception, not_public: str = "") -> Exception:
    """`not_public` is the reason, if the guard has refused the address."""
    cause: BaseException = error
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
    if isinstance(cause, NotPublic) or str(NotPublic()) in str(cause):
        return final(location, not_public)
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
