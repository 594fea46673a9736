"""Which store serves which scheme."""

from pkgutil import resolve_name

from aioloader.executors.thread_group import ThreadGroup
from aioloader.storage.addresses import first_link, scheme_of
from aioloader.storage.buckets.config import BUCKETS
from aioloader.storage.cache import Cache
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import BlockingCalls, Store

HTTP = ("http", "https")
HUB = "hf"
ZIP = "zip"
LOCAL = ("", "file")
# Imported at first use: aiohttp takes a fifth of a second, which worker processes and local data need not pay.
STORES = {
    **dict.fromkeys(HTTP, "aioloader.storage.http.store:HttpStore"),
    **dict.fromkeys(BUCKETS, "aioloader.storage.buckets.store:BucketStore"),
    HUB: "aioloader.storage.hub:HubStore",
    ZIP: "aioloader.storage.zip:ZipStore",
}
_ANY_OTHER = "aioloader.storage.filesystems:FsspecStore"
_SPARE_THREADS = 64


def goes_to_fsspec(location: str) -> bool:
    while scheme_of(location) == ZIP:
        if not (location := first_link(location)[1]):
            return True  # Its archive is in the options, as fsspec's `fo`.
    return scheme_of(location) == HUB or scheme_of(location) not in (*LOCAL, *STORES)


class Stores:
    """One stage's stores, threads and cache. A store is made at first use, on the loop that it then belongs to."""

    def __init__(self, settings: FetchSettings, thread_group: ThreadGroup, connections: int) -> None:
        self.settings = settings
        self.connections = connections
        self.cache = None if settings.cache is None else Cache(settings.cache, settings.cache_size)
        # A lookup or a read that has timed out keeps its thread, and must not make others wait for one.
        self.blocking = BlockingCalls(thread_group, 2 * connections + _SPARE_THREADS)
        self._made: dict[str, Store] = {}

    def of(self, scheme: str) -> Store:
        name = STORES.get(scheme, _ANY_OTHER)
        if name not in self._made:
            self._made[name] = resolve_name(name)(self.settings, self.blocking, self.connections)
            self._made[name].store_of = self.of
        return self._made[name]

    async def close(self) -> None:
        for store in [*self._made.values()]:
            await store.close()
        self.blocking.close()
