"""What the scheduler knows: requests, workers and devices. Times are monotonic."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import Any, NamedTuple, Protocol

from stoker.common import Failure, WorkerStatus, to_mb
from stoker.ipc import CheckKind, Fault, PreforkStage
from stoker.pool.policy._placement import Placement
from stoker.pool.policy._recycling import MemoryUsage

STREAM_LIMIT_S = 480.0


class WorkerState(StrEnum):
    LOADING = "loading"
    IDLE = "idle"
    BUSY = "busy"
    CHECKING = "checking"  # Running a health check, or cleaning up after a batch.
    INTERRUPTED = "interrupted"  # Nobody waits for its work, which is running on or being stopped.
    EXITING = "exiting"  # Until its whole process tree has gone: only then is its memory free.


_LOADING, _IDLE, _BUSY, _CHECKING, _INTERRUPTED, _EXITING = WorkerState
# Every change of state that a worker may make, besides the one to EXITING, which any may.
TRANSITIONS = {
    _LOADING: {_IDLE},
    _IDLE: {_BUSY, _CHECKING},
    _BUSY: {_CHECKING, _INTERRUPTED, _IDLE},
    _CHECKING: {_IDLE, _CHECKING},  # A check may show that a cleanup is due.
    _INTERRUPTED: {_BUSY, _CHECKING, _IDLE},
    _EXITING: set(),
}
ABLE_TO_SERVE = frozenset((_IDLE, _BUSY, _CHECKING))


class SessionCall(NamedTuple):
    """What a caller has said about a session."""

    id: str
    is_sequence: bool = False  # Its caller opens it, and may choose its id.
    opens: bool = False  # Afresh, if it is open.
    opens_if_unknown: bool = False
    closes: bool = False


@dataclass(slots=True, eq=False)
class Session:
    id: str
    key: str
    is_sequence: bool
    used_at: float
    worker: Worker | None = None  # The one that has it in memory.
    call: Request | None = None  # Its latest to be sent to a worker.
    has_begun: bool = False  # Its first call has been answered.
    # Until the handler asks for the dict, what it knows of a sequence is in its own variables.
    has_data: bool = False
    is_saved: bool = False  # Its file is as its last call left it.
    is_saving: bool = False
    is_leaving_memory: bool = False
    is_closing: bool = False
    save_error: str | None = None  # Since its last call.
    save_s: float = 0.0
    save_at: float = 0.0

    @property
    def is_in_use(self) -> bool:
        return bool(self.call and self.call.worker and self.call in self.call.worker.requests)

    @property
    def is_bound(self) -> bool:
        """Whether its next call cannot go to just any worker."""
        return self.is_in_use or not self.is_saved

    @property
    def can_be_saved(self) -> bool:
        return self.has_data and not (self.save_error or self.is_in_use)


@dataclass(slots=True, eq=False)
class Request:
    id: str
    arrived_at: float
    deadline_at: float
    deadline_s: float  # The longest that it may run, or that its stream may go without a chunk.
    body_bytes: int = 0
    queued_at: float = 0.0
    worker: Worker | None = None  # The one that it has been sent to.
    started_at: float | None = None  # Once the front has seen that it has begun.
    is_awaited: bool = True  # Until its caller has been given its end.
    is_streaming: bool = False
    paused_at: float = inf  # When its stream began to wait for its reader.
    was_requeued: bool = False
    is_suspect: bool = False  # It was in a batch that crashed, so it runs alone.
    was_read_whole: bool = False  # A stream whose caller left only after its last chunk.
    stop: Stop | None = None  # Once it is unwanted, where others run beside it.
    session_call: SessionCall | None = None
    session: Session | None = None  # The one that it names.
    opened_session: Session | None = None

    def shorten(self, limit_s: float) -> None:
        """A caller may shorten its deadline, but not lengthen it."""
        self.deadline_at = min(self.deadline_at, self.arrived_at + limit_s)
        self.deadline_s = min(self.deadline_s, limit_s)

    def timeout(self) -> Failure:
        limit = f"The deadline of {self.deadline_s:g} s passed"
        if self.is_streaming:
            message = f"{limit} between chunks, or the stream ran for over {STREAM_LIMIT_S:g} s."
            hint = "Yield chunks more often, or raise deadline_s."
        elif self.started_at is not None:
            message = f"{limit} while the handler was running."
            hint = "Speed up the line in `where`, or raise deadline_s on an asynchronous endpoint."
        else:
            limit_s = self.deadline_at - self.arrived_at
            message = f"The deadline of {limit_s:g} s passed before a worker was free."
            hint = "Add workers or instances, or send fewer requests at once."
        return Failure("deadline_exceeded", message, {"hint": hint})


@dataclass(slots=True)
class Stop:
    """How far the stopping of one request has got."""

    insist_at: float  # When even work that must finish is stopped. Infinite once that has passed.
    give_up_at: float
    looked_at: float


class Inboxes(Protocol):
    """What the scheduler must ask of a worker and be answered at once, as it is by the clock."""

    def began_at(self, request: Any) -> float | None:
        """For a request that has been sent to a worker."""

    def take_back(self, worker: Worker, requests: list[Any]) -> list[Any]:
        """Those of them that the worker has not begun, and now never will."""

    def has_unread(self, worker: Worker) -> bool:
        """Whether it has still to look at a request that it was sent."""

    def is_busy_for_a_caller(self, worker: Worker) -> bool:
        """Whether a request that is still wanted has the worker's event loop just now."""

    def must_finish(self, worker: Worker) -> bool:
        """Whether stopping its work would lose state or leave half a file."""


