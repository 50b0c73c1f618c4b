"""One registered version of a model, and the pool that the registry runs for it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

import gevent

from stoker._logs import LabelledLog
from stoker.common import Failure, Settings, shown_url
from stoker.front.models import Entry, Registry
from stoker.model import Model
from stoker.pool import DRAINING, Health, HealthState, Pool
from stoker.torchserve import Order

_LOADING = Health(HealthState.STARTING, "The model is loading.")
_NO_WORKERS = Health(HealthState.DEAD, "It has been scaled to no workers.")
_GAVE_UP = "Its workers kept failing to start."
_FIRST_RETRY_S, _LONGEST_RETRY_S = 5.0, 300.0
_POLL_S = 0.02
_serials = count(1)


class Version:
    """A pool's size is fixed. So scaling starts another, which takes over once it can serve."""

    def __init__(
        self,
        order: Order,
        model: Model,
        settings: Settings,
        folder: Path,
        registry: Registry,
        log: LabelledLog,
        on_change: Callable[[], None],
    ) -> None:
        self.order, self.model, self.settings, self.folder = order, model, settings, folder
        self.failure: Failure | None = None  # Why it has no pool, though it should.
        self.is_expected = order.is_at_startup  # Or it has served. Then it counts for /ping.
        self.change: gevent.Greenlet = gevent.spawn(lambda: None)  # The last that was asked for.
        self._registry, self._log, self._on_change = registry, log, on_change
        self._entry: Entry | None = None
        self._coming: Entry | None = None
        self._retry_s = _FIRST_RETRY_S

    @property
    def pool(self) -> Pool | None:
        return self._entry.pool if self._entry and self._entry.state == "loaded" else None

    @property
    def health(self) -> Health:
        if (pool := self.pool) and pool.health.state is not HealthState.DRAINING:
            return pool.health
        if not self.order.workers:
            return _NO_WORKERS
        if self._registry.health is DRAINING:
            return DRAINING
        if self.failure or self._entry:  # A pool that has given up may still be closing.
            return Health(HealthState.DEAD, self.failure.message if self.failure else _GAVE_UP)
        return _LOADING

    def scale(self, workers: int) -> gevent.Greenlet:
        """The result's value is None, or a Failure. Changes take turns."""
        self.order.workers = workers
        if not workers and self._coming and self._coming.pool:
            self._coming.pool.stop(0)  # Its load may never end.
        self.change = gevent.spawn(self._converge, self.change)
        return self.change

    def _converge(self, earlier: gevent.Greenlet) -> Failure | None:
        earlier.join()
        wanted, present = self.order.workers or 0, self.pool.capacity if self.pool else 0
        if wanted == present:
            return None
        failure = self._replace(wanted)
        if failure and failure.code == "out_of_memory" and wanted < present:
            self._replace(0)  # Both pools do not fit. Calls wait for the smaller.
            failure = self._replace(wanted)
        if self.change is not gevent.getcurrent():
            return failure  # A later change has the last word, and may be what stopped this one.
        if failure and not self.pool:
            self._note_failure(failure)
        elif failure:
            self.order.workers = self.order.max_workers = present
        self._on_change()
        return failure

    def _replace(self, workers: int) -> Failure | None:
        try:
            entry = self._load(workers) if workers else None
        except Failure as failure:
            return failure
        if entry and self.pool:  # The callers of a full pool must not meet one that is still small.
            _await_every_worker(entry)
            if entry.state != "loaded":
                return Failure("load_failed", "Its workers stopped as soon as they had started.")
        earlier = self._entry if self.pool else None
        self._entry, self.failure, self._retry_s = entry, None, _FIRST_RETRY_S
        if entry:
            self.is_expected = True
            gevent.spawn(self._watch, entry)
        if earlier:
            self._registry.unload(earlier.name)
        elif entry:
            _await_every_worker(entry)
        return None

    def _load(self, workers: int) -> Entry:
        name = f"{self.model.name}/{self.model.version}#{next(_serials)}"
        prepared = self.model, replace(self.settings, workers=workers)
        url = shown_url(self.order.url)
        entry = self._coming = Entry(name, url, self.folder, self._log, False, prepared)
        try:
            self._registry.load_prepared(entry)
        finally:
            self._coming = None
        return entry

    def _watch(self, entry: Entry) -> None:
        entry.life.join()
        if self._entry is entry and self._registry.health is not DRAINING:
            self._note_failure(Failure("unavailable", _GAVE_UP))
            self._on_change()

    def _note_failure(self, failure: Failure) -> None:
        def retry() -> None:
            if self.failure is failure and self.order.workers:
                self.scale(self.order.workers)

        self.failure = failure if self.order.workers else None
        if self.is_expected:
            gevent.spawn_later(self._retry_s, retry)
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)


def _await_every_worker(entry: Entry) -> None:
    """Or until one fails to start."""
    while (pool := entry.pool) and entry.state == "loaded" and not pool.reporter.last_failed_start:
        ready = [worker for worker in pool.status().workers if worker.state != "loading"]
        if len(ready) >= pool.capacity or not pool.health.is_ok:
            return
        gevent.sleep(_POLL_S)
