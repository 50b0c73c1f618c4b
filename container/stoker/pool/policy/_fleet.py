"""Keeping the wanted workers alive: starts, back-off, spares and replacement. No I/O.

The fleet runs no requests, and is told when a worker must go.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from math import inf
from typing import Any

from stoker.common import LogEvent, ModelSettings, to_ms
from stoker.ipc import PreforkStage, wire
from stoker.pool.policy import _actions as act
from stoker.pool.policy import _memory_budget, _recycling
from stoker.pool.policy._failing import FailureWatch
from stoker.pool.policy._placement import Placement
from stoker.pool.policy._sessions import Sessions
from stoker.pool.policy._standby import Standbys
from stoker.pool.policy._state import (
    ABLE_TO_SERVE,
    TRANSITIONS,
    DeviceGroup,
    FailedStarts,
    Request,
    Worker,
    WorkerState,
)
from stoker.pool.policy._template import Limit, TemplatePolicy
from stoker_handler._for_server import shortened

_LEAST_OVERDUE_S = 60.0
_STUCK_AFTER_S = 60.0
# A worker that dies this soon, with no request to blame, did not really start.
_EARLY_DEATH_S = 1.0
_LEAST_IDLE_MOMENT_S = 2.0
_MOST_LINGERING = 16
KEEPS_FAILING = (
    "Several calls in a row have failed on this worker. The request_failed events before "
    "this one say why."
)
OUTDATED = (
    "Another worker found tensors on different devices after Stoker had put off the model's "
    "move to the GPU, so this one is replaced too. Set preload=weights to load in the "
    "ordinary way from the start."
)


class Fleet:
    def __init__(
        self,
        settings: ModelSettings,
        clock: Callable[[], float],
        actions: list[act.Action],
        sessions: Sessions,
        was_ready: bool,
    ) -> None:
        self._sessions = sessions
        self._settings = settings
        self._clock = clock
        self._actions = actions
        self._ids = count(1)
        self._slowest_start_s = 0.0
        self._has_lost_a_worker = False
        self.may_overlap = True
        self._overlapped: Worker | None = None  # Its replacement was started early.
        self.template = TemplatePolicy(settings.preload, clock, actions)
        self.standbys = Standbys(settings.standby, clock, actions, self.template)
        self.failures = FailureWatch()
        self.groups: list[DeviceGroup] = []
        self.workers: list[Worker] = []
        # Replaced workers that are waiting for the handler's threads, oldest first.
        self.lingering: list[Worker] = []
        self.capacity = 0  # How many workers take requests, when none is being replaced.
        self.concurrency = 1  # Of each.
        self.was_ready = was_ready
        self.has_given_up = False
        self.has_changed = True

    # Events that concern no request.

    def place(self, placements: Sequence[Placement]) -> None:
        self.groups = [DeviceGroup(placement) for placement in placements]
        self.capacity = sum(placement.workers for placement in placements)
        self.has_changed = True

    def lose_gpu(self, uuid: str, reason: str) -> list[Worker]:
        """Give up on the GPU's group, and return the workers that must go."""
        for group in self.groups:
            if uuid in group.placement.gpus and not group.lost:
                group.lost = f"GPU {uuid} is lost ({reason}). Reset it, or replace the machine."
                self.has_changed = True
                self.capacity -= group.placement.workers
                self.note(LogEvent.GPU_LOST, gpu=uuid, message=group.lost)
                return [each for each in group.workers if each.state is not WorkerState.EXITING]
        return []

    def template_said(self, message: wire.Message) -> None:
        self.has_changed = True
        match message:
            case wire.Loaded(stage, dialect, obstacle):
                self.template.loaded(stage, dialect, obstacle)
                if any(worker.is_loaded for worker in self.workers):
                    self.template.failed_starts.clear()
            case wire.Tainted(safe_stage, reason, cause, is_exclusive):
                self.may_overlap &= not is_exclusive
                self.template.fits_twice &= not is_exclusive
                self.template.fall_back(safe_stage, Limit(cause, reason))
            case wire.LoadFailed(text, details):
                self._template_lost(text, details)

    def _template_lost(self, message: str, details: dict[str, Any]) -> None:
        owed_forks = any(w.state is WorkerState.LOADING and not w.pid for w in self.workers)
        if self.template.is_ready and not owed_forks:
            self.note(LogEvent.TEMPLATE_DIED, message=message, **details)
        elif self._may_have_died_of_deferring(details):
            self.template.stop_deferring(
                f"the load ended in {details['signal']} while its move to the GPU was being "
                "deferred"
            )
        else:
            self.note(LogEvent.START_FAILED, message=message, **details)
            if self._go_back_to_the_reserve(details):
                return
            self._count_failure(self.template.failed_starts, message)
        self.template.discard()

    def _go_back_to_the_reserve(self, details: dict[str, Any]) -> bool:
        """After a failed start. If memory may be to blame, the reserve makes room instead."""
        self.hurry(self.lingering)
        if _was_crowded(details) and self.template.discard_reserve():
            self.template.fits_twice = False
        return self.template.restore_reserve()

    def _may_have_died_of_deferring(self, details: dict[str, Any]) -> bool:
        is_on_gpu = any(group.placement.gpus for group in self.groups)
        is_deferring = is_on_gpu and self.template.stage is PreforkStage.MODEL
        is_suspect = details.get("oom_killed") or ("signal" in details and not self.was_ready)
        return is_deferring and not self.template.is_ready and bool(is_suspect)

    def worker_ready(self, worker: Worker, ready: wire.Ready, host_free_bytes: int) -> None:
        if worker.state is not WorkerState.LOADING:
            return
        now, group = self._clock(), worker.group
        worker.start_s, worker.ready_at = now - worker.since, now
        worker.batch_size, worker.is_warm = ready.batch_size, ready.is_warm
        worker.concurrency, self.concurrency = ready.concurrency, ready.concurrency or 1
        worker.device_s = ready.steps_s.get("device", 0.0)
        worker.check_at = now + self._settings.health_interval_s
        worker.earlier_failed_starts = group.failed_starts.count
        group.failed_starts.clear()
        self.template.failed_starts.clear()
        self._slowest_start_s = max(self._slowest_start_s, self.template.load_s + worker.start_s)
        self.was_ready = True
        self.enter(worker, WorkerState.IDLE)
        self.template.has_answered |= ready.is_warm and worker.stage == self.template.stage
        if worker.template_number == self.template.number and self.template.is_ready:
            self.template.discard_reserve()
        # A load usually holds a file's contents and the model at once.
        self.template.fits_twice &= host_free_bytes > 2 * ready.inherited_bytes

        worker.usage.start(ready.memory, ready.inherited_bytes, ready.is_warm)
        _memory_budget.account_for_new_worker(worker, ready.memory, now)
        _memory_budget.share_host_memory(self.workers, host_free_bytes)
        steps_s = {"fork": worker.fork_s, **ready.steps_s}
        steps_ms = {step: to_ms(time_s) for step, time_s in steps_s.items() if time_s is not None}
        self.note(LogEvent.WORKER_READY, worker, start_ms=to_ms(worker.start_s), steps_ms=steps_ms)

    def worker_failed_to_load(self, worker: Worker, message: str, details: dict[str, Any]) -> None:
        if worker.state is WorkerState.LOADING:
            self.note(LogEvent.START_FAILED, worker, message=message, **details)
            if details.get("cause") == wire.MIXED_DEVICES:
                self.distrust_deferred_loads(message)
            else:
                self._start_failed(worker, message, details)
            self._dismiss(worker, act.Retire(worker))

    def worker_found_stale(self, worker: Worker, tainted: wire.Tainted) -> None:
        if worker.state is WorkerState.LOADING:
            if worker.template_number == self.template.number:
                self.template_said(tainted)
            self._dismiss(worker, act.Retire(worker))

    def worker_lingers(self, worker: Worker) -> None:
        """Its replacement need not wait for it, if there is room for both."""
        if not (self.may_overlap and worker.usage.fits_a_copy(self._settings)):
            self.hurry([worker])
        elif worker in self.workers:
            self._forget(worker)
            self.lingering.append(worker)
            self.hurry(self.lingering[:-_MOST_LINGERING])

    def worker_gone(self, worker: Worker, host_free_bytes: int) -> None:
        self._sessions.worker_leaves(worker, has_gone=True)
        if worker in self.lingering:
            self.lingering.remove(worker)
            worker.group.forget_gpu_readings()
        else:
            self._forget(worker)
        _memory_budget.share_host_memory(self.workers, host_free_bytes)

    def _forget(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.group.workers.remove(worker)
        self.has_changed = True

    def hurry(self, workers: list[Worker]) -> None:
        self._actions += map(act.Hurry, workers)

    # What the scheduler reports.

    def enter(self, worker: Worker, state: WorkerState, limit_s: float = inf) -> None:
        assert state in TRANSITIONS[worker.state] or state is WorkerState.EXITING, worker
        self.has_changed |= state not in ABLE_TO_SERVE or worker.state not in ABLE_TO_SERVE
        worker.state, worker.since = state, self._clock()
        worker.limit_at = worker.since + limit_s

    def begin_check(self, worker: Worker, kind: wire.CheckKind | None = None) -> None:
        # A check may replay a warm-up sample, which cannot take longer than the whole start did.
        self.enter(worker, WorkerState.CHECKING, self._settings.health_timeout_s + worker.start_s)
        worker.check = kind

    def order_check(self, worker: Worker, kind: wire.CheckKind) -> None:
        self.begin_check(worker, kind)
        self._actions.append(act.Check(worker, kind))

    def worker_died(
        self, worker: Worker, message: str, details: dict[str, Any], *, had_work: bool
    ) -> None:
        if worker.state is WorkerState.LOADING:
            self.worker_failed_to_load(worker, message, details)
            return
        self.note(LogEvent.WORKER_DIED, worker, message=message, **details)
        is_early_death = (
            self._clock() - worker.ready_at < _EARLY_DEATH_S and not worker.usage.requests
        )
        self.count_batch(worker)
        self._lose(worker, message, is_own_fault=is_early_death and not had_work)
        self.template.fork_lost(worker.stage, had_work=had_work)
        self._dismiss(worker, act.Retire(worker))

    def kill(self, worker: Worker, message: str, guilty: Request | None = None) -> None:
        if worker.state is not WorkerState.LOADING:
            self.blame(worker, message, had_work=guilty is not None)
            self.count_batch(worker)
        fields = {"message": message, "request_id": guilty and guilty.id}
        self._dismiss(
            worker, act.Kill(worker, LogEvent.WORKER_KILLED, worker.log_fields() | fields)
        )

    def retire_when_empty(self, worker: Worker, fault: wire.Fault) -> None:
        """It takes no more requests. Where both fit, its replacement starts at once."""
        worker.fault, self.has_changed = worker.fault or fault, True

    def recycle(
        self, worker: Worker, reason: str, message: str, traceback: str | None = None
    ) -> None:
        self.note(
            LogEvent.WORKER_RECYCLED,
            worker,
            level="info"
            if reason in ("max_requests", "recycle_peak_mb", wire.INTERRUPTED)
            else None,
            reason=reason,
            message=message,
            traceback=traceback,
            **worker.usage.explain(reason, self._settings),
        )
        if worker.has_succeeded:
            worker.group.failed_starts.clear()
        self._sessions.save_all(worker)
        self._dismiss(worker, act.Retire(worker))

    # Bringing what is into line with what is wanted.

    def reconcile(self, is_queue_empty: bool) -> None:
        self._end_overdue_starts()
        if self.has_given_up:
            return
        for worker in self.workers:
            if worker.is_outdated and worker.state is WorkerState.IDLE:
                self.recycle(worker, wire.MIXED_DEVICES, OUTDATED)
        self._replace_ahead_of_need(is_queue_empty)
        if all(w.is_loaded and w.usage.fits_a_copy(self._settings) for w in self.workers):
            self.template.retry_given_up_stage()
        self.template.start_if_due(self._start_limit_s())
        for group in self.groups:
            self._promote_spares(group)
            self.standbys.reconcile(group, self._new_worker)
            if self.template.is_ready and not group.lost:
                self._fork_missing(group)

    def is_settled(self) -> bool:
        """Whether every process that is wanted is there."""
        return self.template.is_ready and all(
            len(group.workers) >= group.placement.workers + group.placement.spares
            and (not group.standby or group.standby.state is WorkerState.IDLE)
            for group in self.groups
            if not group.lost
        )

    def troubles(self) -> Iterator[str | None]:
        """For each group, why no worker can be expected there."""
        now = self._clock()
        for group in self.groups:
            exiting = (w for w in group.workers if w.state is WorkerState.EXITING)
            is_stuck = any(now - worker.since >= _STUCK_AFTER_S for worker in exiting)
            yield (
                group.lost
                or group.failed_starts.trouble
                or self.template.failed_starts.trouble
                or (
                    f"A killed worker has not exited in {_STUCK_AFTER_S:g} s. It may be stuck in "
                    "the GPU's driver or on a disk. Restart the container, or replace the "
                    "machine."
                    if is_stuck
                    else None
                )
            )

    def distrust_deferred_loads(self, error: str) -> None:
        """The last net: a tensor may have been left on the host, unnoticed."""
        cause = shortened(" ".join(error.split()), 200)
        self.template.stop_deferring(f"a worker whose uploads were deferred raised {cause!r}")
        for worker in self.workers:
            worker.is_outdated = worker.stage is PreforkStage.MODEL

    def blame(self, worker: Worker, message: str, *, had_work: bool) -> None:
        """For a worker that must go. Callers that would not wait say nothing against its fork."""
        is_in_a_sample = worker.check == "sample" and worker.state is WorkerState.CHECKING
        self._lose(worker, message, is_own_fault=not (had_work or is_in_a_sample))
        if not had_work or worker.worst_status == 504:
            self.template.fork_lost(worker.stage, had_work=had_work)

    def count_batch(self, worker: Worker) -> None:
        if not self.failures.count(worker):
            return
        if not self.failures.has_warned:
            self.failures.has_warned = True
            message = "Every request is failing, on fresh workers too."
            hint = "Put a sample in warmup/. Without one, /ping cannot tell this from bad requests."
            self.note(LogEvent.REQUESTS_FAILING, message=message, hint=hint)
        message = (
            "Requests keep failing on fresh workers, so the model is being loaded again. The "
            "request_failed events say why they fail."
        )
        worker.is_condemned = self.template.renew(message, is_certain=False)
        self.has_changed = True

    def _end_overdue_starts(self) -> None:
        now = self._clock()
        message = (
            f"The start is overdue: the model had not loaded after {self._start_limit_s():g} s. "
            "Find what the load waits for or, if it needs longer, see load_timeout_s."
        )
        if now >= self.template.overdue_at:
            self.template.discard(overdue=message)
            if not self.template.restore_reserve():
                self._count_failure(self.template.failed_starts, message, is_overdue=True)
        for worker in self.workers:
            if worker.state is WorkerState.LOADING and now >= worker.limit_at:
                fields = worker.log_fields() | {"message": message}
                self._dismiss(worker, act.Kill(worker, LogEvent.START_FAILED, fields))
                self._start_failed(worker, message, {"cause": wire.CROWDED}, is_overdue=True)

    def _replace_ahead_of_need(self, is_queue_empty: bool) -> None:
        """Replace one that is near a limit or in doubt when nobody has to wait for that."""
        for worker in self.workers:
            if (
                not worker.is_loaded
                or worker.is_spare
                or not (worker.usage.is_near_limit or worker.is_doubted or worker.fault)
            ):
                continue
            _, reason = worker.usage.reading(self._settings)
            group = worker.group
            has_relief = worker is self._overlapped and any(
                each.is_spare and each.is_loaded for each in group.workers
            )
            idle_s = self._clock() - worker.worked_at
            is_quiet = is_queue_empty and idle_s >= max(_LEAST_IDLE_MOMENT_S, worker.start_s)
            fault = wire.Fault(reason, _recycling.MESSAGES[reason])
            if worker.is_doubted:
                fault, is_quiet = wire.Fault("keeps_failing", KEEPS_FAILING), False
            if worker.state is WorkerState.IDLE and (has_relief or is_quiet):
                self.recycle(worker, fault.reason, fault.message)
            elif has_relief and worker.concurrency:
                self.retire_when_empty(worker, fault)
            elif worker.is_doubted:
                self._overlapped = self._overlapped or worker
            elif self.may_overlap and not self._overlapped and not group.placement.spares:
                worker.usage.is_overlapped = worker.usage.fits_a_copy(self._settings)
                self._overlapped = worker if worker.usage.is_overlapped else None

    def _promote_spares(self, group: DeviceGroup) -> None:
        loaded = [worker for worker in group.workers if worker.is_loaded and not worker.fault]
        spares = [worker for worker in loaded if worker.is_spare]
        for worker in spares[: group.placement.workers - (len(loaded) - len(spares))]:
            worker.is_spare = False

    def _fork_missing(self, group: DeviceGroup) -> None:
        now, wanted = self._clock(), group.placement.workers + group.placement.spares
        wanted += self._overlapped is not None and self._overlapped.group is group
        while len(group.workers) < wanted and now >= group.failed_starts.retry_at:
            if worker := self.standbys.take(group):
                worker.limit_at = now + self._start_limit_s()
            else:
                worker = self._new_worker(group)
                self._actions.append(act.Fork(worker, group.placement))
            worker.is_replacement = self._has_lost_a_worker
            self.workers.append(worker)
            group.workers.append(worker)

    def _new_worker(self, group: DeviceGroup) -> Worker:
        now, template = self._clock(), self.template
        worker = Worker(next(self._ids), group, template.stage, now, now + self._start_limit_s())
        worker.template_number = template.number
        return worker

    def _start_limit_s(self) -> float:
        usual_s = max(_LEAST_OVERDUE_S, 3 * self._slowest_start_s) if self._slowest_start_s else inf
        return min(usual_s, self._settings.load_timeout_s)

    def _start_failed(
        self, worker: Worker, message: str, details: dict[str, Any], *, is_overdue: bool = False
    ) -> None:
        is_restored = self._go_back_to_the_reserve(details)
        if (old := self._overlapped) and old.group is worker.group:
            # The replacement failed beside the old worker. Count no failed start, since it may fit
            # alone. If room was not the cause, the old worker has a model that is worth keeping.
            self.may_overlap &= old.is_doubted and not _was_crowded(details)
            self._overlapped, old.is_doubted, old.is_condemned, old.failures = None, False, False, 0
        elif is_restored:
            return
        elif self.was_ready:
            self._count_failure(worker.group.failed_starts, message, is_overdue=is_overdue)
            self.template.fork_lost(worker.stage, had_work=False)
            if worker.group.failed_starts.trouble and worker.stage == self.template.stage:
                self.template.renew(
                    "Fresh workers keep failing to start, so the model is being loaded "
                    "again. The start_failed events say why.",
                    is_certain=True,
                )
        elif worker.stage is PreforkStage.TORCH or is_overdue:
            self._count_failure(worker.group.failed_starts, message)
        elif worker.stage == self.template.stage:
            # Before giving up, find out whether the fork is to blame.
            reason = (
                f"a worker that was forked at the `{worker.stage}` stage of loading did not start"
            )
            self.template.fall_back(PreforkStage.TORCH, Limit("forks_failed", reason))

    def _lose(self, worker: Worker, message: str, *, is_own_fault: bool) -> None:
        """A loaded worker is lost. What a request did to it never counts against the instance."""
        failed_starts = worker.group.failed_starts
        if is_own_fault and not worker.has_succeeded:
            failed_starts.count = max(failed_starts.count, worker.earlier_failed_starts)
            self._count_failure(failed_starts, message)
        else:
            failed_starts.clear()

    def _count_failure(
        self, failed_starts: FailedStarts, message: str, *, is_overdue: bool = False
    ) -> None:
        failed_starts.add(message, self._clock(), is_overdue=is_overdue)
        self.has_given_up |= not self.was_ready

    def _dismiss(self, worker: Worker, action: act.Retire | act.Kill) -> None:
        self._has_lost_a_worker = True
        self.enter(worker, WorkerState.EXITING)
        self._sessions.worker_leaves(worker, has_gone=False)
        worker.group.forget_gpu_readings()
        if worker is self._overlapped:
            self._overlapped = None
        self._actions.append(action)

    def note(self, event: LogEvent, worker: Worker | None = None, **fields: Any) -> None:
        self._actions.append(act.Note(event, (worker.log_fields() if worker else {}) | fields))


def _was_crowded(details: dict[str, Any]) -> bool:
    """Whether a start may have failed only for what was running beside it."""
    return details.get("cause") in (wire.OUT_OF_MEMORY, wire.CROWDED) or "oom_killed" in details