@dataclass(slots=True, eq=False)
class DeviceGroup:
    """The CPU or a set of GPUs, with the workers on it."""

    placement: Placement
    workers: list[Worker] = field(default_factory=list)
    failed_starts: FailedStarts = field(default_factory=lambda: FailedStarts())
    lost: str | None = None
    standby: Worker | None = None  # It is not among the workers.
    largest_peak_bytes: int = 0  # Of any batch that has fitted its GPUs.
    copy_bytes: int = 0  # The GPU memory that it takes to start a worker.
    outside_torch_bytes: int | None = None  # GPU memory that no worker's torch accounts for.
    # False while `outside_torch_bytes` may be an overestimate. A drop then only corrects it.
    is_level_exact: bool = False
    # Lower bounds on it, from which the peaks of these busy workers have still to be taken.
    open_readings: dict[frozenset[Worker], float] = field(default_factory=dict)

    # Their next reports may have been made before the level last had a process added to it.
    behind: set[Worker] = field(default_factory=set)

    def forget_gpu_readings(self) -> None:
        self.is_level_exact = False
        self.open_readings.clear()


@dataclass(slots=True, eq=False)
class Worker:
    id: int
    group: DeviceGroup
    stage: PreforkStage
    since: float
    limit_at: float  # When it has been in its state for too long.
    state: WorkerState = WorkerState.LOADING
    pid: int | None = None  # Once it has been forked.
    is_spare: bool = True  # Until it is given a place.
    is_standby: bool = False  # Then it is only ever LOADING, IDLE or EXITING.
    requests: dict[Request, None] = field(default_factory=dict)  # Sent and not ended, in order.
    progressed_at: float = 0.0  # When it last became busy, or ended a request.
    has_lost_a_caller: bool = False  # One of its requests may be cancelled.
    interrupt_at: float = inf
    insist_at: float = inf  # When even work that must finish is interrupted.
    batch_size: int = 1
    concurrency: int | None = None  # If its requests run side by side.
    # Such a worker takes no more requests while it has either of these.
    fault: Fault | None = None  # Why it is replaced once its requests have ended.
    needs_rest: bool = False  # Something can be judged only when it has none.
    sessions: dict[Session, None] = field(default_factory=dict)  # In memory, longest idle first.
    start_s: float = 0.0
    device_s: float = 0.0  # The part of its start that a standby would save.
    ready_at: float = inf
    worked_at: float = inf  # When it last ended a request.
    check_at: float = inf
    check: CheckKind | None = None  # The one that it is running. None after a batch.
    has_succeeded: bool = False
    has_succeeded_since_check: bool = False
    has_answered_a_caller: bool = False  # Not just finished work that nobody waited for.
    has_finished_a_long_call: bool = False
    worst_status: int = 0  # That its present batch has given a caller.
    failures: int = 0  # Batches in a row that failed.
    is_warm: bool = False  # It has warm-up samples.
    is_replacement: bool = False
    is_condemned: bool = False  # Its failures have cost its template.
    is_doubted: bool = False  # It keeps failing, but stays until its replacement has loaded.
    is_outdated: bool = False  # Its deferred load is no longer trusted.
    template_number: int = 0
    fork_s: float | None = None
    earlier_failed_starts: int = 0
    usage: MemoryUsage = field(default_factory=MemoryUsage)

    @property
    def is_loaded(self) -> bool:
        return self.state not in (WorkerState.LOADING, WorkerState.EXITING)

    @property
    def width(self) -> int:
        """How many requests it works on at once."""
        return self.concurrency or self.batch_size

    @property
    def is_at_rest(self) -> bool:
        """Nothing is due for it before its next health check."""
        is_pending = self.is_doubted or self.usage.is_near_limit or self.usage.memory.holds_cache
        return self.state is WorkerState.IDLE and not is_pending

    def log_fields(self) -> dict[str, Any]:
        memory = self.usage.memory
        return {
            "worker": self.id,
            "pid": self.pid,
            "memory": memory.in_mb() if memory.host_bytes else None,
        }

    def status(self, now: float) -> WorkerStatus:
        usage, gpus = self.usage, self.group.placement.gpus
        memory = usage.memory.in_mb()
        if not usage.memory.sessions:  # What they hold cannot be told from growth.
            memory["host_growth_mb"] = to_mb(usage.host.growth_bytes)
            memory["gpu_growth_mb"] = to_mb(usage.gpu.growth_bytes)
            memory["growth_per_request_mb"] = usage.growth_per_request_mb()
        return WorkerStatus(
            id=self.id,
            pid=self.pid,
            state="spare" if self.is_spare and self.is_loaded else self.state,
            state_s=round(now - self.since, 3),
            device="cuda" if gpus else "cpu",
            gpus=gpus,
            requests=usage.requests,
            batch_size=self.batch_size,
            concurrency=self.concurrency or 1,
            memory=None if self.state is WorkerState.LOADING else memory,
            resources={each.name: each.used for each in usage.memory.resources},
        )


@dataclass(slots=True)
class FailedStarts:
    """Starts that failed in a row, and the back-off that follows from them."""

    count: int = 0
    reason: str = ""
    retry_at: float = -inf

    FIRST_BACKOFF_S = 0.1
    MAX_BACKOFF_S = 10.0
    ENOUGH_TO_BE_DEAD = 2

    def add(self, reason: str, now: float, *, is_overdue: bool = False) -> None:
        self.count = max(self.count + 1, self.ENOUGH_TO_BE_DEAD if is_overdue else 0)
        self.reason = reason
        backoff_s = self.FIRST_BACKOFF_S * 3 ** min(self.count - 1, 10)
        self.retry_at = now + min(backoff_s, self.MAX_BACKOFF_S)

    def clear(self) -> None:
        self.count, self.retry_at = 0, -inf

    @property
    def trouble(self) -> str | None:
        return (
            f"Workers cannot start: {self.reason}" if self.count >= self.ENOUGH_TO_BE_DEAD else None
        )
