"""HTTP connections: their pool, name lookup, proxies, the address guard, and which failures may pass.

They use aiohttp's connector and parser. Its `ClientSession` and its pool are left out: for a small body they take most
of the time, and all of it under the GIL.
"""

import asyncio
import base64
import math
import re
import socket
import ssl
import time
import urllib.request
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from time import monotonic
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from aioloader.storage.addresses import is_public
from aioloader.storage.client import LONGEST_RETRY_AFTER
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import NETWORK_PIECE, BlockingCalls, Transient, final, status_error

KEEP_ALIVE = 15.0
FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError)
CUT_SHORT = "the body was cut short or could not be decoded"
_QUOTA_FIELD = re.compile(r";\s*([rt])\s*=\s*(\d{1,9})\b")
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)
_new_parser = partial(
    ResponseHandler.set_response_params,
    read_until_eof=True,
    auto_decompress=False,
    max_field_size=1 << 16,
    read_bufsize=NETWORK_PIECE,
)
_MOST_ROUTES = 1024


class ConnectionPool:
    """Idle connections never take the number of open ones past `most`. The one that has been idle longest goes first.

    aiohttp's own pool bounds only the connections in use, and thousands of hosts would each leave an idle one.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._in_use = 0
        self._by_route: dict[Hashable, list[Connection]] = {}  # oldest first
        self._idle: OrderedDict[Connection, tuple[Hashable, float]] = OrderedDict()

    def take(self, route: Hashable) -> Connection | None:
        """The route's latest idle connection, or None and room for a new one. Either way, `give` must follow."""
        self._in_use += 1
        if route in self._by_route:
            return self._remove(route, -1)
        self._trim()
        return None

    def give(self, route: Hashable, connection: Connection | None, now: float) -> None:
        """None, if there is no connection that can be used again."""
        self._in_use -= 1
        if connection is not None:
            self._by_route.setdefault(route, []).append(connection)
            self._idle[connection] = (route, now)
            self._trim()

    def expire(self, now: float) -> float | None:
        """Closes those that have been idle too long. Returns the seconds until the next has, if there is one."""
        while self._idle:
            route, since = next(iter(self._idle.values()))
            if (left := since + KEEP_ALIVE - now) > 0:
                return left
            self._remove(route, 0).close()
        return None

    def close(self) -> None:
        self._most = 0
        self._trim()

    def _trim(self) -> None:
        while self._in_use + len(self._idle) > self._most and self._idle:
            route, _ = next(iter(self._idle.values()))
            self._remove(route, 0).close()

    def _remove(self, route: Hashable, at: int) -> Connection:
        own = self._by_route[route]
        del self._idle[connection := own.pop(at)]
        if not own:
            del self._by_route[route]
        return connection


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


