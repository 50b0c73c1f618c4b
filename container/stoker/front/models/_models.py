"""What routes ask of a server's models, and the answer for a server that has one."""

from collections.abc import Iterable
from typing import Protocol

from stoker._logs import Log
from stoker._restart_state import RestartState
from stoker.common import Failure, Settings, Status
from stoker.ipc.parent import AsyncResult
from stoker.machine import Machine
from stoker.model import Model
from stoker.pool import Health, Pool


class Models(Protocol):
    exit_status: AsyncResult  # Set when they have all stopped: 1 if the server gave up.

    @property
    def health(self) -> Health: ...

    def status(self) -> Status: ...

    def pools(self) -> Iterable[Pool]: ...

    def names(self) -> list[str]: ...

    def health_of(self, name: str, version: str | None = None) -> Health: ...

    def find(self, name: str, version: str | None = None) -> Pool:
        """The pool of a model that is loaded. Raises a Failure for any other."""

    def find_or_load(self, name: str | None, version: str | None, deadline_at: float) -> Pool:
        """The pool for a call. `name` is None if the call names no model."""

    def note_out_of_memory(self, pool: Pool, failure: Failure) -> None: ...

    def stop(self, drain_s: float) -> None: ...


class OneModel:
    def __init__(
        self, settings: Settings, model: Model, machine: Machine, log: Log, restart: RestartState
    ) -> None:
        self._pool = Pool(settings, model, machine, log, was_ready=bool(restart.get("was_ready")))
        self._pool.has_started.rawlink(lambda _: restart.set("was_ready", True))
        self._pool.start()
        self.exit_status = self._pool.exit_status

    @property
    def health(self) -> Health:
        return self._pool.health

    def status(self) -> Status:
        return self._pool.status()

    def pools(self) -> Iterable[Pool]:
        return [self._pool]

    def names(self) -> list[str]:
        return [self._pool.model.name]

    def health_of(self, name: str, version: str | None = None) -> Health:
        return self.find(name, version).health

    def find(self, name: str, version: str | None = None) -> Pool:
        model = self._pool.model
        # AWS's image called every model `model`, whatever its manifest said.
        if name not in (model.name, model.alias, "model") or not has_version(model, version):
            asked = name if version is None else f"{name}/{version}"
            message = f"There is no model {asked[:200]}. This is {model.name}/{model.version}."
            raise Failure("not_found", message)
        return self._pool

    def find_or_load(self, name: str | None, version: str | None, deadline_at: float) -> Pool:
        return self._pool if name is None else self.find(name, version)

    def note_out_of_memory(self, pool: Pool, failure: Failure) -> None:
        """There is no other model that could make room."""

    def stop(self, drain_s: float) -> None:
        self._pool.stop(drain_s)


def has_version(model: Model, version: str | None) -> bool:
    """Triton's clients write 1 for 1.0."""
    return version in (None, "all", model.version, model.version.removesuffix(".0"))
