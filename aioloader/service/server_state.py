"""What a server's connections share. It lives on the server's loop."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from aioloader.errors import LoaderError
from aioloader.service.jobs import Patience, SharedJob
from aioloader.service.served_loader import ServedLoader
from aioloader.service.session import Session

_MOST_STRANGERS = 64


@dataclass(frozen=True)
class ServerLimits:
    clients: int
    memory: int
    hello: float = 5.0
    patience: Patience = field(default_factory=Patience)


class ServerState:
    def __init__(
        self, supply: Callable[[int], ServedLoader], limits: ServerLimits, token: bytes | None, *, live: bool
    ) -> None:
        self.supply = supply
        self.limits = limits
        self.token = token
        self.draining = False
        self.counts: Counter[str] = Counter()
        self.clients: dict[str, Session] = {}
        self.jobs: dict[str, SharedJob] = {}
        self._live = live
        self._sessions: dict[Session, None] = {}
        self._idle_since: dict[str, float] = {}
        self._retiring: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._sweeper = self._loop.call_soon(self._sweep)

    def arrived(self, session: Session) -> None:
        """Silent strangers must not keep a real client out, so the oldest makes way."""
        self._sessions[session] = None
        if len(self._sessions) - len(self.clients) > _MOST_STRANGERS:
            oldest = next(each for each in self._sessions if self.clients.get(each.client or "") is not each)
            oldest.refuse("full", "too many connections are waiting to say hello")
            oldest.abort()
            del self._sessions[oldest]

    def admit(self, session: Session, client: str) -> bool:
        if former := self.clients.pop(client, None):  # It has noticed the drop before we have.
            former.end(for_good=False)
            former.abort()
        if sum(not each.closing for each in self.clients.values()) >= self.limits.clients:
            session.refuse("full", f"it has its limit of {self.limits.clients} clients (--max-clients)")
            return False
        self.clients[client] = session
        return True

    def departed(self, session: Session) -> None:
        self._sessions.pop(session, None)
        if session.client is not None and self.clients.get(session.client) is session:
            del self.clients[session.client]

    def job(self, name: str | None, seed: int) -> SharedJob | None:
        """A live source can be read only once, so all its clients are one job."""
        name = "" if self._live else name
        if name is None:
            return None
        if name not in self.jobs:
            if len(self.jobs) >= self.limits.clients:
                if not self._idle_since:
                    raise LoaderError(f"the server has its limit of {self.limits.clients} jobs (--max-clients)")
                self._forget(next(iter(self._idle_since)))
            self.jobs[name] = SharedJob(
                name, partial(self.supply, seed), self.retire, self.limits.patience, self.limits.memory, live=self._live
            )
        self._idle_since.pop(name, None)
        return self.jobs[name]

    def retire(self, supply: ServedLoader) -> None:
        self._retiring.add(task := self._loop.create_task(supply.aclose()))
        task.add_done_callback(self._retiring.discard)

    async def close(self, drain: float) -> None:
        """Epochs that are running get `drain` seconds to end."""
        self.draining, deadline = True, self._loop.time() + drain
        while any(session.busy for session in self._sessions) and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        self._sweeper.cancel()
        sessions = list(self._sessions)
        for session in sessions:
            session.end(for_good=False)
            session.close()
        for name in list(self.jobs):
            self._forget(name)
        await asyncio.gather(*(session.lost for session in sessions), *self._retiring)

    def _forget(self, name: str) -> None:
        self._idle_since.pop(name, None)
        self.jobs.pop(name).close()

    def _sweep(self) -> None:
        now, patience = self._loop.time(), self.limits.patience.job
        for name, job in list(self.jobs.items()):
            if job.is_idle and not self._live and now - self._idle_since.setdefault(name, now) >= patience:
                self._forget(name)
        self._sweeper = self._loop.call_later(min(1.0, patience / 4), self._sweep)
