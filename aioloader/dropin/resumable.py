"""A fetcher that tells the dataset's position with each batch, and can start from one."""

from dataclasses import replace

from aioloader.dropin.batches import BatchRequest, BatchResult
from aioloader.dropin.fetcher import Fetcher
from aioloader.dropin.positions import DatasetPosition, is_due
from aioloader.executors.generators import GLOBALS, GeneratorStates, changed_since, restore
from aioloader.order.fingerprint import Fingerprint
from aioloader.sources.iterable.resume import is_stateful, load_own_state, open_iterator, own_state


class ResumableFetcher(Fetcher):
    """In a worker, the global generators are part of the position. In the user's process they are not ours."""

    worker = 0
    seeded: GeneratorStates | None = None  # a worker's global generators, as it began
    start: DatasetPosition | None = None  # for its first epoch
    epoch: int | None = None
    position = DatasetPosition(0)

    def _draws(self) -> GeneratorStates:
        return {} if self.seeded is None else changed_since(self.seeded)

    def begin(self, epoch: int) -> None:
        """Begins an epoch, from `start` if that is in it, or after `start` if that is in an earlier one."""
        options, start, self.start, self.epoch = self._options, self.start, None, epoch
        if not options.iterable:
            if start is not None:
                restore(GLOBALS, start.draws)
                load_own_state(options.dataset, start.state)
            return
        if start is not None:
            self._replay(start)
            if start.epoch == epoch:
                ended_at = self._read if self._iterator is None else None
                start.check_replay(self._fingerprint, ended_at)
                return
        self._opening = self._draws()
        self._open(DatasetPosition(epoch, self._opening))
        # A generator has not started, so the dataset's state may still be that of its last epoch.
        if is_stateful(self._iterator):
            self._take_states()

    def _open(self, position: DatasetPosition) -> None:
        iterate = aiter if self._options.is_async else iter
        self._iterator = open_iterator(self._options.dataset, iterate, position.state, position.iterator_state)
        self.position, self._read, self._fingerprint = position, position.read, Fingerprint()

    def _replay(self, start: DatasetPosition) -> None:
        # An iterator may have shuffled as it was made, with a state that tells only how far it has come since.
        self._opening = start.opening if start.iterator_state else start.draws
        restore(GLOBALS, self._opening)
        self._open(replace(start, made=start.since))
        if start.iterator_state:
            restore(GLOBALS, start.draws)
        for _ in range(start.made - start.since):
            self._advance(BatchRequest(0, max(0, start.epoch), [None] * self._options.batch_size, self.worker))

    def _take_states(self) -> None:
        if found := self.position.with_states(self._options.dataset, self._iterator):
            self.position = replace(found, draws=self._draws(), opening=self._opening if found.iterator_state else {})

    def load(self, request: BatchRequest) -> BatchResult:
        if request.epoch != self.epoch:
            self.begin(request.epoch)
        if self._options.iterable:
            return self._advance(request)
        result = self.fetch(request, request.number)
        if self.seeded is not None:
            result.position = DatasetPosition(request.epoch, self._draws(), own_state(self._options.dataset))
        return result

    def _advance(self, request: BatchRequest) -> BatchResult:
        before, due = self.position, self._fingerprint.due
        # A request's number depends on when other workers ended, so it cannot key the draws.
        result = self.fetch(request, self.worker << 32 | before.made)
        grew = self._fingerprint.due != due and not before.has_state
        fingerprint = self._fingerprint.dump(self._read) if grew else before.fingerprint
        self.position = replace(before, made=before.made + 1, reached=self._read, fingerprint=fingerprint)
        # Once it has ended, a dataset's state may be that of its next epoch.
        stateful = before.has_state or is_stateful(self._options.dataset) or is_stateful(self._iterator)
        if stateful and self._iterator is not None and is_due(self.position.made, self._options.snapshot_every):
            self._take_states()
        result.position = self.position
        return result
