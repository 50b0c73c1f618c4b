"""The scheduler: which request runs where, and when work must stop. No I/O.

Tell it what happens, and then carry out the actions that `step` returns. One step may follow many
events. Step again no later than `wake_at`. These always hold:

- A submitted request ends exactly once, by its deadline: with a Fail, or its worker's last reply.
- A request begins on one worker only, unless it shared a batch that crashed.
- A session's calls run one at a time, in order, and each finds what the last one left.
- A worker is interrupted only when no caller waits for anything that it has begun.
- Health is good only while some worker can serve or is on its way.
"""

from collections.abc import Callable
from math import inf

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
from stoker.pool.policy._dispatch import Dispatcher
from stoker.pool.policy._fitness import Fitness
from stoker.pool.policy._fleet import Fleet
from stoker.pool.policy._health import HealthState
from stoker.pool.policy._sessions import Sessions, SessionTerms
from stoker.pool.policy._state import STREAM_LIMIT_S, Inboxes, Request, Worker, WorkerState
from stoker.pool.policy._stopping import Stopper

# Deadlines wake the scheduler exactly. Everything else can be this late.
TICK_S = 0.05
_LONGEST_REST_S = 5.0
_FROZEN_S = 2.0  # For a worker that begins nothing.
_CACHE_LIFE_S = 1.0  # In an idle worker.
# How long a reader that has fallen behind may keep a worker from other requests.
_SLOW_READER_S = 5.0
_IDLE, _BUSY, _INTERRUPTED = WorkerState.IDLE, WorkerState.BUSY, WorkerState.INTERRUPTED


