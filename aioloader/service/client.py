"""`connect`: a source whose items come from a server."""

import ssl as tls
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, NoReturn

from aioloader import checks
from aioloader.engine.context import Context, WatchedSignal
from aioloader.engine.source import Source
from aioloader.engine.stage import Length, PlannedStage, Traits
from aioloader.engine.stream import Chunk, End, Message, Notice, SampleCounts, Skip, Stream
from aioloader.engine.wrappers import holes_in, undelivered
from aioloader.errors import FormatError, LoaderError, StateError, log
from aioloader.executors.portals import running_loop
from aioloader.executors.thread_group import OwnThread
from aioloader.order.cursors import Positions
from aioloader.order.identity import Identity
from aioloader.order.permutation import Fold, digest
from aioloader.pipeline import Pipeline
from aioloader.service import protocol
from aioloader.service.auth import given_token
from aioloader.service.connection import Address, ClientConnection, ServerTarget, served_length
from aioloader.service.protocol import Frame, ProtocolError, frame
from aioloader.storage.reach import Reach

_RESTARTS = (
    "the server has a mix with weights, which would leave out the same samples each time under repeat(), mix() or "
    "sliding() on the client. Write those on the server, or pass until='first' or until='last' to its mix()"
)


def connect(
    address: str,
    *,
    job: str | None = None,
    share: str | None = None,
    token: str | None = None,
    ssl: tls.SSLContext | None = None,
    timeout: float | None = 30.0,
    name: str | None = None,
) -> Pipeline[Any]:
    """What `aioloader serve` produces, for the loader's seed and epoch.

    `address` looks like tcp://host:7700, tls://host:7700 or unix:///path. Clients with one `job` split each epoch.
    Clients or jobs with one `share` and one seed get the same batches, which the server makes once.
    `token` defaults to AIOLOADER_TOKEN, or else to the one that a server of this user's has made. `ssl` replaces the
    default TLS settings. `timeout` is the seconds for which a server may be out of reach. `name` is the stage's name
    in errors and in `stats()`.
    """
    parsed = Address.parse(address)
    for option, value in (("job", job), ("share", share)):
        if value is not None and not (isinstance(value, str) and 0 < len(value) <= 256):
            raise ValueError(f"{option} must be a name of up to 256 characters, or None, not {value!r:.40}")
    context = ssl or (tls.create_default_context() if parsed.tls else None)
    target = ServerTarget(parsed, job, share, given_token(token), context, checks.seconds("timeout", timeout))
    return Pipeline((Connect(name=name or "connect", target=target),))


@dataclass(frozen=True, kw_only=True)
class Connect(Source):
    target: ServerTarget
    ask_length: Callable[[], int | None] | None = field(default=None, repr=False, compare=False)

    traits: ClassVar[Traits] = Traits(makes_batches=True)
    untrusted: ClassVar[bool] = True

    def measured(self) -> "Connect":
        """The server is asked only if the length is needed, which most epochs never do."""
        return self if self.target.job else replace(self, ask_length=cache(partial(served_length, self.target)))

    def length(self, upstream: Length) -> Length:
        # The engine's loop must not block. It asks only whether a mix's source is endless, which a server never says.
        on_engine = isinstance(threading.current_thread(), OwnThread) and running_loop() is not None
        return None if self.ask_length is None or on_engine else self.ask_length()

    def why_no_length(self) -> str:
        return "a job's batches go to whoever asks first" if self.target.job else "the served pipeline has none"

    def reach(self, identity: Identity) -> Reach:
        return Reach()

    def show(self) -> str:
        return f"{self.name}({self.target.address.shown})"

    def in_worker(self) -> NoReturn:
        raise ValueError(
            "a connection cannot move to a worker process: pass workers=0 here, and workers= to the Server"
        )

    def prepare_to_shard(self) -> None:
        raise ValueError(
            "shard() does not apply here: the clients of a server split an epoch by naming one job, connect(job=...)"
        )

    def split(self, fold: Fold) -> NoReturn:
        raise ValueError("split() does not apply to a server's batches: split the pipeline that it serves")

    def signature(self) -> str:
        return f"a server as its source, {'without' if self.target.job is None else 'in'} a job"

    def renewed(self, planned: PlannedStage, saved: Any) -> Any:
        """The server goes on from a state if it is asked for the epoch after that state's."""
        dump = _ReceivedDump(*saved)
        return list(dump._replace(epoch=dump.next_epoch))

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        dump = _ReceivedDump(*saved or ())
        return undelivered(_Receiving(self, planned, context, dump), holes_in(dump.finished))


