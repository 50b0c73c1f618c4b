"""Everything that the scheduler can ask the supervisor to do."""

from typing import Any

from msgspec import Struct

from stoker.common import Failure, LogEvent
from stoker.ipc import CheckKind, PreforkStage, wire
from stoker.pool.policy._placement import Placement
from stoker.pool.policy._state import Request, Worker


class StartTemplate(Struct):
    stage: PreforkStage


class DiscardTemplate(Struct):
    """Kill it. Nothing more that it says or suffers is reported to the scheduler."""

    overdue: str | None = None  # If given, log it as a failed start, with the template's stack.


class ReserveTemplate(Struct):
    """Put it aside, alive, in case the next one cannot load the model."""


class EndReserve(Struct):
    is_restored: bool  # It becomes the template again. Otherwise it is discarded.


class Fork(Struct):
    worker: Worker
    placement: Placement
    is_standby: bool = False


class Proceed(Struct):
    """Have a standby finish its start."""

    worker: Worker


class Drop(Struct):
    """Kill a standby, which has nothing to lose."""

    worker: Worker


class FlagStandby(Struct):
    """Tell a worker whether a standby holds some of its GPU."""

    worker: Worker
    has_standby: bool


class Send(Struct):
    worker: Worker
    requests: list[Request]


class Check(Struct):
    worker: Worker
    kind: CheckKind


class Interrupt(Struct):
    worker: Worker
    insists: bool  # Even if the worker finds that its work must finish.


class Tell(Struct):
    """An order that does not change the worker's state."""

    worker: Worker
    order: wire.SaveSession | wire.DropSession


class Cancel(Struct):
    """Stop one of several requests that a worker is running."""

    worker: Worker
    request: Request
    insists: bool


class RemoveSessionFile(Struct):
    key: str


class Retire(Struct):
    """Ask a worker that has no request to exit, and see that it does, unless it lingers."""

    worker: Worker


class Hurry(Struct):
    """Stop a lingering worker from waiting for the handler's threads."""

    worker: Worker


class Kill(Struct):
    """Log where the worker is and why it must go, and kill its process tree."""

    worker: Worker
    event: LogEvent
    fields: dict[str, Any]


class Fail(Struct):
    """End a request with an error. If a worker has it, flag it there as cancelled."""

    request: Request
    failure: Failure


class Note(Struct):
    event: LogEvent
    fields: dict[str, Any]


class Stop(Struct):
    exit_status: int


Action = (
    StartTemplate | DiscardTemplate | ReserveTemplate | EndReserve | Fork | Send | Check | Interrupt
    | Retire | Hurry | Kill | Fail | Note | Stop | Proceed | Drop | FlagStandby | Tell | Cancel
    | RemoveSessionFile
)  # fmt: skip
