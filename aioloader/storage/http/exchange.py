"""Sending one request on a connection that aiohttp's connector made, and getting its response from aiohttp's parser.

`ClientSession` and the connector's pool are left out: for a small body they take most of the time, and all of it
under the GIL. This file alone knows aiohttp's lower layer.
"""

import asyncio
import base64
from functools import partial
from time import monotonic

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from aioloader.storage.http.failures import CUT_SHORT
from aioloader.storage.http.pool import ConnectionPool
from aioloader.storage.store import NETWORK_PIECE, Transient

_Pool = ConnectionPool[Connection]
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)
_new_parser = partial(
    ResponseHandler.set_response_params,
    read_until_eof=True,
    auto_decompress=False,
    max_field_size=1 << 16,
    read_bufsize=NETWORK_PIECE,
)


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

    def __init__(self, url: URL, proxy: URL | None, connector: aiohttp.BaseConnector, pool: _Pool) -> None:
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