def retry_after(header: str | None, now: float) -> float | None:
    """The seconds that a Retry-After header asks for. `now` is Unix time."""
    if not header:
        return None
    try:
        delay = float(header)
    except ValueError:
        try:
            date = parsedate_to_datetime(header)
        except ValueError:
            return None
        delay = (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp() - now
    return None if math.isnan(delay) else max(0.0, delay)


def rate_limit_reset(header: str | None) -> float | None:
    """The seconds until every quota that a RateLimit header, such as `"api";r=0;t=55`, says is used up begins anew."""
    quotas = [dict(_QUOTA_FIELD.findall(quota)) for quota in (header or "").split(",")]
    waits = [float(quota["t"]) for quota in quotas if "t" in quota and quota.get("r") == "0"]
    if not waits:
        return None
    # It gives whole seconds, which may be rounded down.
    return max(waits) + (max(waits) < LONGEST_RETRY_AFTER)


def translated(location: str, error: Exception, not_public: str = "") -> Exception:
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


class Response:
    """Release it afterwards. Its connection is used again only if the whole body has arrived."""

    __slots__ = ("_connection", "_route", "body", "head")

    def __init__(self, head: RawResponseMessage, body: aiohttp.StreamReader, route: "Route", connection: Connection):
        self.head = head
        self.body = body
        self._route = route
        self._connection: Connection | None = connection

    def release(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            # A parser is dear to make. It is kept after a small plain body, which cannot have paused it.
            plain = not self.head.chunked and 0 < self.body.total_bytes < NETWORK_PIECE
            self._route.release(connection, keep_parser=plain)

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end. What arrived before a failure is still given."""
        try:
            return await self.body.readany()
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            # aiohttp gives no bytes while it holds an error, so the error is put aside for one read.
            self.body.set_exception(None)  # type: ignore[arg-type]
            rest = self.body.read_nowait()
            self.body.set_exception(error)
        if rest:
            return rest
        raise Transient(CUT_SHORT)


def _basic(header: str, url: URL) -> str:
    if url.raw_user is None and url.raw_password is None:
        return ""
    login = f"{url.user or ''}:{url.password or ''}"
    return f"{header}: Basic {base64.b64encode(login.encode()).decode()}\r\n"


class Route:
    """The way to one origin, worked out once."""

    def __init__(self, url: URL, proxy: URL | None, connector: aiohttp.BaseConnector, pool: ConnectionPool) -> None:
        self.proxied = proxy is not None
        self.addresses: set[str] = set()  # of the origin: those that were dialled, or looked up if a proxy dials
        origin = url.origin()
        self._connector = connector
        self._pool = pool
        self._request = aiohttp.ClientRequest("GET", origin, loop=asyncio.get_running_loop(), proxy=proxy)
        self._host = f"Host: {self._request.headers['Host']}\r\n"
        self._login = _basic("Authorization", url)
        # HTTPS goes through a tunnel; plain HTTP is addressed to the proxy itself.
        relayed = proxy is not None and url.scheme == "http"
        self._prefix = str(origin) if relayed else ""
        self._proxy_login = _basic("Proxy-Authorization", proxy) if proxy is not None and relayed else ""
        self._headers: str | None = None  # the latest that were given
        self._ending = ""  # what follows the path, with those

    def release(self, connection: Connection | None, *, keep_parser: bool = False) -> None:
        if connection is not None and ((protocol := connection.protocol) is None or protocol.should_close):
            connection.close()
            connection = None
        elif connection is not None and protocol is not None and not keep_parser:
            _new_parser(protocol)
        self._pool.give(self, connection, monotonic())

    async def ask(self, method: str, path: str, headers: str) -> Response:
        if headers != self._headers:
            given = f"\n{headers.lower()}"
            host = "" if "\nhost:" in given else self._host
            login = "" if "\nauthorization:" in given else self._login
            self._headers, self._ending = headers, f" HTTP/1.1\r\n{host}{login}{self._proxy_login}{headers}\r\n"
        request = f"{method} {self._prefix}{path}{self._ending}".encode()
        while True:
            connection = kept = self._pool.take(self)
            try:
                connection = kept or await self._connector.connect(self._request, [], _NO_TIMEOUT)
                protocol = connection.protocol
                assert protocol is not None
                transport = protocol.transport
                if transport is None or transport.is_closing() or (kept and protocol.should_close):
                    raise aiohttp.ServerDisconnectedError
                if not (kept or self.proxied) and (peer := transport.get_extra_info("peername")):
                    self.addresses.add(peer[0])
                if not kept or method == "HEAD":
                    _new_parser(protocol, skip_payload=method == "HEAD")
                transport.write(request)
                head, body = await protocol.read()
                while 100 <= head.code < 200 and head.code != 101:
                    head, body = await protocol.read()
                return Response(head, body, self, connection)
            except BaseException as error:
                if connection is not None:
                    connection.close()
                self.release(None)
                # A server may close an idle connection at any moment, which is no failure of this request.
                if not (kept and isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)):
                    raise


class Resolver(AbstractResolver):
    """Looks names up in threads of our own: the loop's has four, which a few dead name servers would fill."""

    def __init__(self, settings: FetchSettings, blocking: BlockingCalls, public_only: bool) -> None:
        self._custom = settings.resolver
        self._blocking = blocking
        self._public_only = public_only

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[ResolveResult]:
        addresses = await self._blocking.run(lambda: self._look_up(host), f"looking up {host}")
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "the name has no address")
        if self._public_only and not all(map(is_public, addresses)):
            raise NotPublic
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        families = [socket.AF_INET6 if ":" in address else socket.AF_INET for address in addresses]
        return [
            ResolveResult(hostname=host, host=address, port=port, family=family, proto=0, flags=flags)
            for address, family in zip(addresses, families, strict=True)
        ]

    def _look_up(self, host: str) -> list[str]:
        if self._custom is not None:
            return list(self._custom(host))
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    async def close(self) -> None:
        pass


class Connections:
    def __init__(self, settings: FetchSettings, blocking: BlockingCalls, most: int) -> None:
        self._settings = settings
        self._blocking = blocking
        self._connectors: dict[bool, aiohttp.TCPConnector] = {}
        self.route = lru_cache(_MOST_ROUTES)(self._new_route)
        self._pool = ConnectionPool(most)
        self._sweeper: asyncio.TimerHandle | None = None
        self._proxies = urllib.request.getproxies() if settings.proxy is None else {"all": settings.proxy}
        self._from_system = settings.proxy is None and not urllib.request.getproxies_environment()

    def _new_route(self, url: URL, guarded: bool) -> Route:
        if self._sweeper is None:
            self._sweep()
        proxy = self._proxy_for(url)
        return Route(url, proxy, self._connector(guarded=guarded and proxy is None), self._pool)

    def _proxy_for(self, url: URL) -> URL | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not proxy or self._is_excepted(url):
            return None
        return URL(proxy if "://" in proxy else f"http://{proxy}")

    def _is_excepted(self, url: URL) -> bool:
        address = f"{url.raw_host}:{url.port}"
        if self._from_system:  # macOS matches its patterns against the whole text, so a port would hide the host.
            return any(map(urllib.request.proxy_bypass, (url.raw_host or "", address)))
        return bool(urllib.request.proxy_bypass_environment(address, self._proxies))  # type: ignore[attr-defined]

    async def are_public(self, route: Route, url: URL) -> list[bool]:
        """For each known address of the origin. Behind a proxy, this machine may know none."""
        host = url.raw_host or ""
        if route.proxied and (":" in host or host.replace(".", "").isdecimal()):
            return [is_public(host)]
        if route.proxied and not route.addresses:
            with suppress(socket.gaierror):
                found = await Resolver(self._settings, self._blocking, public_only=False).resolve(host)
                route.addresses.update(each["host"] for each in found)
        return list(map(is_public, route.addresses))

    def _connector(self, *, guarded: bool) -> aiohttp.TCPConnector:
        if guarded not in self._connectors:
            self._connectors[guarded] = aiohttp.TCPConnector(
                limit=0,
                ssl=self._settings.ssl,
                resolver=Resolver(self._settings, self._blocking, guarded),
                ttl_dns_cache=60,
                socket_factory=self._guarded_socket if guarded else None,
                force_close=True,
            )
        return self._connectors[guarded]

    def _sweep(self) -> None:
        left = self._pool.expire(time.monotonic())
        self._sweeper = asyncio.get_running_loop().call_later(max(1.0, left or KEEP_ALIVE), self._sweep)

    def _guarded_socket(self, target: Any) -> socket.socket:
        """Judges the very address that is about to be dialled, however it was written or found."""
        family, kind, protocol, _, address = target
        if not is_public(address[0]):
            raise NotPublic
        return socket.socket(family, kind, protocol)

    async def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
        self._pool.close()
        for connector in self._connectors.values():
            await connector.close()
