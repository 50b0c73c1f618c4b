"""The supervisor of one model: it tells the scheduler what happened, and does what that says."""

import os
import time
import zlib
from collections import deque
from functools import partial
from math import inf
from typing import Any, NamedTuple, assert_never

import gevent

from stoker._logs import Log
from stoker.common import (
    MB,
    Failure,
    LogEvent,
    ModelSettings,
    ModelStatus,
    QueueStatus,
    StartError,
    Status,
    to_mb,
)
from stoker.host import Host
from stoker.ipc import wire
from stoker.ipc.parent import AsyncResult, Event
from stoker.model import Model
from stoker.pool.io import (
    Handover,
    Invocation,
    LinkContext,
    Reporter,
    RootTemplate,
    TemplateLink,
    WorkerLink,
)
from stoker.pool.policy import (
    Health,
    Placement,
    Request,
    Scheduler,
    Worker,
    act,
    events,
    place_workers,
)
from stoker_handler._protocol import MAIN_MODULE

_LAST_EXIT_S = 0.3
_POLL_S = 0.01
_FINGERPRINT_BYTES = 16 * 1024


class Sharing(NamedTuple):
    """What a pool is given when it is one of a server's many."""

    root: RootTemplate
    placements: list[Placement]


class Pool:
    def __init__(
        self,
        settings: ModelSettings,
        model: Model,
        host: Host,
        log: Log,
        *,
        was_ready: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        self.settings = settings
        self.model = model
        self.reporter = Reporter(log)
        self.signature: dict[str, Any] = {}  # Its inputs and outputs, where they are known.
        self.has_started = Event()  # Set when a worker is first ready.
        self.exit_status = AsyncResult()  # Set when the pool has stopped: 1 if it gave up.
        self.callers = 0  # Those that are uploading to it, or waiting for it.
        self._host = host
        self._sharing = sharing
        self._scheduler = Scheduler(settings, time.monotonic, was_ready)
        handover, is_one_of_many = Handover(self.reporter), sharing is not None
        self._context = LinkContext(
            settings,
            model,
            host,
            self.reporter,
            handover,
            self._handle,
            self.signature,
            is_one_of_many,
        )
        self._actions: deque[act.Action] = deque()
        self._placements = AsyncResult()
        self._template: TemplateLink | None = None
        self._workers: dict[Worker, WorkerLink] = {}
        self._invocations: dict[Request, Invocation] = {}
        self._timer: Any = None
        self._timer_at = inf

    def start(self) -> None:
        self._host.gpus.on_lost.append(self._lose_gpu)
        gevent.spawn(self._place_workers)
        self._handle(events.Event())

    def submit(self, invocation: Invocation) -> None:
        """The invocation gets its end by its deadline. Call `release` when done with it."""
        self._invocations[invocation.request] = invocation
        if self._scheduler.needs_fingerprints:
            start = invocation.body[0][:_FINGERPRINT_BYTES] if invocation.body else b""
            invocation.request.fingerprint = zlib.crc32(start, invocation.body_bytes)
        self._handle(events.Submitted(invocation.request))
        # In a burst, a worker's message would not be read until every caller had been.
        for link in list(self._workers.values()):
            link.report_free_slots()

    def cancel(self, invocation: Invocation, message: str) -> None:
        if not invocation.has_ended:
            self._handle(events.Abandoned(invocation.request, Failure("cancelled", message)))

    def release(self, invocation: Invocation) -> None:
        self.cancel(invocation, "The caller stopped reading its reply.")
        self._invocations.pop(invocation.request, None)

    def set_paused(self, is_paused: bool) -> None:
        """While paused, requests wait in the queue, within their deadlines."""
        self._handle(events.Paused(is_paused))

    def stop(self, drain_s: float) -> None:
        self._handle(events.Draining(drain_s))

    def stop_after_callers(self) -> None:
        """Wait for those that have found it, within their deadline, and then stop."""
        give_up_at = time.monotonic() + self.settings.deadline_s
        while self.callers and time.monotonic() < give_up_at:
            gevent.sleep(_POLL_S)
        self.stop(0)

    def note_free_memory(self, free_bytes: int) -> None:
        self._handle(events.HostMemoryChanged(free_bytes))

    def close(self) -> None:
        """Once it has stopped: return when every process of the pool has gone."""
        self._host.gpus.on_lost.remove(self._lose_gpu)
        links = [*self._workers.values(), *filter(None, [self._template])]
        for link in links:
            link.process.kill()
        gevent.joinall([link.listener for link in links])
        if self._timer:
            self._timer.stop()
            self._timer.close()

    def largest_peaks_bytes(self) -> tuple[int, int]:
        """What its largest request has needed, on the host and on a GPU."""
        return self._scheduler.largest_peaks_bytes()

    @property
    def health(self) -> Health:
        return self._scheduler.health

    @property
    def capacity(self) -> int:
        return self._scheduler.capacity

    def status(self) -> Status:
        scheduler, queue = self._scheduler, self._scheduler.queue
        waiting_bytes = sum(self._invocations[request].body_bytes for request in queue)
        template_pid = self._template.process.pid if self._template else None
        return Status(
            pid=os.getpid(),
            state=self.health.state,
            reason=self.health.reason,
            model=ModelStatus(self.model.name, self.model.folder, scheduler.dialect),
            template=scheduler.template_status(template_pid),
            workers=scheduler.worker_statuses(),
            standbys=scheduler.standby_statuses(),
            queue=QueueStatus(len(queue), to_mb(waiting_bytes), self.settings.max_queue),
            gpus=self._host.gpus.status(),
            events=tuple(self.reporter.recent_events),
        )

    def _handle(self, event: events.Event) -> None:
        # An action may cause an event, whose own actions must wait their turn.
        self._actions += self._scheduler.handle(event)
        waiting = len(self._scheduler.queue)
        for link in self._workers.values():
            link.process.shared.note_waiting(waiting)
        while self._actions:
            self._perform(self._actions.popleft())
        if self._scheduler.wake_at < self._timer_at:
            self._set_timer()

    def _perform(self, action: act.Action) -> None:
        """Nothing here may block."""
        match action:
            case act.Deliver():
                self._workers[action.worker].deliver(self._invocations[action.request], action.part)
            case act.Run(worker, job):
                self._workers[worker].run(job.id, [self._invocations[r] for r in job.members])
            case act.Join(worker, job, latecomers):
                self._workers[worker].join(job.id, [self._invocations[r] for r in latecomers])
            case act.Fail(request, failure):
                invocation = self._invocations[request]
                invocation.put(failure)
                if request.worker:
                    self._workers[request.worker].report_failure(invocation, failure)
                else:
                    self.reporter.failed(invocation, failure)
            case act.Check(worker, kind):
                self._workers[worker].process.send([wire.frame(wire.Check(kind))])
            case act.Flag(worker, index):
                self._workers[worker].process.shared.flag_cancelled(index)
            case act.Interrupt(worker, job, insist_at):
                self._workers[worker].interrupt(job.id, insist_at)
            case act.Retire(worker):
                self._workers[worker].retire()
            case act.Kill(worker, event, fields):
                self._workers[worker].kill(event, fields)
            case act.Fork(worker):
                assert self._template
                link = WorkerLink(self._context, action, self._template, self._workers.pop)
                self._workers[worker] = link
            case act.Proceed(worker):
                self._workers[worker].process.send([wire.frame(wire.Proceed())])
            case act.Drop(worker):
                self._workers[worker].drop()
            case act.FlagStandby(worker, has_standby):
                self._workers[worker].process.shared.flag_standby(has_standby)
            case act.StartTemplate(stage):
                order = partial(self._await_load_order, stage)
                root = self._sharing.root if self._sharing else None
                self._template = TemplateLink(self._context, order, self._template, root)
            case act.DiscardTemplate(overdue):
                assert self._template
                self._template.discard(overdue)
            case act.Note(event, fields):
                self.reporter.note(event, **fields)
                if event is LogEvent.WORKER_READY:
                    self.has_started.set()
            case act.Stop(exit_status):
                gevent.spawn(self._shut_down, exit_status)
            case _:
                assert_never(action)

    def _set_timer(self) -> None:
        def ring() -> None:
            self._timer_at = inf
            self._handle(events.Event())

        if self._timer:
            self._timer.stop()
            self._timer.close()
        self._timer_at = self._scheduler.wake_at
        self._timer = gevent.get_hub().loop.timer(max(0.0, self._timer_at - time.monotonic()))
        self._timer.start(ring, update=True)

    def _lose_gpu(self, uuid: str, reason: str) -> None:
        self._handle(events.GpuLost(uuid, reason))

    def _place_workers(self) -> None:
        try:
            if self._sharing:
                placements = self._sharing.placements
            else:
                gpus = [] if self.settings.device == "cpu" else self._host.usable_gpus()
                placements = place_workers(self.settings, gpus)
            self._handle(events.Placed(placements))
            self._placements.set(placements)
        except StartError as error:
            self._handle(events.CannotStart(str(error)))

    def _await_load_order(self, stage: wire.PreforkStage) -> wire.Load:
        placements: list[Placement] = self._placements.get()
        main_module = self.settings.main_module
        first = placements[0]  # No other has more workers.
        return wire.Load(
            model_dir=self.model.folder,
            device="cuda" if first.gpus else "cpu",
            stage=stage,
            threads=self.settings.threads
            or max(1, self._host.cgroup.cores() // max(1, self.capacity)),
            overrides_threads=bool(self.settings.threads),
            cleanup_peak_bytes=int(self.settings.cleanup_peak_mb * MB),
            max_batch_size=self.settings.max_batch_size,
            dialect=self.settings.dialect,
            gpus=tuple(gpu for each in placements for gpu in each.gpus),
            gpus_per_worker=len(first.gpus),
            workers_per_gpu=first.workers + first.spares,
            model_name=self.model.name if self._sharing else None,
            environ={**self.model.environ, **({MAIN_MODULE: main_module} if main_module else {})},
        )

    def _shut_down(self, exit_status: int) -> None:
        """Let the workers exit, and then the template. Whatever is left dies with the front."""
        workers = list(self._workers.values())
        if self._template:
            self._template.is_dismissed = True
        for link in workers:
            link.leave_quietly()
        gevent.joinall([link.listener for link in workers], timeout=wire.EXIT_LIMIT_S + 0.1)
        if self._template:
            self._template.process.hang_up()
            self.reporter.pending.add(self._template.listener)
        self.reporter.pending.join(timeout=_LAST_EXIT_S)
        self.exit_status.set(exit_status)
