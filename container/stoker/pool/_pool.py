"""The supervisor of one model: it tells the scheduler what happened, and does what that says."""

import os
import time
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
from stoker.ipc import wire
from stoker.ipc.parent import AsyncResult, Event
from stoker.machine import Machine
from stoker.model import Model
from stoker.pool.io import (
    HeldReplies,
    Invocation,
    LinkContext,
    Reporter,
    RootTemplate,
    SessionFiles,
    TemplateLink,
    WorkerLink,
)
from stoker.pool.policy import (
    Health,
    Placement,
    Scheduler,
    Worker,
    act,
    events,
    place_workers,
)
from stoker_handler._for_server import KV_CACHE_TOKENS, MAIN_MODULE

_LAST_EXIT_S = 0.3
_POLL_S = 0.01


class Sharing(NamedTuple):
    """What a pool is given when it is one of a server's many."""

    root: RootTemplate
    placements: list[Placement]


class Pool:
    def __init__(
        self,
        settings: ModelSettings,
        model: Model,
        machine: Machine,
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
        self.uploading = 0  # Callers that have found it, and are still to be submitted.
        self._machine = machine
        self._sharing = sharing
        files = self._session_files = SessionFiles(settings, machine.sessions_folder)
        self.session_prefix = files.terms.prefix
        self._scheduler = Scheduler(settings, time.monotonic, self, was_ready, files.terms)
        self._held_replies = HeldReplies(
            machine.replies, settings.deadline_s, log, self._set_paused
        )
        self._context = LinkContext(
            settings,
            model,
            machine,
            self.reporter,
            self._held_replies,
            files,
            self._scheduler,
            self._handle,
            self._deliver,
            self._end_turn,
            self.signature,
            is_one_of_many=sharing is not None,
        )
        self._placements = AsyncResult()
        self._template: TemplateLink | None = None
        self._reserve: TemplateLink | None = None
        self._workers: dict[Worker, WorkerLink] = {}
        self._with_news: deque[Invocation] = deque()  # Their callers' greenlets are to be woken.
        self._loop = gevent.get_hub().loop
        self._is_turn_ending = False
        self._timer: Any = None
        self._timer_at, self._lingers_until = inf, 0.0

    def start(self) -> None:
        self._machine.gpus.on_lost.append(self._lose_gpu)
        gevent.spawn(self._place_workers)
        self._step()

    # For a caller's greenlet.

    def refusal(self) -> Failure | None:
        """Why a request need not even be uploaded."""
        if self._held_replies.is_full and self.settings.overload == "refuse":
            return self._held_replies.refusal()
        return self._scheduler.health.refusal()

    def submit(self, invocation: Invocation) -> None:
        """It gets its end by its deadline. `release` a stream or a large reply once it is sent."""
        self._scheduler.submit(invocation)
        self._end_turn()

    def cancel(self, invocation: Invocation, message: str) -> None:
        if not invocation.has_ended:
            self._handle(events.Abandoned(invocation, Failure("cancelled", message)))

    def note_sent(self, invocation: Invocation, piece: bytes) -> None:
        self._held_replies.add(invocation, piece, -1)
        if invocation.paused_at < inf:
            self._pace(invocation)

    def release(self, invocation: Invocation) -> None:
        self.cancel(invocation, "The caller stopped reading its reply.")
        self._held_replies.release(invocation)

    def close_session(self, session_id: str) -> None:
        self._handle(events.SessionEnded(session_id))

    # For the scheduler.

    def is_busy_for_a_caller(self, worker: Worker) -> bool:
        return self._workers[worker].is_busy_for_a_caller()

    def has_unread(self, worker: Worker) -> bool:
        return self._workers[worker].has_unread()

    def began_at(self, invocation: Invocation) -> float | None:
        assert invocation.worker
        return self._workers[invocation.worker].began_at(invocation)

    def take_back(self, worker: Worker, invocations: list[Invocation]) -> list[Invocation]:
        return self._workers[worker].take_back(invocations)

    def must_finish(self, worker: Worker) -> bool:
        return self._workers[worker].must_finish()

    # For whoever owns the pool.

    @property
    def is_in_use(self) -> bool:
        return bool(self.uploading) or self._scheduler.has_work

    def stop(self, drain_s: float) -> None:
        """Requests have this long to finish, and so has the handler's background work."""
        self._lingers_until = time.monotonic() + drain_s
        self._handle(events.Draining(drain_s))

    def stop_after_callers(self) -> None:
        """Stop once all who have found it are answered, which their deadlines bound."""
        while self.uploading:
            gevent.sleep(_POLL_S)
        self._handle(events.Draining(inf))

    def pids(self) -> list[int]:
        return [link.process.pid for link in self._links() if link.process.pid]

    def note_free_memory(self, free_bytes: int) -> None:
        self._handle(events.HostMemoryChanged(free_bytes))

    def close(self) -> None:
        """Once it has stopped: return when every process of the pool has gone."""
        self._machine.gpus.on_lost.remove(self._lose_gpu)
        links = self._links()
        for link in links:
            link.process.kill()
        gevent.joinall([link.listener for link in links])
        self._session_files.remove_all()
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
        scheduler, queue = self._scheduler, self._scheduler.waiting()
        waiting_bytes = sum(request.body_bytes for request in queue)
        template_pid = self._template.process.pid if self._template else None
        return Status(
            pid=os.getpid(),
            state=self.health.state,
            reason=self.health.reason,
            model=ModelStatus(self.model.name, self.model.folder, scheduler.dialect),
            template=scheduler.template_status(template_pid),
            workers=scheduler.worker_statuses(),
            standbys=scheduler.standby_statuses(),
            queue=QueueStatus(
                len(queue), to_mb(waiting_bytes), self.settings.max_queue, scheduler.count_active()
            ),
            sessions=scheduler.sessions.status(),
            gpus=self._machine.gpus.status(),
            events=tuple(self.reporter.recent_events),
        )

    def _links(self) -> list[WorkerLink | TemplateLink]:
        return [*self._workers.values(), *filter(None, [self._template, self._reserve])]

    def _handle(self, event: events.Event) -> None:
        self._scheduler.handle(event)
        self._step()

    def _end_turn(self) -> None:
        """Many requests and replies can come in one turn of the loop, and share one step."""
        if not self._is_turn_ending:
            self._is_turn_ending = True
            self._loop.run_callback(self._finish_turn)

    def _finish_turn(self) -> None:
        self._step()  # First, so that no worker waits while callers are answered.
        self._is_turn_ending = False
        for _ in range(len(self._with_news)):
            self._with_news.popleft().wake()

    def _step(self) -> None:
        for action in self._scheduler.step():
            self._perform(action)
        if self._scheduler.wake_at < self._timer_at:
            self._set_timer()

    def _deliver(
        self, invocation: Invocation, pieces: list[bytes], failure: Failure | None
    ) -> None:
        invocation.pieces += pieces
        invocation.failure = failure
        if invocation.is_reply_held:
            for piece in pieces:
                self._held_replies.add(invocation, piece)
            if not invocation.has_ended:
                self._pace(invocation)
        self._with_news.append(invocation)
        self._end_turn()

    def _pace(self, stream: Invocation) -> None:
        was_ahead = stream.paused_at < inf
        if self._held_replies.is_ahead(stream, was_ahead) != was_ahead and not stream.has_ended:
            assert stream.worker
            self._workers[stream.worker].pause_stream(stream, not was_ahead)
            self._scheduler.handle(events.StreamPaused(stream, not was_ahead))
            self._end_turn()

    def _set_paused(self, is_paused: bool) -> None:
        self._scheduler.handle(events.Paused(is_paused))
        self._end_turn()

    def _perform(self, action: act.Action) -> None:
        """Nothing here may block, or tell the scheduler anything."""
        match action:
            case act.Send():
                self._workers[action.worker].send(action.requests)
                self._machine.memory_watch.wake()
            case act.Fail(invocation, failure):
                assert isinstance(invocation, Invocation)
                invocation.has_ended = True
                self._deliver(invocation, [], failure)
                if link := invocation.worker and self._workers.get(invocation.worker):
                    link.fail(invocation, failure)
                else:
                    self.reporter.failed(invocation, failure)
            case act.Check(worker, kind):
                self._workers[worker].process.send([wire.frame(wire.Check(kind))])
            case act.Interrupt(worker, insists):
                self._workers[worker].interrupt(insists=insists)
            case act.Tell(worker, message):
                if link := self._workers.get(worker):
                    link.tell(message)
            case act.Cancel(worker, invocation, insists):
                assert isinstance(invocation, Invocation)
                self._workers[worker].cancel(invocation, insists=insists)
            case act.RemoveSessionFile(key):
                self._session_files.remove(key)
            case act.Hurry(worker):
                self._workers[worker].hurry()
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
                self._machine.memory_watch.wake()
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
            case act.ReserveTemplate():
                assert self._template
                self._reserve, self._template = self._template, None
                self._reserve.is_dismissed = True
            case act.EndReserve(is_restored):
                assert self._reserve
                if is_restored:
                    self._template = self._reserve
                    self._template.restore()
                else:
                    self._reserve.discard(None)
                self._reserve = None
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
            self._step()

        if self._timer:
            self._timer.stop()
            self._timer.close()
        self._timer_at = self._scheduler.wake_at
        self._timer = self._loop.timer(max(0.0, self._timer_at - time.monotonic()))
        self._timer.start(ring, update=True)

    def _lose_gpu(self, uuid: str, reason: str) -> None:
        self._handle(events.GpuLost(uuid, reason))

    def _place_workers(self) -> None:
        try:
            if self._sharing:
                placements = self._sharing.placements
            else:
                gpus = [] if self.settings.device == "cpu" else self._machine.usable_gpus()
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
            or max(1, self._machine.cgroup.cores() // max(1, self.capacity)),
            overrides_threads=bool(self.settings.threads),
            cleanup_peak_bytes=int(self.settings.cleanup_peak_mb * MB),
            max_batch_size=self.settings.max_batch_size,
            dialect=self.settings.dialect,
            gpus=tuple(gpu for each in placements for gpu in each.gpus),
            gpus_per_worker=len(first.gpus),
            workers_per_gpu=first.workers + first.spares,
            model_name=self.model.name if self._sharing else None,
            environ={
                **self.model.environ,
                **({MAIN_MODULE: main_module} if main_module else {}),
                KV_CACHE_TOKENS: str(self.settings.kv_cache_tokens),
            },
        )

    def _shut_down(self, exit_status: int) -> None:
        """Let the workers exit, and then the template. Whatever is left dies with the front."""
        workers = list(self._workers.values())
        if self._template:
            self._template.is_dismissed = True
        for link in workers:
            link.leave_quietly()
        listeners = [link.listener for link in workers]
        # A second signal may cut the time short.
        while not all(each.dead for each in listeners) and time.monotonic() < self._lingers_until:
            gevent.joinall(listeners, timeout=_POLL_S)
        for link in workers:
            link.hurry()
        gevent.joinall(listeners, timeout=wire.EXIT_LIMIT_S + 0.1)
        if self._template:
            self._template.process.hang_up()
            self.reporter.pending.add(self._template.listener)
        self.reporter.pending.join(timeout=_LAST_EXIT_S)
        self.exit_status.set(exit_status)
