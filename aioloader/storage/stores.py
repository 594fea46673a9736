"""Which store serves which scheme."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from aioloader.storage import buckets
from aioloader.storage.addresses import is_public, scheme_of
from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.filesystems import FileSystems
from aioloader.storage.objects import Objects
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Store

if TYPE_CHECKING:
    from aioloader.storage.http.store import Web

HTTP = ("http", "https")
LOCAL = ("", "file")


def goes_to_fsspec(location: str) -> bool:
    return (scheme := scheme_of(location)) not in HTTP + LOCAL and scheme not in buckets.SCHEMES


class Stores:
    """Each is made at first use, on the loop that it then belongs to."""

    def __init__(
        self,
        settings: FetchSettings,
        blocking: BlockingCalls,
        connections: int,
        allows: Callable[[str], bool] = is_public,
    ) -> None:
        self._settings = settings
        self._blocking = blocking
        self._connections = connections
        self._allows = allows
        self._web: Web | None = None
        self._others: dict[type[Objects | FileSystems], Store] = {}

    @property
    def web(self) -> "Web":
        if self._web is None:
            # aiohttp takes a fifth of a second to import, which worker processes and local data need not pay.
            from aioloader.storage.http.store import Web

            self._web = Web(self._settings, self._blocking, self._connections, self._allows)
        return self._web

    def of(self, location: str) -> Store:
        scheme = scheme_of(location)
        if scheme in HTTP:
            return self.web
        kind = Objects if scheme in buckets.SCHEMES else FileSystems
        if kind not in self._others:
            self._others[kind] = kind(self._settings, self._blocking)
        return self._others[kind]

    async def close(self) -> None:
        for store in filter(None, [self._web, *self._others.values()]):
            await store.close()
