"""One model whose code is being edited: each edit gets a pool, which takes over when ready."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import gevent
from msgspec import structs

from stoker._logs import Event, LabelledLog, Log
from stoker.common import Level, LogEvent, Settings, StartError, Status, to_ms
from stoker.front.models._code import CodeCopy, is_watched, read_code
from stoker.front.models._models import OneModel
from stoker.ipc.parent import AsyncResult
from stoker.machine import Machine, in_a_thread
from stoker.model import Model, prepare_model
from stoker.pool import Health, HealthState, Pool

_QUIET_MS = 200  # An editor saves in several steps.


class ReloadingModel(OneModel):
    def __init__(
        self,
        settings_for: Callable[[Mapping[str, tuple[str, str]]], Settings],
        model: Model,
        machine: Machine,
        log: Log,
        scratch: Path,
    ) -> None:
        self.exit_status = AsyncResult()
        self._settings_for, self._machine, self._log = settings_for, machine, log
        self._folders = (scratch / f"reload-{number}" for number in count(1))
        self._is_stopping = False
        self._folder = Path(model.folder)
        self._pools: dict[Pool, gevent.Greenlet] = {}  # Each with what tidies up after it.
        self._seen = self._loaded = read_code(self._folder)
        self._model = model
        self._pool = self._start(model)
        gevent.spawn(self._watch)

    @property
    def health(self) -> Health:
        if self._pool.exit_status.ready() and not self._is_stopping:
            cause = self._pool.reporter.last_failed_start.get("message", "")
            return Health(HealthState.DEAD, f"Waiting for an edit of a .py file. {cause}".strip())
        return self._pool.health

    def status(self) -> Status:
        return structs.replace(self._pool.status(), **self.health._asdict())

    def find_or_load(self, name: str | None, version: str | None, deadline_at: float) -> Pool:
        if self._pool.exit_status.ready() and (refusal := self.health.refusal()):
            raise refusal
        return super().find_or_load(name, version, deadline_at)

    def stop(self, drain_s: float) -> None:
        def finish() -> None:
            gevent.wait(list(self._pools.values()))
            self.exit_status.set(0)

        self._is_stopping = True
        for pool in list(self._pools):
            pool.stop(drain_s)
        gevent.spawn(finish)

    def _start(self, model: Model, on_end: Callable[[], None] = lambda: None) -> Pool:
        def live() -> None:
            pool.exit_status.wait()
            pool.close()
            on_end()
            del self._pools[pool]

        # Python takes a file for unchanged if it has the same size and second as its bytecode.
        model = replace(model, environ={**model.environ, "PYTHONDONTWRITEBYTECODE": "1"})
        log = _PoolLog(self._log, is_serving=lambda: self._pool is pool)
        pool: Pool = Pool(self._settings_for(model.settings), model, self._machine, log)
        gevent.spawn(pool.start)
        self._pools[pool] = gevent.spawn(live)
        return pool

    def _watch(self) -> None:
        import watchfiles

        edits = watchfiles.watch(
            self._folder,
            watch_filter=lambda change, path: is_watched(path),
            step=_QUIET_MS,
            ignore_permission_denied=True,
            # An edit may come before the watch, replace the whole folder, or be behind a link.
            yield_on_timeout=True,
            rust_timeout=2000,
        )
        try:
            while in_a_thread(next, edits, None) is not None and not self._is_stopping:
                if (code := in_a_thread(read_code, self._folder)) != self._seen:
                    self._seen = code
                    self._reload()
        except (OSError, RuntimeError) as error:
            self._log.emit(LogEvent.RELOAD_FAILED, message=f"Cannot watch for edits: {error}")

    def _reload(self) -> None:
        started_at, model = time.monotonic(), self._model
        try:
            if self._seen.others != self._loaded.others:
                (folder := next(self._folders)).mkdir(parents=True)
                settings = self._settings_for({})
                model = prepare_model(str(self._folder), folder, self._log, settings, in_a_thread)
            if not self._take_over(model):
                return
        except (StartError, OSError) as error:
            self._keep_earlier_code()
            hint = None if self._pool.exit_status.ready() else "The earlier code is still served."
            self._pool.reporter.note(LogEvent.RELOAD_FAILED, message=str(error), hint=hint)
            return
        self._model, self._loaded = model, self._seen
        self._pool.reporter.note(LogEvent.RELOADED, load_ms=to_ms(time.monotonic() - started_at))

    def _keep_earlier_code(self) -> None:
        """From a copy, since a new worker, or a late import, would read the broken edit."""
        if self._pool.has_started.is_set() and self._pool.model.folder == self._model.folder:
            with suppress(StartError, OSError):  # The workers that there are then go on.
                copy = in_a_thread(CodeCopy, self._loaded, self._folder, next(self._folders))
                self._take_over(replace(self._model, folder=str(copy.folder)), copy.hand_back)

    def _take_over(self, model: Model, on_end: Callable[[], None] = lambda: None) -> bool:
        """False if a stop or a later edit came first."""
        if self._is_stopping:
            return False
        pool = self._start(model, on_end)
        while not gevent.wait([pool.has_started, pool.exit_status], timeout=1, count=1):
            if in_a_thread(read_code, self._folder) != self._seen:  # This load may never end.
                pool.stop(0)
                return False
        if self._is_stopping:
            return False
        if not pool.has_started.is_set():
            raise StartError(pool.reporter.last_failed_start.get("message", "It was stopped."))
        earlier, self._pool = self._pool, pool
        gevent.spawn(earlier.stop_after_callers)
        return True


class _PoolLog(LabelledLog):
    """Only the pool that is serving speaks for the server's health."""

    def __init__(self, log: Log, is_serving: Callable[[], bool]) -> None:
        super().__init__(log)
        self._is_serving = is_serving

    def emit(self, event: LogEvent, level: Level | None = None, **fields: Any) -> Event:
        if event is LogEvent.HEALTH_CHANGED and not self._is_serving():
            return {}
        return super().emit(event, level, **fields)