class Scheduler:
    def __init__(
        self,
        settings: ModelSettings,
        clock: Callable[[], float],
        inboxes: Inboxes,
        was_ready: bool = False,
        session_terms: SessionTerms | None = None,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._actions: list[act.Action] = []
        self._dead_since = self._drain_until = inf
        self._has_stopped = self._is_resting = False
        self.sessions = Sessions(settings, session_terms or SessionTerms(), clock, self._actions)
        self._fleet = Fleet(settings, clock, self._actions, self.sessions, was_ready)
        self._fitness = Fitness(settings, clock, self._fleet, self.sessions)
        self._dispatcher = Dispatcher(settings, self._fleet, self.sessions, inboxes, self._actions)
        self._queue, self.waiting = self._dispatcher.queue, self._dispatcher.waiting
        self._stopper = Stopper(
            settings, self._fleet, self._dispatcher, inboxes, self._actions, self._kill
        )
        self.health = _health.assess(self._fleet, _health.STARTING)
        self.wake_at = clock()

    # Every request brings these two, so they are calls and not events.

    def submit(self, request: Request) -> None:
        now = request.queued_at = self._clock()
        failure = self.health.refusal() or self._refusal(request, now)
        if request.session_call and not failure:
            failure = self.sessions.admit(request, request.session_call)
        if failure:
            self._fail(request, failure)
        else:
            self._queue.append(request)
            self.wake_at = min(self.wake_at, request.deadline_at)

    def replied(
        self,
        worker: Worker,
        request: Request,
        status: int,
        end: wire.End | None,
        is_no_fault: bool = False,
    ) -> bool:
        """A part of a reply has come: the last, if it has an `end`. True if a caller awaits it.

        An error that `is_no_fault` says nothing against the worker.
        """
        if request.worker is not worker or request not in worker.requests:
            return False
        is_awaited = request.is_awaited
        self._dispatcher.has_begun(request)
        if status < 400:
            self._fleet.template.has_answered |= worker.stage == self._fleet.template.stage
        if not end:
            request.is_streaming = True
            if worker.concurrency and is_awaited:  # It is alive, however its other requests fare.
                worker.failures = 0
            self._time_stream(request)
            return is_awaited
        request.is_awaited = False
        self._dispatcher.usual.record(
            end.work_s, is_cold=not (worker.usage.requests or worker.is_warm)
        )
        worker.usage.requests += 1
        if status < 400:
            self._stopper.grace.note_answer(worker, end.work_s)
            self._fleet.failures.note_success(worker, is_awaited)
        elif is_awaited and not is_no_fault:
            worker.worst_status = max(worker.worst_status, status)
        is_answered = is_awaited or request.was_read_whole
        self._leave(worker, request, status if is_answered else None, pauses=end.pauses)
        return is_awaited

    def handle(self, event: events.Event) -> None:
        match event:
            case events.WorkerSaid(worker, message) if worker.is_standby:
                self._fleet.standbys.said(worker, message)
            case events.WorkerDied(worker, failure) if worker.is_standby:
                self._fleet.standbys.died(worker, failure.message)
            case events.WorkerGone(worker) if worker.is_standby:
                self._fleet.standbys.gone(worker)
            case events.WorkerSaid(worker, message, host_free_bytes):
                self._worker_said(worker, message, host_free_bytes)
            case events.Skipped(worker, request) if request in worker.requests:
                request.started_at = None
                self._leave(worker, request, None, pauses=False)
            case events.SessionsUsed(worker, request, news) if request in worker.requests:
                if (refusal := self.sessions.used(worker, request, news)) and request.is_awaited:
                    self._cancel(request, refusal)
            case events.SessionEnded(session_id, loss):
                self.sessions.close(session_id, loss)
            case events.Abandoned(request, failure) if request.is_awaited:
                self._cancel(request, failure)
            case events.StreamPaused(request, is_paused):
                request.paused_at = self._clock() if is_paused else inf
                self._time_stream(request)
            case events.Paused(is_paused):
                self._dispatcher.is_paused = is_paused
            case events.WorkerDied(worker, failure) if worker.state is not WorkerState.EXITING:
                self._died(worker, failure)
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

    def step(self) -> list[act.Action]:
        if not self._has_stopped:
            now, fleet = self._clock(), self._fleet
            if is_due := now >= self.wake_at:
                self._keep_time(now)
            for worker in fleet.workers:
                if worker.has_lost_a_caller:
                    due_at = self._stopper.stop_unwanted(worker, now, is_due)
                    self.wake_at = min(self.wake_at, due_at)
            if fleet.has_changed:
                self._reconcile(now)
            due_at = self._dispatcher.dispatch(self._free_workers(now), now)
            if fleet.has_changed:  # A worker has been sent the last of its max_requests.
                self._reconcile(now)
            self.wake_at = min(self.wake_at, due_at)
            if is_due or self._is_resting:
                self._rest_if_idle(now)
            self._stop_if_due(now)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    # What may be asked.

    @property
    def capacity(self) -> int:
        return self._fleet.capacity

    @property
    def dialect(self) -> str | None:
        return self._fleet.template.dialect

    @property
    def has_work(self) -> bool:
        return bool(self._queue) or any(worker.requests for worker in self._fleet.workers)

    def count_active(self) -> int:
        return len(self._queue) + sum(len(worker.requests) for worker in self._fleet.workers)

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
        workers = *self._fleet.workers, *self._fleet.lingering
        return tuple(worker.status(self._clock()) for worker in workers)

    def standby_statuses(self) -> tuple[StandbyStatus, ...]:
        standbys = (group.standby for group in self._fleet.groups)
        return tuple(self._fleet.standbys.status(each) for each in standbys if each)

    # Requests.

    def _refusal(self, request: Request, now: float) -> Failure | None:
        queue, limit, workers = self._queue, self._settings.max_queue, self._fleet.workers
        count = len(queue)
        for worker in workers:
            count += len(worker.requests)
        if count < limit and not (queue and _admission.is_long(now - queue[0].queued_at, request)):
            return None
        places = self._fleet.concurrency
        busy = sum(min(len(worker.requests), places) for worker in workers)
        if len(queue) < (free := max(1, self._fleet.capacity) * places - busy):
            return None
        if count >= limit and len(self.waiting()) - free >= limit:
            return Failure(
                "overloaded", f"The queue is full: max_queue is {limit}. Try again later."
            )
        # A call that must wait for its own session or worker says nothing of the wait for others.
        oldest = next(
            (each for each in queue if not (each.session and each.session.is_bound)), None
        )
        if oldest and self._settings.overload == "refuse":
            return _admission.refusal_on_arrival(request, oldest, now)
        return None

    def _time_stream(self, request: Request) -> None:
        """Start the wait for a stream's next chunk. Waiting for its reader does not count."""
        began_at = request.started_at or request.arrived_at
        next_at = inf if request.paused_at < inf else self._clock() + request.deadline_s
        request.deadline_at = min(next_at, began_at + max(STREAM_LIMIT_S, request.deadline_s))
        self.wake_at = min(self.wake_at, request.deadline_at)

    def _leave(self, worker: Worker, request: Request, status: int | None, *, pauses: bool) -> None:
        """`status` is what its caller is given, if it has one."""
        del worker.requests[request]
        if request.session or request.opened_session:
            self.sessions.left(worker, request, status)
        worker.progressed_at = worker.worked_at = self._clock()
        if worker.state is WorkerState.CHECKING:
            return
        if pauses:
            self._fleet.begin_check(worker)
            self._dispatcher.take_back(worker)
        elif not worker.requests:
            self._fitness.worker_rested(worker)
        elif worker.state is _INTERRUPTED:  # What it does next gets a grace period of its own.
            self._fleet.enter(worker, _BUSY)

    def _fail(self, request: Request, failure: Failure) -> None:
        request.is_awaited = False
        self._actions.append(act.Fail(request, failure))
        # A stream may turn out to have had nothing more to send.
        if (request.session or request.opened_session) and not request.is_streaming:
            self.sessions.unanswered(request, has_begun=request.started_at is not None)

    def _cancel(self, request: Request, failure: Failure) -> None:
        if worker := request.worker:
            self._dispatcher.has_begun(request)
            worker.has_lost_a_caller = True
        else:
            self._queue.remove(request)
        self._fail(request, failure)

    def _awaited(self) -> list[Request]:
        sent = (each for worker in self._fleet.workers for each in worker.requests)
        return [*(each for each in sent if each.is_awaited), *self._queue]

    # Workers.

    def _worker_said(self, worker: Worker, message: wire.Message, host_free_bytes: int) -> None:
        match message:
            case wire.Done(memory, fault) if worker.state is WorkerState.CHECKING:
                unanswered = "The handler stopped without answering this request. Try again."
                self._evacuate(worker, Failure("handler_error", unanswered))
                if fault and fault.reason == wire.INTERRUPTED and not worker.concurrency:
                    self._stopper.grace.note_interruption(worker, self._clock())
                self._fitness.worker_reported(worker, memory, fault)
            case wire.Report(memory, fault) if worker.state is _BUSY:
                self._fitness.busy_worker_reported(worker, memory, fault)
            case wire.SessionSaved():
                self.sessions.saved(worker, message)
            case wire.Split(size, text):
                self._fleet.note(LogEvent.BATCH_SPLIT, worker, batch_size=size, message=text)
            case wire.Forked(pid):
                worker.pid, worker.fork_s = pid, self._clock() - worker.since
            case wire.Ready():
                self._fleet.worker_ready(worker, message, host_free_bytes)
            case wire.LoadFailed(text, details):
                self._fleet.worker_failed_to_load(worker, text, details)
            case wire.Tainted():
                self._fleet.worker_found_stale(worker, message)
            case wire.Lingering():
                self._fleet.worker_lingers(worker)

    def _died(self, worker: Worker, failure: Failure) -> None:
        running = [each for each in worker.requests if self._dispatcher.has_begun(each)]
        details, had_work = failure.details, bool(worker.requests)
        if running:
            details = details | {"request_id": running[0].id}
        elif had_work and (first := next(iter(worker.requests))):
            # Reading it may be what kills, so it gets only one more chance.
            if first.was_requeued and first.is_awaited:
                self._fail(first, failure)
            first.was_requeued = True
        self._dispatcher.take_back(worker)
        if len(running) > 1 and not worker.concurrency:
            self._run_again_alone(worker, running, failure.message)
        self._evacuate(worker, failure)
        self._fleet.worker_died(worker, failure.message, details, had_work=had_work)

    def _run_again_alone(self, worker: Worker, batch: list[Request], message: str) -> None:
        """Those that can still be answered in time. Any of them may be the cause."""
        answer_at = self._clock() + worker.start_s + self._dispatcher.usual.seconds()
        suspects = [
            r
            for r in batch
            if r.is_awaited and not (r.is_streaming or r.session) and answer_at < r.deadline_at
        ]
        for request in reversed(suspects):
            request.is_suspect = True
            request.queued_at = self._clock()  # Its time in the batch is no sign of overload.
            self._dispatcher.requeue(request)
        if suspects:
            self._fleet.note(LogEvent.BATCH_SPLIT, worker, batch_size=len(batch), message=message)

    def _kill(self, worker: Worker, failure: Failure) -> None:
        guilty = next(iter(worker.requests), None)
        self._evacuate(worker, failure)
        self._fleet.kill(worker, failure.message, guilty)

    def _evacuate(self, worker: Worker, failure: Failure) -> None:
        """Empty the worker, failing whoever waits for what it has begun."""
        self._dispatcher.take_back(worker)
        for request in worker.requests:
            if request.is_awaited:
                worker.worst_status = failure.status
                self._fail(request, failure)
            self.sessions.unanswered(request, has_begun=True)
        worker.requests.clear()
        worker.has_lost_a_caller = False

    def _free_workers(self, now: float) -> list[Worker]:
        """The idle ones that are not due for a check or a cleanup."""
        free = []
        for worker in self._fleet.workers:
            if worker.state is not _IDLE:
                continue
            has_work = bool(self._queue) and not worker.is_spare and not self._dispatcher.is_paused
            # Requests come first, unless they are all that keeps a failing worker from its check.
            if now >= worker.check_at and not (has_work and worker.has_succeeded_since_check):
                worker.check_at = now + self._settings.health_interval_s
                worker.has_succeeded_since_check = False
                self._fleet.order_check(worker, "health")
            elif (
                worker.usage.memory.holds_cache
                and not has_work
                and now - worker.worked_at >= _CACHE_LIFE_S
            ):
                self._fleet.order_check(worker, "clean_up")
            elif not worker.is_spare:
                free.append(worker)
        return free

    # Time, and stopping work.

    def _keep_time(self, now: float) -> None:
        wake_at = min(now + TICK_S, self._drain_until)
        ready = (each for each in self._queue if not (each.session and each.session.is_in_use))
        wanted_since = next((each.queued_at for each in ready), inf)
        for request in self._awaited():
            if not request.is_awaited:  # It went with the session of one before it.
                continue
            due_at = request.deadline_at
            if self._dispatcher.has_begun(request) and not request.is_streaming:
                due_at = min(due_at, (request.started_at or now) + request.deadline_s)
            if now >= due_at:
                self._time_out(request, now)
            elif now >= max(request.paused_at, wanted_since) + _SLOW_READER_S:
                message = (
                    "The stream was read too slowly, while others waited for its worker. "
                    "Read it as it arrives."
                )
                self._cancel(request, Failure("overloaded", message))
            else:
                wake_at = min(wake_at, due_at)
        for worker in self._fleet.workers:
            if worker.state is WorkerState.CHECKING and now >= worker.limit_at:
                limit_s = worker.limit_at - worker.since
                message = (
                    f"The worker took over {limit_s:.1f} s to check its health or free "
                    "memory. Speed up the line in `where`, or raise health_timeout_s."
                )
                self._kill(worker, Failure("worker_died", message))
            elif worker.state is _BUSY and now - worker.progressed_at > _FROZEN_S:
                self._relieve_if_frozen(worker)
        self.sessions.keep_time(now)
        self.wake_at, self._fleet.has_changed = wake_at, True

    def _relieve_if_frozen(self, worker: Worker) -> None:
        """Others take what it has not begun. Only once, in case it is just slow to read a body."""
        requests = list(worker.requests)
        if self._fleet.capacity > 1 and not any(
            each.was_requeued or self._dispatcher.has_begun(each) for each in requests
        ):
            for request in requests:
                request.was_requeued = True
            self._dispatcher.take_back(worker)
            if not worker.requests:
                self._fleet.order_check(worker, "health")

    def _time_out(self, request: Request, now: float) -> None:
        # A deadline that its caller or the queue made short says nothing against the worker.
        ran_s = request.deadline_s if request.is_streaming else now - (request.started_at or now)
        if request.worker and ran_s >= self._settings.deadline_s / 2:
            request.worker.worst_status = 504
        elif 0 < ran_s < request.deadline_s / 2:
            self._dispatcher.usual.note_late_start()
        self._cancel(request, request.timeout())

    def _rest_if_idle(self, now: float) -> None:
        """Stop ticking until the next health check, so that an idle model costs nothing."""
        workers = self._fleet.workers
        self._is_resting = (
            not (self._queue or self.sessions.unsaved)
            and self.health.state is HealthState.SERVING
            and self._fleet.is_settled()
            and all(worker.is_at_rest for worker in workers)
        )
        if self._is_resting:
            due_at = min(self.sessions.next_expiry_at, *(worker.check_at for worker in workers))
            self.wake_at = min(now + _LONGEST_REST_S, due_at)
        else:
            self.wake_at = min(self.wake_at, now + TICK_S)

    # Health, and the end.

    def _reconcile(self, now: float) -> None:
        self._fleet.reconcile(is_queue_empty=not self._queue)
        self._fleet.has_changed = False
        self._set_health(_health.assess(self._fleet, self.health))
        if self.health.state is HealthState.DEAD:
            self._dead_since = min(self._dead_since, now)
            while self._queue:
                self._fail(self._queue.popleft(), Failure("unavailable", self.health.reason))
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
            if now >= self._drain_until or not self.has_work:
                self._stop(exit_status=0)
        elif self._fleet.has_given_up or now - self._dead_since >= self._settings.exit_after_s:
            self._stop(exit_status=1)

    def _stop(self, exit_status: int) -> None:
        failure = Failure(
            "unavailable", "The server shut down before the request had finished. Send it again."
        )
        awaited = self._awaited()
        self._queue.clear()
        for request in awaited:
            self._fail(request, failure)
        for worker in self._fleet.workers:
            worker.requests.clear()
        self.sessions.lose_all()
        self.health, self.wake_at, self._has_stopped = _health.DRAINING, inf, True
        self._actions.append(act.Stop(exit_status))
