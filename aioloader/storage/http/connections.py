"""The connections behind `fetch`: name lookup, proxies and the address guard."""

import asyncio
import socket
import time
import urllib.request
from contextlib import suppress
from functools import lru_cache
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection
from yarl import URL

from aioloader.storage.addresses import is_public
from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.http.exchange import Route
from aioloader.storage.http.failures import NotPublic
from aioloader.storage.http.pool import KEEP_ALIVE, ConnectionPool
from aioloader.storage.settings import FetchSettings

_MOST_ROUTES = 1024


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
        self._pool: ConnectionPool[Connection] = ConnectionPool(most)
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
