"""The health of a multi-model server: whether it can load a model. No one model counts."""

from collections.abc import Mapping, Sequence

import gevent

from stoker._logs import Log
from stoker.common import LogEvent, Settings, StartError
from stoker.ipc.parent import AsyncResult
from stoker.machine import Machine
from stoker.pool import DRAINING, Health, HealthState, RootTemplate, place_workers

_STARTING = Health(HealthState.STARTING, "torch is being imported.")
_SERVING = Health(HealthState.SERVING, "Models can be loaded.")
_RECOVERING = Health(HealthState.RECOVERING, "The root template is being replaced.")


class StoreHealth:
    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        machine: Machine,
        log: Log,
        was_ready: bool,
    ) -> None:
        self.health = _RECOVERING if was_ready else _STARTING
        self.exit_status = AsyncResult()
        self._settings, self._machine = settings, machine
        self._exit_timer: gevent.Greenlet | None = None
        self.root = RootTemplate(log, environ, settings.load_timeout_s, self._assess)
        machine.gpus.on_lost.append(lambda *lost: gevent.spawn(self._assess))

    def stop(self, lives: Sequence[gevent.Greenlet]) -> None:
        def finish() -> None:
            gevent.joinall(lives)
            self.root.stop()
            self.exit_status.set(0)

        self._set(DRAINING)
        gevent.spawn(finish)

    def _assess(self) -> None:
        trouble = self._device_trouble() or self.root.failed_starts.trouble
        if self.health is DRAINING:
            return
        if self.health is _STARTING and (trouble or self.root.failed_starts.count):
            if trouble:
                self.root.reporter.note(LogEvent.START_FAILED, message=trouble)
            self.exit_status.set(1)
        elif trouble:
            self._set(Health(HealthState.DEAD, trouble))
        elif self.root.is_ready.is_set():
            self._set(_SERVING)
        elif self.health.is_ok:
            self._set(_RECOVERING)

    def _device_trouble(self) -> str | None:
        try:
            is_on_cpu = self._settings.device == "cpu"
            place_workers(self._settings, [] if is_on_cpu else self._machine.usable_gpus())
        except StartError as error:
            return str(error)
        return None

    def _set(self, health: Health) -> None:
        previous, self.health = self.health, health
        if health.state is previous.state or (health.is_ok and previous.is_ok):
            return
        is_dead = health.state is HealthState.DEAD
        fields = {"state": health.state, "previous": previous.state, "message": health.reason}
        self.root.reporter.note(
            LogEvent.HEALTH_CHANGED, level="error" if is_dead else None, **fields
        )
        if self._exit_timer:
            self._exit_timer.kill(block=False)
        if is_dead:
            limit_s = self._settings.exit_after_s
            self._exit_timer = gevent.spawn_later(limit_s, self.exit_status.set, 1)
