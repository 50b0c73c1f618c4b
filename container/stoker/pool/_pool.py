"""The supervisor of one model: it tells the scheduler what happened, and does what that says."""

import os
import time
import zlib
from math import inf
from pathlib import Path
from typing import Any, assert_never

import gevent
from gevent.event import AsyncResult, Event
from gevent.pool import Group

from stoker._errors import Failure, StartError
from stoker._logs import Level, Log
from stoker._restart_state import RestartState
from stoker._settings import Settings
from stoker._units import MB, to_mb
from stoker.host._gpu_watch import GpuWatch
from stoker.ipc import _wire as wire
from stoker.model._model import Model
from stoker.pool.io._handover import Handover
from stoker.pool.io._invocation import Invocation
from stoker.pool.io._reporter import Reporter, worker_status
from stoker.pool.io._template_link import TemplateLink
from stoker.pool.io._worker_link import WorkerLink
from stoker.pool.policy import _actions as act
from stoker.pool.policy._placement import place_workers, visible_gpus
from stoker.pool.policy._scheduler import Scheduler
from stoker.pool.policy._state import Request, Worker
from stoker.system._cgroup import Cgroup

_LAST_EXIT_S = 0.3


class Pool:
    def __init__(
        self,
        settings: Settings,
        model: Model,
        log: Log,
        restart_state: RestartState,
        temporary_folder: Path,
    ) -> None:
        self.temporary_folder = temporary_folder  # Each worker has one of its own inside it.
        self.settings = settings
        self.model = model
        self.scheduler = Scheduler(settings, time.monotonic, bool(restart_state.get("was_ready")))
        self.reporter = Reporter(log)
        self.handover = Handover(self.reporter)
        self.cgroup = Cgroup()
        self.exit_status = AsyncResult()
        self.pending_logs = Group()  # Greenlets that still have something to log.
        self._restart_state = restart_state
        self._gpus = GpuWatch(log, self._lose_gpu, restart_state.get("lost_gpus") or {})
        self._is_placed = Event()
        self._template: TemplateLink | None = None
        self._workers: dict[Worker, WorkerLink] = {}
        self._invocations: dict[Request, Invocation] = {}
        self._oom_kills_claimed = 0
        self._timer: Any = None
        self._timer_at = inf

    # For the front.

    def start(self) -> None:
        gevent.spawn(self._place_workers)
        self.step()

    def submit(self, invocation: Invocation) -> None:
        """The invocation gets its end by its deadline. Call `release` when done with it."""
        self._invocations[invocation.request] = invocation
        if self.scheduler.fleet.template.is_on_trial:
            start = invocation.body[0][: wire.SMALL_BYTES // 4] if invocation.body else b""
            invocation.request.fingerprint = zlib.crc32(start, invocation.body_bytes)
        self.scheduler.submit(invocation.request)
        # In a burst, a worker's message would not be read until every caller had been.
        for link in self._workers.values():
            link.report_free_slots()
        self.step()

    def abandon(self, invocation: Invocation, message: str) -> None:
        if not invocation.has_ended:
            self.scheduler.abandon(invocation.request, Failure("cancelled", message))
            self.step()

    def release(self, invocation: Invocation) -> None:
        self.abandon(invocation, "The caller stopped reading its reply.")
        self._invocations.pop(invocation.request, None)

    def set_paused(self, is_paused: bool) -> None:
        """While paused, requests wait in the queue, within their deadlines."""
        self.scheduler.is_paused = is_paused
        self.step()

    def drain(self, limit_s: float) -> None:
        self.scheduler.drain(limit_s)
        self.step()

    def status(self) -> dict[str, Any]:
        scheduler, template = self.scheduler, self.scheduler.fleet.template
        waiting_bytes = sum(self._invocations[request].body_bytes for request in scheduler.queue)
        return {
            "state": scheduler.health.state,
            "reason": scheduler.health.reason,
            "model": {
                "name": self.model.name,
                "folder": self.model.folder,
                "dialect": template.dialect,
            },
            "template": {
                "pid": self._template and self._template.process.pid,
                "stage": str(template.stage) if template.is_ready else None,
                "reason": template.reason,
            },
            "workers": [worker_status(w, link.process.pid) for w, link in self._workers.items()],
            "queue": {
                "length": len(scheduler.queue),
                "size_mb": to_mb(waiting_bytes),
                "max_length": self.settings.max_queue,
            },
            "gpus": self._gpus.status(),
            "events": list(self.reporter.recent_events),
        }

    # For the links.

    def step(self) -> None:
        for action in self.scheduler.step():
            self._perform(action)
        is_waiting = bool(self.scheduler.queue)
        for link in self._workers.values():
            link.process.shared.flag_waiting(is_waiting)
        if self.scheduler.wake_at < self._timer_at:
            self._set_timer()

    def note(self, level: Level, event: str, worker: Worker | None, **fields: Any) -> None:
        pid = self._workers[worker].process.pid if worker in self._workers else None
        self.reporter.worker_event(level, event, worker, pid, **fields)

    def await_load_order(self, stage: wire.PreforkStage) -> wire.Load:
        self._is_placed.wait()
        fleet = self.scheduler.fleet
        return wire.Load(
            model_dir=self.model.folder,
            device="cuda" if fleet.groups[0].placement.gpus else "cpu",
            stage=stage,
            threads=max(1, self.cgroup.cores() // max(1, fleet.capacity)),
            cleanup_peak_bytes=int(self.settings.cleanup_peak_mb * MB),
            max_batch_size=self.settings.max_batch_size,
            dialect=self.settings.dialect,
        )

    def note_worker_exit(self, pid: int, exit_code: int) -> None:
        for link in self._workers.values():
            if link.process.pid == pid:
                link.process.note_exit(exit_code)

    def forget(self, worker: Worker) -> None:
        del self._workers[worker]
        self.scheduler.fleet.worker_gone(worker, self.cgroup.free_bytes())
        self.step()

    def claim_oom_kill(self, count_at_birth: int) -> bool:
        """Whether the kernel has made a kill, in a process's lifetime, that no other explains."""
        explained = max(self._oom_kills_claimed, count_at_birth)
        if self.cgroup.oom_kills() <= explained:
            return False
        self._oom_kills_claimed = explained + 1
        return True

    def gpu_use(self, worker: Worker) -> dict[str, float]:
        own = [gpu for gpu in self._gpus.status() if gpu["uuid"] in worker.group.placement.gpus]
        sizes = ("used_mb", "total_mb") if own else ()
        return {f"gpu_{size}": sum(gpu[size] or 0 for gpu in own) for size in sizes}

    # Carrying out actions. Nothing here may block, or call `step`.

    def _perform(self, action: act.Action) -> None:
        match action:
            case act.Run(worker, job):
                self._workers[worker].run(job, [self._invocations[each] for each in job.members])
            case act.Join(worker, job, latecomers):
                self._workers[worker].join(job, [self._invocations[each] for each in latecomers])
            case act.Fail(request, failure):
                self._fail(self._invocations[request], failure)
            case act.Check(worker, kind):
                self._workers[worker].process.send([wire.frame(wire.Check(kind))])
            case act.Flag(worker, index):
                self._workers[worker].process.shared.flag_cancelled(index)
            case act.Interrupt(worker, job, insist_at):
                self._workers[worker].interrupt(job, insist_at)
            case act.Retire(worker):
                self._workers[worker].retire()
            case act.Kill(worker, event, message, request_id):
                self._workers[worker].kill(event, message, request_id)
            case act.Fork(worker):
                assert self._template
                self._workers[worker] = WorkerLink(self, worker, self._template)
            case act.StartTemplate(stage):
                self._template = TemplateLink(self, stage, after=self._template)
            case act.DiscardTemplate(overdue):
                assert self._template
                self._template.discard(overdue)
            case act.Note(level, event, worker, fields):
                self.note(level, event, worker, **fields)
                self._restart_state.set("was_ready", self.scheduler.fleet.was_ready)
            case act.Stop(exit_status):
                gevent.spawn(self._stop, exit_status)
            case _:
                assert_never(action)

    def _fail(self, invocation: Invocation, failure: Failure) -> None:
        invocation.put(failure)
        if worker := invocation.request.worker:
            self._workers[worker].report_failure(invocation, failure)
        else:
            self.reporter.failed(invocation, failure)

    def _set_timer(self) -> None:
        def ring() -> None:
            self._timer_at = inf
            self.step()

        if self._timer:
            self._timer.stop()
            self._timer.close()
        self._timer_at = self.scheduler.wake_at
        self._timer = gevent.get_hub().loop.timer(max(0.0, self._timer_at - time.monotonic()))
        self._timer.start(ring, update=True)

    def _place_workers(self) -> None:
        gpus: list[str] = []
        if self.settings.device != "cpu":
            self._gpus.start()
            gpus = visible_gpus(self._gpus.inventory(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        try:
            usable = [gpu for gpu in gpus if gpu not in self._gpus.lost]
            if gpus and not usable:
                raise StartError(f"Every GPU is lost: {'; '.join(self._gpus.lost.values())}.")
            self.scheduler.fleet.place(place_workers(self.settings, usable))
        except StartError as error:
            self.note("error", "start_failed", None, message=str(error))
            self.scheduler.fleet.has_given_up = True
        else:
            self._is_placed.set()
        self.step()

    def _lose_gpu(self, uuid: str, reason: str) -> None:
        self._restart_state.set("lost_gpus", self._gpus.lost)
        self.scheduler.gpu_lost(uuid, reason)
        self.step()

    def _stop(self, exit_status: int) -> None:
        """Let the workers exit, and then the template. Whatever is left dies with the front."""
        workers = list(self._workers.values())
        if self._template:
            self._template.dismiss()
        for link in workers:
            link.leave_quietly()
        gevent.joinall([link.listener for link in workers], timeout=wire.EXIT_LIMIT_S + 0.1)
        if self._template:
            self._template.leave_quietly()
            self.pending_logs.add(self._template.listener)
        self.pending_logs.join(timeout=_LAST_EXIT_S)
        self.exit_status.set(exit_status)
