"""What the scheduler knows: requests, jobs, workers and devices. Times are monotonic."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import Any

from stoker.common import WorkerStatus, to_mb
from stoker.ipc import PreforkStage
from stoker.pool.policy._placement import Placement
from stoker.pool.policy._recycling import MemoryUsage


class WorkerState(StrEnum):
    LOADING = "loading"
    IDLE = "idle"
    BUSY = "busy"
    CHECKING = "checking"  # Running a health check, or cleaning up after a job.
    INTERRUPTED = "interrupted"
    EXITING = "exiting"  # Until its whole process tree has gone: only then is its memory free.


_LOADING, _IDLE, _BUSY, _CHECKING, _INTERRUPTED, _EXITING = WorkerState
# Every change of state that a worker may make, besides the one to EXITING, which any may.
TRANSITIONS = {
    _LOADING: {_IDLE},
    _IDLE: {_BUSY, _CHECKING},
    _BUSY: {_CHECKING, _INTERRUPTED, _IDLE},  # The last if the handler gave no reply.
    _CHECKING: {_IDLE, _CHECKING},  # A check may show that a cleanup is due.
    _INTERRUPTED: {_INTERRUPTED, _CHECKING, _IDLE},  # The first when its job has stopped.
    _EXITING: set(),
}
ABLE_TO_SERVE = frozenset((_IDLE, _BUSY, _CHECKING))


@dataclass(slots=True, eq=False)
class Request:
    id: str
    arrived_at: float
    deadline_s: float
    deadline_at: float = field(init=False)
    started_at: float | None = None
    worker: Worker | None = None
    may_be_refused: bool = False
    was_requeued: bool = False
    is_streaming: bool = False
    lost_jobs: int = 0  # Those that crashed or hung with it in them. After one, it runs alone.
    fingerprint: int | None = None  # Of its body.

    def __post_init__(self) -> None:
        self.set_deadline(self.deadline_s)

    def set_deadline(self, deadline_s: float) -> None:
        self.deadline_s, self.deadline_at = deadline_s, self.arrived_at + deadline_s


@dataclass(slots=True, eq=False)
class Job:
    """The requests that a worker runs together."""

    id: int
    started_at: float
    members: list[Request] = field(default_factory=list)
    unfinished: set[Request] = field(default_factory=set)  # The worker has not ended these.
    awaited: set[Request] = field(default_factory=set)  # Of those, the ones that have a caller.
    finish_by: float = -inf  # How long abandoned members may run on.
    first_answer_at: float | None = None
    progressed_at: float = -inf  # When a stream last gave a chunk, or was resumed.
    first_loss_at: float = inf  # When a member was first cancelled.
    # What its callers got.
    has_succeeded: bool = False
    has_streamed: bool = False
    has_failed: bool = False  # A 5xx.
    has_refused: bool = False  # A 4xx.
    has_timed_out: bool = False
    # How its interruption went.
    runs_on_because: str | None = None
    was_stopped: bool = False

    def add(self, requests: list[Request], worker: Worker, now: float) -> None:
        for request in requests:
            request.worker, request.started_at = worker, now
        self.members += requests
        self.unfinished.update(requests)
        self.awaited.update(requests)


@dataclass(slots=True, eq=False)
class DeviceGroup:
    """The CPU or a set of GPUs, with the workers on it."""

    placement: Placement
    workers: list[Worker] = field(default_factory=list)
    failed_starts: FailedStarts = field(default_factory=lambda: FailedStarts())
    lost: str | None = None
    standby: Worker | None = None  # It is not among the workers.
    largest_peak_bytes: int = 0  # Of any job that has fitted its GPUs.
    copy_bytes: int = 0  # The GPU memory that it takes to start a worker.
    outside_torch_bytes: int | None = None  # GPU memory that no worker's torch accounts for.
    is_level_exact: bool = False  # If not, that is too high, and a fall in it is no worker's doing.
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
    job: Job | None = None
    batch_size: int = 1
    start_s: float = 0.0
    ready_at: float = inf
    worked_at: float = inf  # When its last job ended.
    check_at: float = inf
    has_succeeded: bool = False
    has_succeeded_since_check: bool = False
    has_answered_a_caller: bool = False  # Not just finished work that nobody waited for.
    failures: float = 0.0  # Jobs in a row that failed. An abandoned one counts in part.
    is_warm: bool = False  # It has warm-up samples.
    is_replaying: bool = False  # Its present check is a sample.
    is_replacement: bool = False
    is_condemned: bool = False  # Its failures have cost its template.
    is_outdated: bool = False  # Its deferred load is no longer trusted.
    template_number: int = 0
    fork_s: float | None = None
    earlier_failed_starts: int = 0
    usage: MemoryUsage = field(default_factory=MemoryUsage)

    @property
    def is_loaded(self) -> bool:
        return self.state not in (WorkerState.LOADING, WorkerState.EXITING)

    @property
    def is_at_rest(self) -> bool:
        """Nothing is due for it before its next health check."""
        is_pending = self.usage.is_near_limit or self.usage.memory.holds_cache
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
