"""The scheduler: which request runs where, and when work must stop. No I/O.

Give `handle` each event, and carry out the actions that it returns. Give it a plain `Event` no
later than `wake_at`. These always hold:

- A submitted request ends exactly once, by its deadline: with a Fail, or its last Deliver.
- A worker has at most one job.
- A job is interrupted only when no caller waits for it.
- Health is good only while some worker can serve or is on its way.
"""

from collections import deque
from collections.abc import Callable
from itertools import count
from math import ceil, inf

from stoker.common import (
    Failure,
    LogEvent,
    ModelSettings,
    StandbyStatus,
    TemplateStatus,
    WorkerStatus,
)
from stoker.ipc import wire
from stoker.pool.policy import _actions as act
from stoker.pool.policy import _admission, _health, _memory_budget
from stoker.pool.policy import _events as events
from stoker.pool.policy._fleet import Fleet
from stoker.pool.policy._health import HealthState
from stoker.pool.policy._isolation import Isolation
from stoker.pool.policy._state import Job, Request, Worker, WorkerState

# Deadlines wake the scheduler exactly. Everything else can be this late.
TICK_S = 0.05
_LONGEST_REST_S = 5.0
STREAM_LIMIT_S = 480.0
_LEAST_GRACE_S, _MOST_GRACE_S = 0.5, 30.0
_CACHE_LIFE_S = 1.0  # In an idle worker.
_LOCK_WAIT_S = 0.01  # With on_cancel=keep, for a short call that holds a lock.


