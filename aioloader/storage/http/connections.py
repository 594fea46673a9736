"""The connections behind `fetch`: name lookup, proxies and the address guard."""

import asyncio
import socket
import time
import urllib.request
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection
from yarl import URL

from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.http.exchange import Route
from aioloader.storage.http.pool import KEEP_ALIVE, Pool
from aioloader.storage.settings import FetchSettings

_MOST_ROUTES = 1024


class NotPublic(OSError):
    """`public_only` refused an address."""

    def __str__(self) -> str:
        return "it is not at a public address, and public_only=True"


class Resolver(AbstractResolver):
    """Looks names up in threads of our own: the loop's has four, which a few dead name servers would fill."""

    def __init__(self, settings: FetchSettings, blocking: BlockingCalls, allows: Callable[[str], bool] | None):
        self._custom = settings.resolver
        self._blocking = blocking
        self._allows = allows

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[ResolveResult]:
        addresses = await self._blocking.run(lambda: self._look_up(host), f"looking up {host}")
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "the name has no address")
        if self._allows is not None and not all(map(self._allows, addresses)):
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
    def __init__(
        self, settings: FetchSettings, blocking: BlockingCalls, allows: Callable[[str], bool] | None, most: int
    ) -> None:
        self._settings = settings
        self._blocking = blocking
        self._allows = allows
        self._connectors: dict[bool, aiohttp.TCPConnector] = {}
        self._routes: dict[tuple[str, str], Route] = {}
        self._pool: Pool[Connection] = Pool(most)
        self._sweeper: asyncio.TimerHandle | None = None
        self._proxies = urllib.request.getproxies() if settings.proxy is None else {"all": settings.proxy}
        self._from_system = settings.proxy is None and not urllib.request.getproxies_environment()

    def route(self, url: URL) -> Route:
        key = (url.scheme, url.raw_authority)
        if key not in self._routes:
            if len(self._routes) >= _MOST_ROUTES:
                del self._routes[next(iter(self._routes))]
            proxy = self._proxy_for(url)
            self._routes[key] = Route(url, proxy, self._connector(proxied=proxy is not None), self._pool)
            if self._sweeper is None:
                self._sweep()
        return self._routes[key]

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

    async def check_behind_proxy(self, url: URL) -> None:
        """The proxy connects, so the guard can only judge by our own lookup of the name."""
        host = url.raw_host or ""
        if self._allows is None or self._allows(host):
            return
        if ":" in host or host.replace(".", "").isdecimal():
            raise NotPublic
        await Resolver(self._settings, self._blocking, self._allows).resolve(host)

    def _connector(self, *, proxied: bool) -> aiohttp.TCPConnector:
        if proxied not in self._connectors:
            allows = None if proxied else self._allows
            self._connectors[proxied] = aiohttp.TCPConnector(
                limit=0,
                ssl=self._settings.ssl,
                resolver=Resolver(self._settings, self._blocking, allows),
                ttl_dns_cache=60,
                socket_factory=None if allows is None else self._guarded_socket,
                force_close=True,
            )
        return self._connectors[proxied]

    def _sweep(self) -> None:
        left = self._pool.expire(time.monotonic())
        self._sweeper = asyncio.get_running_loop().call_later(max(1.0, left or KEEP_ALIVE), self._sweep)

    def _guarded_socket(self, target: Any) -> socket.socket:
        """Judges the very address that is about to be dialled, however it was written or found."""
        family, kind, protocol, _, address = target
        if self._allows is not None and not self._allows(address[0]):
            raise NotPublic
        return socket.socket(family, kind, protocol)

    async def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
        self._pool.close()
        for connector in self._connectors.values():
            await connector.close()
