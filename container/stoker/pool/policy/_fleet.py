"""Keeping the wanted workers alive: starts, back-off, spares and replacement. No I/O.

The fleet knows nothing of requests. The scheduler tells it what became of each job.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from math import inf
from typing import Any

from stoker.common import LogEvent, ModelSettings, to_ms
from stoker.ipc import PreforkStage, wire
from stoker.pool.policy import _actions as act
from stoker.pool.policy import _memory_budget, _recycling
from stoker.pool.policy._failing import FAILURES_THAT_RAISE_DOUBT, FailureWatch
from stoker.pool.policy._latency_estimate import LatencyEstimate
from stoker.pool.policy._placement import Placement
from stoker.pool.policy._standby import Standbys
from stoker.pool.policy._state import (
    ABLE_TO_SERVE,
    TRANSITIONS,
    DeviceGroup,
    FailedStarts,
    Job,
    Worker,
    WorkerState,
)
from stoker.pool.policy._template import Limit, TemplatePolicy

_LEAST_OVERDUE_S = 60.0
_STUCK_AFTER_S = 60.0
# A worker that dies this soon, with no request to blame, did not really start.
_EARLY_DEATH_S = 1.0
_NEAR_LIMIT_FRACTION = 0.8
# Below this a pause is cheaper than holding two copies.
_WORTH_OVERLAPPING_S = 0.25
_LEAST_IDLE_MOMENT_S = 2.0
_OUTDATED = "Another worker of the same deferred load found tensors on different devices."


class Fleet:
    def __init__(
        self,
        settings: ModelSettings,
        clock: Callable[[], float],
        actions: list[act.Action],
        was_ready: bool,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._actions = actions
        self._ids = count(1)
        self._slowest_start_s = self._latest_start_s = 0.0
        self._has_lost_a_worker = False
        self._may_overlap = True
        self._overlapped: Worker | None = None  # Its replacement was started early.
        self.template = TemplatePolicy(settings.preload, clock, actions)
        self.standbys = Standbys(settings.standby, clock, actions, self.template)
        self.latency = LatencyEstimate()
        self._failures = FailureWatch(self.latency)
        self.batch_size = 1
        self.groups: list[DeviceGroup] = []
        self.workers: list[Worker] = []
        self.capacity = 0  # How many workers take requests, when none is being replaced.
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
                group.lost, self.has_changed = f"GPU {uuid} is lost ({reason}).", True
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
                self._may_overlap &= not is_exclusive
                self.template.fall_back(safe_stage, Limit(cause, reason))
            case wire.LoadFailed(text, details):
                self._template_lost(text, details)

    def _template_lost(self, message: str, details: dict[str, Any]) -> None:
        owed_forks = any(w.state is WorkerState.LOADING and not w.pid for w in self.workers)
        if self.template.is_ready and not owed_forks:
            self.note(LogEvent.TEMPLATE_DIED, message=message, **details)
        elif self._may_have_died_of_deferring(details):
            self.template.stop_deferring(f"the load ended in {details['signal']} when deferred")
        else:
            self.note(LogEvent.START_FAILED, message=message, **details)
            self._count_failure(self.template.failed_starts, message)
        self.template.discard()
        self.has_changed = True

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
        worker.batch_size = self.batch_size = ready.batch_size
        worker.is_warm, self._latest_start_s = ready.is_warm, worker.start_s
        worker.check_at = now + self._settings.health_interval_s
        worker.earlier_failed_starts = group.failed_starts.count
        group.failed_starts.clear()
        self.template.failed_starts.clear()
        self._slowest_start_s = max(self._slowest_start_s, self.template.load_s + worker.start_s)
        self.was_ready = True
        self.enter(worker, WorkerState.IDLE)
        if ready.is_warm:
            self.template.fork_answered(worker.stage)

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
                self._distrust_deferred_loads(message)
            else:
                self._start_failed(worker, message)
            self._dismiss(worker, act.Retire(worker))

    def worker_gone(self, worker: Worker, host_free_bytes: int) -> None:
        self.workers.remove(worker)
        worker.group.workers.remove(worker)
        _memory_budget.share_host_memory(self.workers, host_free_bytes)
        self.has_changed = True

    # What the scheduler reports.

    def enter(self, worker: Worker, state: WorkerState, limit_s: float = inf) -> None:
        assert state in TRANSITIONS[worker.state] or state is WorkerState.EXITING, worker
        self.has_changed |= state not in ABLE_TO_SERVE or worker.state not in ABLE_TO_SERVE
        worker.state, worker.since = state, self._clock()
        worker.limit_at = worker.since + limit_s

    def begin_check(self, worker: Worker) -> None:
        self.enter(worker, WorkerState.CHECKING, self.check_limit_s(worker))

    def order_check(self, worker: Worker, kind: wire.CheckKind) -> None:
        worker.is_replaying = kind == "sample"
        self.begin_check(worker)
        self._actions.append(act.Check(worker, kind))

    def check_limit_s(self, worker: Worker) -> float:
        # A check may replay a warm-up sample, which cannot take longer than the whole start did.
        return self._settings.health_timeout_s + worker.start_s

    def job_ended(self, worker: Worker, job: Job) -> None:
        now = self._clock()
        self._failures.count(worker, job, now)
        if job.has_failed and self._had_a_fair_chance(job):
            self.template.fork_failed(job.members)
        if self._failures.take_fresh_failures():
            self._answer_fresh_failures(worker)

    def worker_died(
        self, worker: Worker, message: str, details: dict[str, Any], *, had_job: bool
    ) -> None:
        if worker.state is WorkerState.LOADING:
            self.worker_failed_to_load(worker, message, details)
            return
        self.note(LogEvent.WORKER_DIED, worker, message=message, **details)
        is_early_death = (
            self._clock() - worker.ready_at < _EARLY_DEATH_S and not worker.usage.requests
        )
        self._lose(worker, message, is_own_fault=is_early_death and not had_job)
        self.template.fork_lost(worker.stage, had_job=had_job)
        self._dismiss(worker, act.Retire(worker))

    def kill(self, worker: Worker, message: str, job: Job | None = None) -> None:
        if worker.state is not WorkerState.LOADING:
            self._lose(worker, message, is_own_fault=not job and not worker.is_replaying)
            if not job or self._had_a_fair_chance(job):
                self.template.fork_lost(worker.stage, had_job=job is not None)
        fields = {"message": message, "request_id": job and job.members[0].id}
        self._dismiss(
            worker, act.Kill(worker, LogEvent.WORKER_KILLED, worker.log_fields() | fields)
        )

    def worker_faulted(self, worker: Worker, fault: wire.Fault, *, had_job: bool) -> None:
        if fault.reason == wire.MIXED_DEVICES:
            self._distrust_deferred_loads(fault.message)
        elif not had_job and not worker.is_replaying:
            self._lose(worker, fault.message, is_own_fault=True)
            self.template.fork_lost(worker.stage, had_job=False)
        self.recycle(worker, fault.reason, fault.message, fault.traceback)

    def worker_rested(self, worker: Worker) -> None:
        """The worker has nothing to do. Let it take more, unless it is failing or at a limit."""
        if worker.is_replaying:
            worker.is_replaying, worker.failures = False, 0.0
        if worker.is_outdated:
            self.recycle(worker, wire.MIXED_DEVICES, _OUTDATED)
            return
        if worker.usage.memory.crowded_out_by_bytes:
            self.standbys.make_room(worker.group)
        is_in_doubt = worker.is_condemned or worker.failures >= FAILURES_THAT_RAISE_DOUBT
        if is_in_doubt and self._doubt(worker):
            return
        usage = worker.usage
        fraction, reason = usage.reading(self._settings)
        is_certain = usage.memory.is_clean or not reason.endswith("growth")
        is_near = fraction >= _NEAR_LIMIT_FRACTION and worker.start_s >= _WORTH_OVERLAPPING_S
        usage.is_near_limit = is_near and (is_certain or usage.is_near_limit)
        if fraction >= 1 and is_certain:
            self.recycle(worker, reason, _recycling.MESSAGES[reason])
        elif fraction >= 1 or is_near != usage.is_near_limit:  # It may be only garbage and cache.
            self.order_check(worker, "clean_up")
        else:
            self.enter(worker, WorkerState.IDLE)
            self.has_changed |= usage.is_near_limit

    def recycle(
        self, worker: Worker, reason: str, message: str, traceback: str | None = None
    ) -> None:
        self.note(
            LogEvent.WORKER_RECYCLED,
            worker,
            level="info" if reason in ("max_requests", "recycle_peak_mb", "on_cancel") else None,
            reason=reason,
            message=message,
            traceback=traceback,
            **worker.usage.explain(reason, self._settings),
        )
        if worker.has_succeeded:
            worker.group.failed_starts.clear()
        self._dismiss(worker, act.Retire(worker))

    # Bringing what is into line with what is wanted.

    def reconcile(self, is_queue_empty: bool) -> None:
        self._end_overdue_starts()
        if self.has_given_up:
            return
        for worker in self.workers:
            if worker.is_outdated and worker.state is WorkerState.IDLE:
                self.recycle(worker, wire.MIXED_DEVICES, _OUTDATED)
        self._replace_workers_near_a_limit(is_queue_empty)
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

    def next_ready_in_s(self) -> float:
        """How long until a worker can take a job, when none can now."""
        if any(worker.is_loaded for worker in self.workers):
            return 0.0
        now, template = self._clock(), self.template
        loading = [each.since for each in self.workers if each.state is WorkerState.LOADING]
        forked_at = now if template.is_ready else max(now, template.started_at + template.load_s)
        return min(loading, default=forked_at) + self._latest_start_s - now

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
                    f"A killed worker has not exited in {_STUCK_AFTER_S:g} s." if is_stuck else None
                )
            )

    def _distrust_deferred_loads(self, error: str) -> None:
        """The last net: a tensor may have been left on the host, unnoticed."""
        first_line = error.partition("\n")[0][:200]
        self.template.stop_deferring(f"a worker whose uploads were deferred raised {first_line!r}")
        for worker in self.workers:
            worker.is_outdated = worker.stage is PreforkStage.MODEL

    def _doubt(self, worker: Worker) -> bool:
        """Test or replace a worker that keeps failing. False if that has to wait."""
        if worker.is_warm:
            self.order_check(worker, "sample")
        elif worker.is_condemned or self._failures.may_replace(
            worker, self.capacity, self._clock()
        ):
            message = "Job after job has failed, or been given up on, with no success between."
            self.recycle(worker, "keeps_failing", message)
        else:
            return False
        return True

    def _answer_fresh_failures(self, worker: Worker) -> None:
        if not self._failures.has_warned:
            self._failures.has_warned = True
            message = "Every request is failing, on fresh workers too."
            hint = "Put a sample in warmup/. Without one, /ping cannot tell this from bad requests."
            self.note(LogEvent.REQUESTS_FAILING, message=message, hint=hint)
        worker.is_condemned = self.template.renew("Requests keep failing on fresh workers.")
        self.has_changed = True

    def _had_a_fair_chance(self, job: Job) -> bool:
        """False if all that went wrong is that its callers would not wait."""
        ran_s = job.first_loss_at - job.started_at
        return ran_s >= self._settings.deadline_s / 2

    def _end_overdue_starts(self) -> None:
        now = self._clock()
        message = f"The start is overdue after {self._start_limit_s():g} s; see load_timeout_s."
        if now >= self.template.overdue_at:
            self.template.discard(overdue=message)
            self._count_failure(self.template.failed_starts, message, is_overdue=True)
        for worker in self.workers:
            if worker.state is WorkerState.LOADING and now >= worker.limit_at:
                fields = worker.log_fields() | {"message": message}
                self._dismiss(worker, act.Kill(worker, LogEvent.START_FAILED, fields))
                self._start_failed(worker, message, is_overdue=True)

    def _replace_workers_near_a_limit(self, is_queue_empty: bool) -> None:
        """Replace a worker that is near a limit at a moment when nobody has to wait for it."""
        for worker in self.workers:
            if not worker.is_loaded or worker.is_spare or not worker.usage.is_near_limit:
                continue
            _, reason = worker.usage.reading(self._settings)
            group = worker.group
            has_relief = worker is self._overlapped and any(
                each.is_spare and each.is_loaded for each in group.workers
            )
            idle_s = self._clock() - worker.worked_at
            is_quiet = is_queue_empty and idle_s >= max(_LEAST_IDLE_MOMENT_S, worker.start_s)
            if worker.state is WorkerState.IDLE and (has_relief or is_quiet):
                self.recycle(worker, reason, _recycling.MESSAGES[reason])
            elif self._may_overlap and not self._overlapped and not group.placement.spares:
                worker.usage.is_overlapped = worker.usage.fits_a_copy(self._settings)
                self._overlapped = worker if worker.usage.is_overlapped else None

    def _promote_spares(self, group: DeviceGroup) -> None:
        loaded = [worker for worker in group.workers if worker.is_loaded]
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

    def _start_failed(self, worker: Worker, message: str, *, is_overdue: bool = False) -> None:
        if self._overlapped and self._overlapped.group is worker.group:
            # Two copies do not go together after all. That is no reason to think one will not.
            self._may_overlap, self._overlapped = False, None
        elif self.was_ready:
            self._count_failure(worker.group.failed_starts, message, is_overdue=is_overdue)
            self.template.fork_lost(worker.stage, had_job=False)
            if worker.group.failed_starts.trouble and worker.stage == self.template.stage:
                self.template.renew("Fresh workers keep failing to start.")
        elif worker.stage is PreforkStage.TORCH or is_overdue:
            self._count_failure(worker.group.failed_starts, message)
        elif worker.stage == self.template.stage:
            # Before giving up, find out whether the fork is to blame.
            reason = f"a fork of the {worker.stage} stage did not start"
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
        has_relief = any(each.is_spare and each.is_loaded for each in worker.group.workers)
        if worker.is_loaded and not has_relief:
            self.latency.record_reload(worker.start_s)
        self._has_lost_a_worker = True
        self.enter(worker, WorkerState.EXITING)
        worker.group.forget_gpu_readings()
        if worker is self._overlapped:
            self._overlapped = None
        self._actions.append(action)

    def note(self, event: LogEvent, worker: Worker | None = None, **fields: Any) -> None:
        self._actions.append(act.Note(event, (worker.log_fields() if worker else {}) | fields))