class _ReceivedDump(NamedTuple):
    finished: Sequence[int] | None = None  # a ledger's dump
    state: Any = None  # the server's, at the ledger's low end
    skips_below: int = 0  # the batches before this one have had their skips reported
    run: str | None = None  # in a job, whose position is the server's, this is all
    epoch: int = 0  # the server's, counted from that of the draws, which stays put while a served mix goes on
    next_epoch: int = 0  # the one after that of `state`


class _ReportedSkips(Positions):
    """The cursor of skips, which may overtake the batch that they came with. A key is that batch's number."""

    def __init__(self, below: int) -> None:
        self.below = below

    def settle(self, keys: Sequence[int]) -> None:
        self.below = keys[0] + 1


class _Ending(Positions):
    """The cursor of an epoch's end, whose state is past what the server dropped after the last batch."""

    def __init__(self, received: "_Received") -> None:
        self._received = received

    def settle(self, keys: Sequence[Any]) -> None:
        self._received.states.extend(keys)
        self._received.ended = True
        self._received.settle(())


class _Received(Positions):
    """A key is a batch's number."""

    def __init__(self, saved: _ReceivedDump) -> None:
        super().__init__(saved.finished)
        self._state, self.epoch, self._next_epoch = saved.state, saved.epoch, saved.next_epoch
        self.skips = _ReportedSkips(saved.skips_below)
        self.states: deque[tuple[int, Any]] = deque()
        self.run = self._resumed = saved.run
        self.ended, self._had_skips = False, bool(saved.skips_below)

    def settle(self, keys: Sequence[int]) -> None:
        self.ledger.add(keys)
        while self.states and self.states[0][0] < self.ledger.low:
            self._state, self._next_epoch = self.states.popleft()[1], self.epoch + 1

    def dump(self) -> Any:
        finished = self.ledger.dump()
        # The skips that came with an epoch's end have the number of the next epoch's first batch.
        skips_below = self.ledger.low if self.ended and not self.states else self.skips.below
        if self._state or self._had_skips or (self.states and (finished or skips_below)):
            return [finished, self._state, skips_below, None, self.epoch, self._next_epoch]
        return list(_ReceivedDump(run=self.run)) if self.run and (finished or self._resumed) else None