class Scheduler:
    def __init__(
        self, settings: ModelSettings, clock: Callable[[], float], was_ready: bool = False
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._actions: list[act.Action] = []
        self._job_ids = count(1)
        self._dead_since = self._drain_until = inf
        self._has_stopped = self._is_resting = False
        self._fleet = Fleet(settings, clock, self._actions, was_ready)
        self._latency = self._fleet.latency
        self._isolation = Isolation(self._latency)
        self._is_paused = False  # No job starts while the front has no room for its reply.
        self.queue: deque[Request] = deque()
        self.health = _health.assess(self._fleet, _health.STARTING)
        self.wake_at = clock()

    def handle(self, event: events.Event) -> list[act.Action]:
        match event:
            # Every request brings the first three. A pattern that takes an event apart costs more.
            case events.Submitted():
                self._submit(event.request)
            case events.Replied():
                self._replied(event)
            case events.WorkerSaid() if isinstance(done := event.message, wire.Done):
                self._done(event.worker, done.memory, done.fault)
            case events.WorkerSaid(worker, message) if worker.is_standby:
                self._fleet.standbys.said(worker, message)
            case events.WorkerDied(worker, text) if worker.is_standby:
                self._fleet.standbys.died(worker, text)
            case events.WorkerGone(worker) if worker.is_standby:
                self._fleet.standbys.gone(worker)
            case events.WorkerSaid(worker, message, host_free_bytes):
                self._worker_said(worker, message, host_free_bytes)
            case events.SlotsOffered(worker, free_slots):
                self._fill_slots(worker, free_slots)
            case events.Abandoned(request, failure):
                self._abandon(request, failure)
            case events.StreamPaused(request, is_paused):
                self._time_stream(request, is_paused=is_paused)
            case events.Paused(is_paused):
                self._is_paused = is_paused
            case events.WorkerDied():
                self._died(event)
            case events.WorkerGone(worker, host_free_bytes):
                self._fleet.worker_gone(worker, host_free_bytes)
            case events.TemplateSaid(message):
                self._fleet.template_said(message)
            case events.Placed(placements):
                self._fleet.place(placements)
            case events.HostMemoryChanged(free_bytes):
                _memory_budget.share_host_memory(self._fleet.workers, free_bytes)
            case events.CannotStart(message):
                self._fleet.note(LogEvent.START_FAILED, message=message)
                self._fleet.has_given_up = True
            case events.GpuLost(uuid, reason):
                for worker in self._fleet.lose_gpu(uuid, reason):
                    self._kill(worker, Failure("gpu_error", str(worker.group.lost)))
            case events.Draining(limit_s):
                self._drain_until = min(self._drain_until, self._clock() + limit_s)
                self.wake_at = min(self.wake_at, self._drain_until)
                self._set_health(_health.DRAINING)
        return self._step()

    # What may be asked.

    @property
    def capacity(self) -> int:
        return self._fleet.capacity

    @property
    def dialect(self) -> str | None:
        return self._fleet.template.dialect

    @property
    def needs_fingerprints(self) -> bool:
        return self._fleet.template.is_on_trial

    def largest_peaks_bytes(self) -> tuple[int, int]:
        usages = [worker.usage for worker in self._fleet.workers]
        return (
            max((usage.host.largest_peak_bytes for usage in usages), default=0),
            max((group.largest_peak_bytes for group in self._fleet.groups), default=0),
        )

    def template_status(self, pid: int | None) -> TemplateStatus:
        template = self._fleet.template
        stage = str(template.stage) if template.is_ready else None
        return TemplateStatus(pid, stage, template.limit.reason)

    def worker_statuses(self) -> tuple[WorkerStatus, ...]:
        return tuple(worker.status(self._clock()) for worker in self._fleet.workers)

    def standby_statuses(self) -> tuple[StandbyStatus, ...]:
        standbys = (group.standby for group in self._fleet.groups)
        return tuple(self._fleet.standbys.status(each) for each in standbys if each)

    # Events from callers.

    def _submit(self, request: Request) -> None:
        now, queued = self._clock(), len(self.queue)
        if failure := self.health.refusal() or _admission.refusal_on_arrival(
            request, queued, self._fleet, self._settings, now
        ):
            self._actions.append(act.Fail(request, failure))
        elif now >= request.deadline_at:
            self._actions.append(act.Fail(request, _deadline_exceeded(request)))
        else:
            self.queue.append(request)
            self.wake_at = min(self.wake_at, request.deadline_at)

    def _abandon(self, request: Request, failure: Failure) -> None:
        if request.worker and request.worker.job and request in request.worker.job.awaited:
            may_finish = self._settings.on_cancel == "finish" and not request.is_streaming
            self._cancel(request, failure, request.deadline_at if may_finish else -inf)
        elif request in self.queue:
            self.queue.remove(request)
            self._actions.append(act.Fail(request, failure))

    # Events from workers.

    def _worker_said(self, worker: Worker, message: wire.Message, host_free_bytes: int) -> None:
        job = worker.job if worker.state is WorkerState.INTERRUPTED else None
        match message:
            case wire.RunningOn(reason) if job:  # If the job does not end, it needs time to unwind.
                job.runs_on_because = reason
                worker.limit_at += _LEAST_GRACE_S
            case wire.Stopped() if job:  # What is left is the worker's check of itself.
                job.was_stopped = True
                self._fleet.enter(worker, worker.state, self._fleet.check_limit_s(worker))
            case wire.Split(size, text):
                self._note_split(worker, size, text)
            case wire.Forked(pid):
                worker.pid, worker.fork_s = pid, self._clock() - worker.since
            case wire.Ready():
                self._fleet.worker_ready(worker, message, host_free_bytes)
            case wire.LoadFailed(text, details):
                self._fleet.worker_failed_to_load(worker, text, details)

    def _fill_slots(self, worker: Worker, free_slots: int) -> None:
        if job := worker.job:
            now, free_slots = self._clock(), min(free_slots, worker.batch_size - len(job.members))
            is_open = worker.state is WorkerState.BUSY and not job.members[0].lost_jobs
            is_open &= not self._is_paused and not self._do_suspects_wait()
            latecomers = self._take(free_slots, now) if is_open else []
            job.add(latecomers, worker, now)
            self._actions.append(act.Join(worker, job, latecomers))

    def _replied(self, reply: events.Replied) -> None:
        worker, request, status, job = reply.worker, reply.request, reply.status, reply.worker.job
        if job and request in job.awaited:
            self._actions.append(act.Deliver(worker, request, reply.part))
        elif isinstance(error := reply.part, Failure):
            fields = {"request_id": request.id, "message": error.message} | error.details
            self._fleet.note(LogEvent.LATE_ERROR, worker, **fields)
        if not job or request not in job.unfinished:
            return
        now, is_awaited, has_succeeded = self._clock(), request in job.awaited, status < 400
        if has_succeeded:
            if job.first_answer_at is None:
                job.first_answer_at = now
            self._fleet.template.fork_answered(worker.stage, request)
        if not reply.is_last:
            if is_awaited:
                request.is_streaming = job.has_streamed = True
                self._time_stream(request, is_paused=False)
            return
        job.unfinished.remove(request)
        job.awaited.discard(request)
        job.has_failed |= status >= 500
        job.has_refused |= 400 <= status < 500
        if has_succeeded:
            worker.has_succeeded = worker.has_succeeded_since_check = True
            job.has_succeeded |= is_awaited
        if job.unfinished:
            self._interrupt_if_unwanted(worker, job)
        elif worker.state is WorkerState.BUSY:
            self._fleet.begin_check(worker)

    def _time_stream(self, request: Request, *, is_paused: bool) -> None:
        """Start the wait for a stream's next chunk. Waiting for its reader does not count."""
        if request.worker and request.worker.job:
            request.worker.job.progressed_at = inf if is_paused else self._clock()
        ends_at = request.arrived_at + max(STREAM_LIMIT_S, request.deadline_s)
        request.deadline_at = min(inf if is_paused else self._clock() + request.deadline_s, ends_at)
        self.wake_at = min(self.wake_at, request.deadline_at)

    def _done(self, worker: Worker, memory: wire.Memory, fault: wire.Fault | None) -> None:
        if not worker.is_loaded or worker.state is WorkerState.IDLE:
            return
        job = self._take_job(worker, Failure("handler_error", "The handler gave no reply."))
        if memory.cuda_reserved_bytes and not fault:  # A report with a fault may be an old one.
            _memory_budget.account_for_gpu(worker, memory, self._clock())
        requests = len(job.members) if job else 0
        worker.usage.record(memory, requests, worker.has_succeeded, is_stale=fault is not None)
        if job:
            worker.worked_at = self._clock()
        if fault:
            self._fleet.worker_faulted(worker, fault, had_job=job is not None)
        elif job and job.was_stopped and self._settings.on_cancel == "replace":
            self._fleet.recycle(worker, "on_cancel", "on_cancel is replace.")
        else:
            self._fleet.worker_rested(worker)

    def _died(self, death: events.WorkerDied) -> None:
        worker, message, details = death.worker, death.message, death.details
        if worker.state is WorkerState.EXITING:
            return
        job = worker.job
        if job and not death.had_started_job:
            self._requeue(job)
        elif job:
            details = details | {"request_id": job.members[0].id}
            job.has_failed = True
            if len(job.unfinished) > 1:
                self._run_again_alone(worker, job, message, after_s=worker.start_s)
        self._take_job(worker, Failure("worker_died", message, details))
        self._fleet.worker_died(worker, message, details, had_job=job is not None)

    # Acting on them.

    def _step(self) -> list[act.Action]:
        if not self._has_stopped:
            now = self._clock()
            if is_due := now >= self.wake_at:
                self._keep_time(now)
            if self._fleet.has_changed:
                self._fleet.reconcile(is_queue_empty=not self.queue)
                self._fleet.has_changed = False
                self._watch_health(now)
            self._dispatch(now)
            if is_due or self._is_resting:
                self._rest_if_idle(now)
            self._stop_if_due(now)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _keep_time(self, now: float) -> None:
        for request in [each for each in self._awaited() if now >= each.deadline_at]:
            if request.worker:
                self._cancel(request, _deadline_exceeded(request), -inf)
            else:
                self.queue.remove(request)
                self._actions.append(act.Fail(request, _deadline_exceeded(request)))
        for worker in self._fleet.workers:
            if worker.job:
                self._isolate_if_hung(worker, worker.job, now)
                self._interrupt_if_unwanted(worker, worker.job)
            if worker.is_loaded and now >= worker.limit_at:
                self._kill_unresponsive(worker)
        deadlines = (request.deadline_at for request in self._awaited())
        self.wake_at = min(now + TICK_S, self._drain_until, *deadlines)
        self._fleet.has_changed = True

    def _rest_if_idle(self, now: float) -> None:
        """Stop ticking until the next health check, so that an idle model costs nothing."""
        workers = self._fleet.workers
        self._is_resting = (
            not self.queue
            and self.health.state is HealthState.SERVING
            and self._fleet.is_settled()
            and all(worker.is_at_rest for worker in workers)
        )
        if self._is_resting:
            self.wake_at = min(now + _LONGEST_REST_S, *(worker.check_at for worker in workers))
        else:
            self.wake_at = min(self.wake_at, now + TICK_S)

    def _dispatch(self, now: float) -> None:
        idle = [worker for worker in self._fleet.workers if worker.state is WorkerState.IDLE]
        if not idle:
            return
        free = len([worker for worker in idle if not worker.is_spare])
        for worker in idle:
            has_work = bool(self.queue) and not worker.is_spare and not self._is_paused
            # Requests come first, unless they are all that keeps a failing worker from its check.
            if now >= worker.check_at and not (has_work and worker.has_succeeded_since_check):
                worker.check_at = now + self._settings.health_interval_s
                worker.has_succeeded_since_check = False
                self._fleet.order_check(worker, "health")
            elif has_work and (members := self._take_members(worker.batch_size, free, now)):
                self._run(worker, members, now)
                free -= 1
            elif worker.usage.memory.holds_cache and now - worker.worked_at >= _CACHE_LIFE_S:
                self._fleet.order_check(worker, "clean_up")

    def _take_members(self, batch_size: int, free_workers: int, now: float) -> list[Request]:
        if self._do_suspects_wait():
            return self._take(1, now)
        if len(self.queue) < batch_size and self._settings.max_batch_delay_ms:
            delay_s = self._settings.max_batch_delay_ms / 1000
            due_at = min(each.arrived_at + min(delay_s, each.deadline_s / 2) for each in self.queue)
            if now < due_at:
                self.wake_at = min(self.wake_at, due_at)
                return []
        return self._take(min(batch_size, ceil(len(self.queue) / free_workers)), now)

    def _take(self, size: int, now: float) -> list[Request]:
        members: list[Request] = []
        while self.queue and len(members) < size:
            request = self.queue.popleft()
            if now >= request.deadline_at:
                self._actions.append(act.Fail(request, _deadline_exceeded(request)))
            elif failure := _admission.refusal_at_its_turn(
                request, self._fleet, now, do_others_wait=bool(self.queue)
            ):
                self._actions.append(act.Fail(request, failure))
            else:
                members.append(request)
        return members

    def _run(self, worker: Worker, members: list[Request], now: float) -> None:
        worker.job = Job(next(self._job_ids), now)
        worker.job.add(members, worker, now)
        self._fleet.enter(worker, WorkerState.BUSY)
        self._actions.append(act.Run(worker, worker.job))

    def _do_suspects_wait(self) -> bool:
        return bool(self.queue and self.queue[0].lost_jobs)

    # Stopping work.

    def _cancel(self, request: Request, failure: Failure, finish_by: float) -> None:
        worker = request.worker
        assert worker and worker.job
        worker.job.awaited.remove(request)
        worker.job.first_loss_at = min(worker.job.first_loss_at, self._clock())
        if failure.code == "deadline_exceeded":
            worker.job.has_failed = worker.job.has_timed_out = True
        worker.job.finish_by = max(worker.job.finish_by, finish_by)
        self._actions.append(act.Fail(request, failure))
        self._actions.append(act.Flag(worker, worker.job.members.index(request)))
        self._interrupt_if_unwanted(worker, worker.job)

    def _interrupt_if_unwanted(self, worker: Worker, job: Job) -> None:
        if worker.state is WorkerState.BUSY and not job.awaited and self._clock() >= job.finish_by:
            # Waiting longer than a replacement takes would gain nothing.
            grace_s = min(max(worker.start_s, _LEAST_GRACE_S), _MOST_GRACE_S)
            self._fleet.enter(worker, WorkerState.INTERRUPTED, grace_s)
            waits_s = {"replace": 0.0, "keep": _LOCK_WAIT_S}.get(self._settings.on_cancel, grace_s)
            self._actions.append(act.Interrupt(worker, job, worker.since + waits_s))

    def _isolate_if_hung(self, worker: Worker, job: Job, now: float) -> None:
        may_interrupt = bool(job.awaited) and self._settings.on_cancel != "finish"
        do_suspects_wait = self._do_suspects_wait() and self.queue[0].lost_jobs == 1
        if may_interrupt and self._isolation.gives_up(job, now, do_suspects_wait=do_suspects_wait):
            job.first_loss_at = min(job.first_loss_at, now)
            message = f"The job seems to hang: it has run for {now - job.started_at:.1f} s."
            self._run_again_alone(worker, job, message, after_s=0.0)

    def _run_again_alone(self, worker: Worker, job: Job, message: str, after_s: float) -> None:
        """Requeue those that can still be answered in time. Any of them may be the cause."""
        answer_at = self._clock() + after_s + self._latency.usual_completed_s()
        requeued = 0
        for index, request in enumerate(job.members):
            if request in job.awaited and not request.is_streaming:
                if after_s and answer_at >= request.deadline_at:
                    continue
                job.awaited.remove(request)
                request.worker = request.started_at = None
                request.lost_jobs += 1
                request.may_be_refused = False
                # Ahead of new requests, but behind those that have been tried less often.
                place = sum(0 < each.lost_jobs <= request.lost_jobs for each in self.queue)
                self.queue.insert(place, request)
                self._actions.append(act.Flag(worker, index, is_requeued=True))
                requeued += 1
        if requeued:
            self._note_split(worker, len(job.members), message)

    def _note_split(self, worker: Worker, size: int, message: str) -> None:
        self._fleet.note(LogEvent.BATCH_SPLIT, worker, batch_size=size, message=message)

    def _kill_unresponsive(self, worker: Worker) -> None:
        job, limit_s = worker.job, worker.limit_at - worker.since
        if worker.state is WorkerState.INTERRUPTED and job and not job.was_stopped:
            message = (
                f"The handler had not stopped {limit_s:.1f} s after its request was cancelled. It "
                "was in native code or in shield(), or it catches BaseException."
            )
            if job.runs_on_because:
                message += f" It was first left to run on, because {job.runs_on_because}."
        else:
            message = f"A check or cleanup took over {limit_s:.1f} s; see health_timeout_s."
        self._kill(worker, Failure("worker_died", message), job)

    def _kill(self, worker: Worker, failure: Failure, guilty_job: Job | None = None) -> None:
        self._take_job(worker, failure)
        self._fleet.kill(worker, failure.message, guilty_job)

    def _take_job(self, worker: Worker, failure: Failure) -> Job | None:
        """End the worker's job, failing whoever still waits for it."""
        job, worker.job = worker.job, None
        if job:
            if job.awaited:
                job.has_failed = True
                self._actions += [
                    act.Fail(each, failure) for each in job.members if each in job.awaited
                ]
            self._learn_from(job)
            self._fleet.job_ended(worker, job)
        return job

    def _learn_from(self, job: Job) -> None:
        busy_s = self._clock() - job.started_at
        self._isolation.note_end(job, busy_s)
        # One that saw `context.cancelled` may have returned early, so its time proves nothing.
        if job.first_answer_at is not None and (job.has_succeeded or job.has_streamed):
            self._latency.record_answer(job.first_answer_at - job.started_at)
        elif job.has_timed_out:
            ran_s, deadline_s = job.first_loss_at - job.started_at, job.members[0].deadline_s
            busy_s = max(busy_s, self._latency.record_timeout(ran_s, deadline_s))
        self._latency.record_busy(busy_s)

    def _requeue(self, job: Job) -> None:
        """The worker died before it saw the job. Only once: reading it may be what kills."""
        for request in reversed(job.members):
            if request in job.awaited and not request.was_requeued:
                job.awaited.remove(request)
                request.worker = request.started_at = None
                request.was_requeued = True
                self.queue.appendleft(request)

    def _awaited(self) -> list[Request]:
        jobs = (worker.job for worker in self._fleet.workers if worker.job)
        return [*(r for job in jobs for r in job.members if r in job.awaited), *self.queue]

    # Health, and the end.

    def _watch_health(self, now: float) -> None:
        self._set_health(_health.assess(self._fleet, self.health))
        if self.health.state is HealthState.DEAD:
            self._dead_since = min(self._dead_since, now)
            while self.queue:
                failure = Failure("unavailable", self.health.reason)
                self._actions.append(act.Fail(self.queue.popleft(), failure))
        else:
            self._dead_since = inf

    def _set_health(self, health: _health.Health) -> None:
        previous, self.health = self.health, health
        if health.state is not previous.state and not (health.is_ok and previous.is_ok):
            level = "error" if health.state is HealthState.DEAD else None
            fields = {"state": health.state, "previous": previous.state, "message": health.reason}
            self._actions.append(act.Note(LogEvent.HEALTH_CHANGED, {"level": level, **fields}))

    def _stop_if_due(self, now: float) -> None:
        if self.health.state is HealthState.DRAINING:
            if now >= self._drain_until or not self._awaited():
                self._stop(exit_status=0)
        elif self._fleet.has_given_up or now - self._dead_since >= self._settings.exit_after_s:
            self._stop(exit_status=1)

    def _stop(self, exit_status: int) -> None:
        failure = Failure("unavailable", "The server shut down before the request had finished.")
        self._actions += [act.Fail(request, failure) for request in self._awaited()]
        self.queue.clear()
        for worker in self._fleet.workers:
            worker.job = None
        self.health, self.wake_at, self._has_stopped = _health.DRAINING, inf, True
        self._actions.append(act.Stop(exit_status))


def _deadline_exceeded(request: Request) -> Failure:
    limit = f"The deadline of {request.deadline_s:g} s passed"
    if request.is_streaming:
        message = f"{limit} between chunks, or the stream ran for over {STREAM_LIMIT_S:g} s."
        hint = "Yield chunks more often, or raise deadline_s."
    elif request.worker:
        message = f"{limit} while the handler was running."
        hint = "Speed up the line in `where`, or raise deadline_s on an asynchronous endpoint."
    else:
        message = f"{limit} before a worker was free."
        hint = "Add workers or instances, or send fewer requests at once."
    return Failure("deadline_exceeded", message, {"hint": hint})
