"""A store's models, each with a pool of its own, from its load to its unload."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

import gevent
from msgspec import structs

from stoker._logs import LabelledLog, Log
from stoker.common import (
    MB,
    Failure,
    LogEvent,
    ModelStatus,
    QueueStatus,
    SessionsStatus,
    Settings,
    Status,
    TemplateStatus,
    to_ms,
)
from stoker.front.models import _admission
from stoker.front.models._entry import Entry
from stoker.front.models._memory_budget import MemoryBudget
from stoker.front.models._models import has_version
from stoker.front.models._store_health import StoreHealth
from stoker.machine import Machine, in_a_thread
from stoker.model import (
    Model,
    find_in_store,
    path_in_store,
    prepare_model,
    refuse_outside_links,
    weights_bytes,
)
from stoker.pool import Health, HealthState, Pool, Sharing
from stoker.system import proportional_bytes

_POLL_S = 0.01
_ROOT_WAIT_S = 10.0  # While the root template is being replaced. Then a template imports torch.
_EVENTS_KEPT = 20


class Registry:
    def __init__(
        self,
        store: Model,
        settings_for: Callable[[Mapping[str, tuple[str, str]]], Settings],
        machine: Machine,
        log: Log,
        scratch: Path,
        spare_descriptors: int,
        was_ready: bool,
    ) -> None:
        self._store = Path(store.folder)
        self._settings_for, self._settings = settings_for, settings_for({})
        self._machine = machine
        self._log = log
        self._folders = (scratch / f"model-{number}" for number in count(1))
        self._budget = MemoryBudget(machine, spare_descriptors)
        self._entries: dict[str, Entry] = {}
        self._too_large: set[Path] = set()  # They did not fit even with every other unloaded.
        self._server = StoreHealth(self._settings, store.environ, machine, log, was_ready)
        self.has_started, self.exit_status = self._server.root.is_ready, self._server.exit_status

    # What any route may ask.

    @property
    def health(self) -> Health:
        return self._server.health

    def pools(self) -> Iterable[Pool]:
        return [entry.pool for entry in self._entries.values() if entry.pool]

    def names(self) -> list[str]:
        return [entry.name for entry in self.loaded()]

    def health_of(self, name: str, version: str | None = None) -> Health:
        return self.find(name, version).health

    def find(self, name: str, version: str | None = None) -> Pool:
        entry = self.entry(name)
        assert entry.pool
        if not has_version(entry.pool.model, version):
            raise Failure("not_found", f"{name} has only the version {entry.pool.model.version}.")
        entry.used_at = time.monotonic()
        return entry.pool

    def find_or_load(self, name: str | None, version: str | None, deadline_at: float) -> Pool:
        """Play the platform's part."""
        if not name:
            message = "This server has many models. Name one, as TargetModel or in the path."
            raise Failure("bad_input", message)
        if (entry := self._entries.get(name)) and entry.state == "loaded":
            return self.find(name, version)
        late = Failure("model_loading", f"{name[:200]} is still loading. Call it again.")
        with gevent.Timeout(max(0.0, deadline_at - time.monotonic()), late):
            while not (entry := self._entries.get(name)) or entry.state != "loaded":
                if not entry:
                    path = find_in_store(self._store, name)
                    if twin := self._loaded_on_demand(path):  # It was named in another way.
                        name = twin.name
                        continue
                    entry = self._begin(self._entry_for(name, str(path), path, is_on_demand=True))
                self._await_turn(entry)
        return self.find(name, version)

    def note_out_of_memory(self, pool: Pool, failure: Failure) -> None:
        """As the platform would, make room for the caller's next try."""
        if failure.details.get("wanted_mb") and self._would_make_room(failure, pool):
            gevent.spawn(self._evict_one, but=pool)

    def stop(self, drain_s: float) -> None:
        for pool in self.pools():
            pool.stop(drain_s)
        self._server.stop([entry.life for entry in self._entries.values() if entry.pool])

    def status(self) -> Status:
        statuses = {name: e.pool.status() for name, e in self._entries.items() if e.pool}
        queues = [each.queue for each in statuses.values()]
        sessions = [structs.astuple(each.sessions) for each in statuses.values()]
        root = self._server.root
        events = [*root.reporter.recent_events, *(e for s in statuses.values() for e in s.events)]
        return Status(
            pid=os.getpid(),
            state=self.health.state,
            reason=self.health.reason,
            model=ModelStatus(folder=str(self._store)),
            template=TemplateStatus(root.process.pid, "torch" if root.is_ready.is_set() else None),
            workers=tuple(
                structs.replace(worker, model=name)
                for name, status in statuses.items()
                for worker in status.workers
            ),
            standbys=tuple(each for status in statuses.values() for each in status.standbys),
            queue=QueueStatus(*map(sum, zip(*map(structs.astuple, queues), strict=True))),
            sessions=SessionsStatus(*map(sum, zip(*sessions, strict=True))),
            gpus=self._machine.gpus.status(),
            events=tuple(sorted(events, key=lambda event: event["time"])[-_EVENTS_KEPT:]),
            models=tuple(e.status(statuses.get(name)) for name, e in self._entries.items()),
        )

    # What the platform may ask.

    def entry(self, name: str) -> Entry:
        entry = self._entries.get(name)
        if not entry or entry.state != "loaded":
            raise Failure("not_found", f"The model {name[:200]} is not loaded.")
        return entry

    def loaded(self) -> list[Entry]:
        return [entry for _, entry in sorted(self._entries.items()) if entry.state == "loaded"]

    def load(self, name: str, url: str) -> None:
        """Returns once the model can serve."""
        path = path_in_store(self._store, url)
        while earlier := self._entries.get(name):
            if earlier.state == "loaded":
                raise Failure("already_loaded", f"The model {name} is already loaded.")
            self._await_turn(earlier)
        self._await_turn(self._begin(self._entry_for(name, url, path, is_on_demand=False)))

    def load_prepared(self, entry: Entry) -> None:
        """Returns once the model can serve."""
        while self.health.state is HealthState.STARTING:
            gevent.sleep(_POLL_S)
        self._await_turn(self._begin(entry))

    def unload(self, name: str, reason: str = "asked") -> None:
        """Returns once its memory is free. Calls that have begun are answered first."""
        if (entry := self._entries.get(name)) and entry.state == "loading":
            entry.loaded.wait()
        if entry and entry.state == "unloading":
            entry.life.join()
        entry = self.entry(name)
        pool, entry.state, entry.unloaded_because = entry.pool, "unloading", reason
        assert pool
        # Apart, so that it goes on if whoever asked stops waiting.
        gevent.spawn(pool.stop_after_callers)
        entry.life.join()

    # A model's life.

    def _entry_for(self, name: str, url: str, path: Path, *, is_on_demand: bool) -> Entry:
        return Entry(name, url, path, LabelledLog(self._log, model=name), is_on_demand)

    def _begin(self, entry: Entry) -> Entry:
        if refusal := self.health.refusal():
            raise refusal
        self._entries[entry.name], entry.life = entry, gevent.spawn(self._live, entry)
        return entry

    def _loaded_on_demand(self, path: Path) -> Entry | None:
        return next((e for e in self._entries.values() if e.is_on_demand and e.path == path), None)

    def _await_turn(self, entry: Entry) -> None:
        """Wait for its load, whose failure is raised, or for its unload."""
        entry.waiters += 1
        try:
            if entry.state != "loading":
                entry.life.join()
            elif failure := entry.loaded.get():
                raise Failure(failure.code, failure.message, {"model": entry.name})
        finally:
            entry.waiters -= 1

    def _live(self, entry: Entry) -> None:
        folder, started_at = next(self._folders), time.monotonic()
        failure = self._try_loading(entry, folder)
        if not failure:
            assert entry.pool
            entry.state, entry.used_at = "loaded", time.monotonic()
            load_ms = to_ms(entry.used_at - started_at)
            entry.log.emit(LogEvent.MODEL_LOADED, url=entry.url, load_ms=load_ms)
            entry.loaded.set(None)
            self._share_memory()
            has_died = entry.pool.exit_status.get() != 0
            entry.state, reason = "unloading", "dead" if has_died else entry.unloaded_because
            self._close(entry)
        in_a_thread(shutil.rmtree, folder, True)
        del self._entries[entry.name]
        if failure:
            entry.log.emit(LogEvent.MODEL_UNLOADED, reason="load_failed", message=failure.message)
            entry.loaded.set(failure)
        else:
            entry.log.emit(LogEvent.MODEL_UNLOADED, "error" if has_died else None, reason=reason)
        self._share_memory()

    def _try_loading(self, entry: Entry, folder: Path) -> Failure | None:
        try:
            (folder / "tmp").mkdir(parents=True)
            model, settings = entry.prepared or self._prepare(entry, folder)
            settings = _as_one_of_many(settings)
            size_bytes = in_a_thread(weights_bytes, Path(model.folder))
            # Its fixed names must not meet another model's. Compiled kernels are named by content.
            compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(folder.parent / "compiled")
            own = {"TMPDIR": str(folder / "tmp"), "TORCHINDUCTOR_CACHE_DIR": compiled}
            model = replace(model, environ={**own, **model.environ})
            has_evicted = False
            while failure := self._start(entry, model, settings, size_bytes):
                if entry.prepared and failure.code == "out_of_memory" and self._await_other_loads():
                    continue  # Nobody else will try again for it.
                may_evict = entry.is_on_demand and entry.path not in self._too_large
                if not (
                    may_evict and self._would_make_room(failure, None) and self._make_room(entry)
                ):
                    if has_evicted and failure.code == "out_of_memory":
                        self._too_large.add(entry.path)
                    return failure
                has_evicted = True
            self._too_large.discard(entry.path)
        except Exception as error:  # One model's files must never end the front.
            entry.promised = None
            return as_load_failure(error)
        return None

    def _prepare(self, entry: Entry, folder: Path) -> tuple[Model, Settings]:
        in_a_thread(refuse_outside_links, self._store, entry.path)
        model = prepare_model(str(entry.path), folder, entry.log, self._settings, in_a_thread)
        return replace(model, name=entry.name), self._settings_for(model.settings)

    def _start(
        self, entry: Entry, model: Model, settings: Settings, size_bytes: int
    ) -> Failure | None:
        self._server.root.is_ready.wait(_ROOT_WAIT_S)
        if failure := self.health.refusal() or self._budget.admit(
            entry, settings, size_bytes, self._entries.values()
        ):
            return failure
        sharing = Sharing(self._server.root, entry.placements)
        pool = entry.pool = Pool(settings, model, self._machine, entry.log, sharing=sharing)
        pool.start()
        gevent.wait([pool.has_started, pool.exit_status], count=1)
        entry.promised = None
        if pool.has_started.is_set():
            return None
        self._close(entry)
        return _admission.load_failure(pool.reporter.last_failed_start)

    def _close(self, entry: Entry) -> None:
        assert entry.pool
        entry.pool.close()
        entry.pool, entry.placements = None, []

    # Memory.

    def _would_make_room(self, failure: Failure, pool: Pool | None) -> bool:
        others = [
            e.pool
            for e in self._entries.values()
            if e.pool and e.pool is not pool and e.is_on_demand
        ]
        held_bytes = sum(proportional_bytes(pid) for each in others for pid in each.pids())
        gpu_mb = max((gpu.total_mb or 0 for gpu in self._machine.gpus.status()), default=0)
        host_bytes = self._machine.cgroup.free_bytes() + held_bytes
        return _admission.would_make_room(failure, host_bytes, int(gpu_mb * MB))

    def _await_other_loads(self) -> bool:
        """What is promised to a load is more than the model will keep. False if there is none."""
        loads = [entry for entry in self._entries.values() if entry.promised]
        while loads and all(entry.promised for entry in loads):
            gevent.sleep(_POLL_S)
        return bool(loads)

    def _make_room(self, entry: Entry) -> bool:
        """False if no model can be expected to give any."""
        while not self._evict_one():
            others = [e for e in self._entries.values() if e is not entry and e.pool]
            if not any(each.is_on_demand or each.state != "loaded" for each in others):
                return False
            gevent.sleep(_POLL_S)
            if any(not each.pool for each in others):
                return True
        return True

    def _evict_one(self, but: Pool | None = None) -> bool:
        idle = [
            entry
            for entry in self.loaded()
            if entry.is_on_demand and entry.pool and entry.pool is not but
            if not (entry.pool.is_in_use or entry.waiters)
        ]
        if idle:
            self.unload(min(idle, key=lambda entry: entry.used_at).name, "evicted")
        return bool(idle)

    def _share_memory(self) -> None:
        free_bytes = self._machine.cgroup.free_bytes()
        for pool in self.pools():
            pool.note_free_memory(free_bytes)


def as_load_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    is_short = getattr(error, "errno", None) in (errno.ENOSPC, errno.EMFILE, errno.ENOMEM)
    return Failure("out_of_memory" if is_short else "load_failed", str(error) or repr(error))


def _as_one_of_many(settings: Settings) -> Settings:
    standby = "off" if settings.standby == "auto" else settings.standby
    return replace(settings, workers=settings.workers or 1, standby=standby)
