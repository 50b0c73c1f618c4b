"""Everything that the scheduler can ask the supervisor to do."""

from dataclasses import dataclass
from typing import Any

from stoker._errors import Failure
from stoker._logs import Level
from stoker.ipc._wire import CheckKind, PreforkStage
from stoker.pool.policy._state import Job, Request, Worker


@dataclass(slots=True)
class StartTemplate:
    stage: PreforkStage


@dataclass(slots=True)
class DiscardTemplate:
    """Kill it. Nothing more that it says or suffers is reported to the scheduler."""

    overdue: str | None = None  # If given, log it as a failed start, with the template's stack.


@dataclass(slots=True)
class Fork:
    worker: Worker


@dataclass(slots=True)
class Run:
    worker: Worker
    job: Job


@dataclass(slots=True)
class Join:
    """Answer a worker that has room in its job, even if nobody joins."""

    worker: Worker
    job: Job
    latecomers: list[Request]


@dataclass(slots=True)
class Check:
    worker: Worker
    kind: CheckKind


@dataclass(slots=True)
class Flag:
    """Make `context.cancelled` true for one member of the worker's job."""

    worker: Worker
    index: int
    is_requeued: bool = False  # It still has a caller, and will run in another job.


@dataclass(slots=True)
class Interrupt:
    worker: Worker
    job: Job
    insist_at: float  # Until then the job may run on, if interrupting it would cost the worker.


@dataclass(slots=True)
class Retire:
    """Ask a worker that has no job to exit, and see that it does."""

    worker: Worker


@dataclass(slots=True)
class Kill:
    """Log where the worker is and why it must go, and kill its process tree."""

    worker: Worker
    event: str
    message: str
    request_id: str | None = None


@dataclass(slots=True)
class Fail:
    """End a request with an error. Only a worker can end one any other way."""

    request: Request
    failure: Failure


@dataclass(slots=True)
class Note:
    level: Level
    event: str
    worker: Worker | None
    fields: dict[str, Any]


@dataclass(slots=True)
class Stop:
    exit_status: int


Action = (
    StartTemplate | DiscardTemplate | Fork | Run | Join | Check | Flag | Interrupt | Retire | Kill
    | Fail | Note | Stop
)  # fmt: skip
