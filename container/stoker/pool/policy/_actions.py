"""Everything that the scheduler can ask the supervisor to do."""

from typing import Any

from msgspec import Struct

from stoker.common import Failure, LogEvent
from stoker.ipc import CheckKind, PreforkStage
from stoker.pool.policy._placement import Placement
from stoker.pool.policy._state import Job, Request, Worker


class StartTemplate(Struct):
    stage: PreforkStage


class DiscardTemplate(Struct):
    """Kill it. Nothing more that it says or suffers is reported to the scheduler."""

    overdue: str | None = None  # If given, log it as a failed start, with the template's stack.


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


class Run(Struct):
    worker: Worker
    job: Job


class Join(Struct):
    """Answer a worker that has free slots in its job, even if nobody joins."""

    worker: Worker
    job: Job
    latecomers: list[Request]


class Check(Struct):
    worker: Worker
    kind: CheckKind


class Flag(Struct):
    """Make `context.cancelled` true for one member of the worker's job."""

    worker: Worker
    index: int
    is_requeued: bool = False  # It still has a caller, and will run in another job.


class Interrupt(Struct):
    worker: Worker
    job: Job
    insist_at: float  # Until then the job may run on, if interrupting it would cost the worker.


class Retire(Struct):
    """Ask a worker that has no job to exit, and see that it does."""

    worker: Worker


class Kill(Struct):
    """Log where the worker is and why it must go, and kill its process tree."""

    worker: Worker
    event: LogEvent
    fields: dict[str, Any]


class Deliver(Struct):
    worker: Worker
    request: Request
    part: Any  # As it came in Replied.


class Fail(Struct):
    """End a request with an error. Only a worker can end one any other way."""

    request: Request
    failure: Failure


class Note(Struct):
    event: LogEvent
    fields: dict[str, Any]


class Stop(Struct):
    exit_status: int


Action = (
    StartTemplate | DiscardTemplate | Fork | Run | Join | Check | Flag | Interrupt | Retire | Kill
    | Deliver | Fail | Note | Stop | Proceed | Drop | FlagStandby
)  # fmt: skip
