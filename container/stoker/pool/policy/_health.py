"""Health, computed from the very state that the scheduler dispatches on. No I/O."""

from enum import StrEnum
from typing import NamedTuple

from stoker.common import Failure
from stoker.pool.policy._fleet import Fleet
from stoker.pool.policy._state import ABLE_TO_SERVE, WorkerState


class HealthState(StrEnum):
    STARTING = "starting"
    SERVING = "serving"
    RECOVERING = "recovering"
    DEAD = "dead"
    DRAINING = "draining"


_OK = HealthState.SERVING, HealthState.RECOVERING


class Health(NamedTuple):
    state: HealthState
    reason: str

    @property
    def is_ok(self) -> bool:
        """Whether the server can serve, or is about to."""
        return self.state in _OK

    def refusal(self) -> Failure | None:
        return None if self.state in _OK else Failure("unavailable", self.reason)


STARTING = Health(HealthState.STARTING, "The model is loading.")
SERVING = Health(HealthState.SERVING, "A worker is idle, or busy within its deadline.")
RECOVERING = Health(HealthState.RECOVERING, "Workers are being interrupted or replaced.")
DRAINING = Health(HealthState.DRAINING, "The server is shutting down.")


def assess(fleet: Fleet, previous: Health) -> Health:
    if previous.state is HealthState.DRAINING:
        return previous
    if any(w.state in ABLE_TO_SERVE and not (w.is_spare or w.fault) for w in fleet.workers):
        return SERVING
    if not fleet.was_ready:
        return STARTING
    # A worker that a caller had interrupted is no sign of trouble, whatever its siblings suffer.
    if any(worker.state is WorkerState.INTERRUPTED for worker in fleet.workers):
        return RECOVERING
    troubles = list(fleet.troubles())
    if troubles and all(troubles):
        return Health(HealthState.DEAD, str(troubles[0]))
    return previous if previous.state is HealthState.DEAD else RECOVERING