class _Receiving:
    def __init__(self, stage: Connect, planned: PlannedStage, context: Context, saved: _ReceivedDump) -> None:
        self.cursor = _Received(saved)
        self._context = context
        self._target = stage.target
        self._meter = meter = context.meters.stage(planned.key, stage.name, "connect")
        self._state = saved.state  # after the latest batch that was received
        self._received = self._taken = self._credit = self.cursor.ledger.low
        self._run: str | None = None  # names the epoch of a job
        self._ready: deque[Message] = deque()
        self._nbytes = 0
        waiting = f"waiting for the server {stage.target.address.shown}, whose own log names a stage that is stuck"
        self._arrived = WatchedSignal(context.watchdog, lambda: (waiting, ""))
        self._sample_counts: dict[str, SampleCounts] = {}
        self._whole = self._begun = self._closed = self._failed = self._continues = False
        self._done: list[int] = []
        # A stage that holds batches back until the end would wait for a server that waits for those very batches.
        self._early = not planned.passed_on

        def count_retry() -> None:
            meter.retries += 1

        self._connection = context.engine.resource(
            (planned.key, "connection"), lambda: ClientConnection(stage.target, context.buffers, count_retry)
        )

    async def pull(self, want: int) -> Message:
        if not self._ready or self._context.reads_ahead:
            self._grant(self._taken + want + self._context.reads_ahead)
        while not self._ready:
            await self._arrived.wait()
        message = self._ready[0] if isinstance(self._ready[0], End) else self._ready.popleft()
        if isinstance(message, Chunk):
            self._taken += 1
            self._nbytes -= message.size
            self._context.budget.report(self, self._nbytes)
            if self._early:
                self._acknowledge([self._taken])
        return message

    def close(self) -> None:
        self._context.budget.report(self, 0)
        if self._early:
            self._finish()
        else:  # Batches may still be waiting for the consumer, and stay this client's until it has left.
            self._context.on_stop.append(self._finish)

    def _finish(self) -> None:
        if self._begun and not self._closed:
            self._done = self._done if self._early else self.cursor.ledger.dump() or []
            whole = self._whole and (not self._run or self._done == [self._received])
            self._connection.finish(whole=whole, in_job=bool(self._run and self._done) and not self._failed)
        self._closed = True

    def request(self, kind: str) -> Frame:
        message = frame(kind, credit=self._credit, done=self._done, waited=self._context.meters.consumer_wait)
        if kind == "start":
            seed, epoch, passes = self._context.draws
            epoch = digest(epoch, passes) % 2**62 if passes else epoch + self.cursor.epoch
            message.fields.update(seed=seed, epoch=epoch, received=self._received, state=self._state, early=self._early)
        return message

    def receive(self, message: Frame) -> None:
        if message.kind == "started":
            self._check_share(message.get("seeds", int | None))
            self._started(message.get("run", str | None))
            if message.fields.get("continues"):
                self._continues = not self._context.draws.passes and self._context.keep_places()
                if not (self._continues or message.fields.get("endless")):
                    self.fail(ValueError(_RESTARTS))
            return
        try:
            if self._received >= self.cursor.skips.below:
                self._ready.extend(self._skip(*skip) for skip in message.fields.get("skips", ()))
            if message.kind == "batch":
                self._batch(message)
            elif message.kind == "error":
                error = protocol.build_error(message.fields["error"])
                error.add_note(f"aioloader: this came from the server {self._target.address.shown}")
                self.fail(error)
            else:
                self._end(message)
        except (FormatError, LookupError, TypeError, ValueError) as error:
            raise ProtocolError(f"a {message.kind!r:.40} message cannot be read: {error}") from error
        self._arrived.wake()

    def fail(self, error: Exception) -> None:
        self._failed = True
        self._ready.append(End(error))
        self._arrived.wake()

    def _grant(self, credit: int) -> None:
        grew, self._credit = credit > self._credit, max(credit, self._credit)
        if not self._begun:
            self._begun = True
            self._connection.begin(self)
        elif grew and not self._whole:
            self._connection.tell("credit")

    def _check_share(self, seeds: int | None) -> None:
        if self._target.share is not None and seeds not in (0, 1) and not self._meter.warned:
            self._meter.warned = True
            why = "its clients have different seeds, and each seed has its own" if seeds else "the server is too old"
            log.warning("the batches of share %r are made more than once, because %s", self._target.share, why)

    def _started(self, run: str | None) -> None:
        if self._run not in (None, run) and self._received:
            problem = "has restarted, or has forgotten this job, so going on would repeat the epoch's batches"
            self.fail(LoaderError(f"{self._target.address.shown} {problem}"))
        elif self._run is None and self.cursor.run not in (None, run):
            problem = (
                "the state is from the middle of a job's epoch, which the server no longer has, so resuming would "
                "repeat its batches. To start that epoch again, call set_epoch() in place of load_state_dict()"
            )
            return self.fail(StateError(problem))
        elif run is not None and self._run is None and not self._early:
            self._context.on_ask.append(self._consumer_asks)
        self._run = run
        self.cursor.run = self._target.job and run

    def _consumer_asks(self) -> None:
        """From any thread. The consumer has finished its step on everything that is settled."""
        if (done := self.cursor.ledger.dump()) and done != self._done:
            self._context.engine.post(self._acknowledge, done)

    def _acknowledge(self, done: list[int]) -> None:
        if self._run is not None and done != self._done and not self._closed:
            self._done = done
            self._connection.tell("credit")

    def _batch(self, message: Frame) -> None:
        value, number = protocol.unpack(message.fields["value"], message.buffers), self._received
        self._received += 1
        if (state := message.fields.get("state")) is not None:
            self._state = state
            self.cursor.states.append((number, state))
        self._meter.count += 1
        self._nbytes += message.nbytes
        self._context.budget.report(self, self._nbytes)
        self._ready.append(Chunk([value], [number], [number], message.nbytes))

    def _skip(self, sample: Any, stage: str, index: int, seen: int, error: dict[str, Any]) -> Notice:
        counts = self._sample_counts.setdefault(stage, SampleCounts())
        counts.seen = max(seen, counts.seen + 2)  # The server judges streaks; here no two skips are neighbours.
        skip = Skip(sample, stage, protocol.build_error(error), index=index)
        return Notice(self.cursor.skips, [self._received], skip, self._meter, counts, counts.seen)

    def _end(self, message: Frame) -> None:
        if message.kind != "end":
            raise ValueError("a server sends no such message")
        if count := message.fields.get("unacknowledged"):
            log.warning("other clients of the job are slow: they still hold %d batches of the epoch that ends", count)
        elif self._run is not None and not self._received:
            log.warning(
                "the other clients of job %r have had all of this epoch. A new run needs a new name", self._target.job
            )
        if self._continues:
            self._ready.append(Notice(_Ending(self.cursor), [(self._received - 1, message.get("state", dict))]))
        self._whole = True
        self._ready.append(End())
