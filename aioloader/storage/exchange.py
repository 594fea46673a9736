"""Sending one request on aiohttp's connector, and getting its answer from aiohttp's parser.

`ClientSession` is left out: cookies, traces and its request and response objects take more than half of the
time for a small body, and all of it under the GIL. This file alone knows aiohttp's lower layer.
"""

import asyncio
import base64
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import RawResponseMessage
from yarl import URL

from aioloader.storage.store import NETWORK_PIECE

_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)
_LONGEST_HEADER = 1 << 16


class Answer(NamedTuple):
    """Release the connection afterwards. It goes back to the pool only if the whole body has arrived."""

    head: RawResponseMessage
    body: aiohttp.StreamReader
    connection: Connection


def unread(body: aiohttp.StreamReader) -> bytes:
    """What arrived before the connection broke. aiohttp's own reads raise without giving it."""
    rest = b"".join(body._buffer)
    body._buffer.clear()
    return rest


def header_lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {text}\r\n" for name, text in headers.items())


def _basic(header: str, url: URL) -> str:
    if url.raw_user is None and url.raw_password is None:
        return ""
    login = f"{url.user or ''}:{url.password or ''}"
    return f"{header}: Basic {base64.b64encode(login.encode()).decode()}\r\n"


class Route:
    """The way to one origin, worked out once."""

    def __init__(self, url: URL, proxy: URL | None) -> None:
        self.proxied = proxy is not None
        origin = url.origin()
        self.origin = str(origin)
        self.requests = 0
        self._request = aiohttp.ClientRequest("GET", origin, loop=asyncio.get_running_loop(), proxy=proxy)
        self._host = f"Host: {self._request.headers['Host']}\r\n"
        # HTTPS goes through a tunnel; plain HTTP is addressed to the proxy itself.
        relayed = proxy is not None and url.scheme == "http"
        self._prefix = str(origin) if relayed else ""
        self._proxy_login = _basic("Proxy-Authorization", proxy) if proxy is not None and relayed else ""
        self._used: WeakSet[object] = WeakSet()

    async def get(self, connector: aiohttp.BaseConnector, url: URL, headers: str, method: str = "GET") -> Answer:
        lowered = headers.lower()
        host = "" if "\nhost:" in f"\n{lowered}" else self._host
        login = _basic("Authorization", url) if "@" in url.raw_authority and "authorization:" not in lowered else ""
        text = f"{method} {self._prefix}{url.raw_path_qs} HTTP/1.1\r\n{host}{login}{self._proxy_login}{headers}\r\n"
        while True:
            connection = await connector.connect(self._request, [], _NO_TIMEOUT)
            protocol, transport = connection.protocol, connection.transport
            assert protocol is not None
            reused = protocol in self._used
            if not reused:
                self._used.add(protocol)
            try:
                if transport is None or transport.is_closing():
                    raise aiohttp.ServerDisconnectedError
                protocol.set_response_params(
                    read_until_eof=True,
                    auto_decompress=False,
                    max_field_size=_LONGEST_HEADER,
                    skip_payload=method == "HEAD",
                    read_bufsize=NETWORK_PIECE,
                )
                transport.write(text.encode())
                head, body = await protocol.read()
                while 100 <= head.code < 200 and head.code != 101:
                    head, body = await protocol.read()
                return Answer(head, body, connection)
            except BaseException as error:
                connection.close()
                # A server may close an idle connection at any moment, which is no failure of this request.
                if not (reused and isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)):
                    raise
