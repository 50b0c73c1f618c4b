"""The front's end of its conversation with one worker."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import gevent
import psutil

from stoker._errors import Failure
from stoker._units import to_mb
from stoker.ipc import _wire as wire
from stoker.ipc.parent._exit_reason import explain_stack
from stoker.pool.io._invocation import Invocation, Part
from stoker.pool.io._link import EXIT_STATUS_WAIT_S, Link
from stoker.pool.io._reporter import memory_fields
from stoker.pool.io._template_link import FORK_WAIT_S, TemplateLink
from stoker.pool.policy._state import Job, Worker, WorkerState

if TYPE_CHECKING:
    from stoker.pool._pool import Pool

_LATE = object()
_STACK_WAIT_S = 1.0
# The exception is lost if it is raised in a __del__, or swallowed by a bare `except`.
_SIGNAL_INTERVAL_S = 0.1
_FIRST_SIGNAL_INTERVAL_S = 0.02
_LAST_STOP_WAIT_S = 0.3


class WorkerLink(Link):
    def __init__(self, pool: Pool, worker: Worker, template: TemplateLink) -> None:
        super().__init__(pool, worker)
        self._worker = worker
        self._template = template
        self._answer_fields: dict[str, Any] | None = None  # Shared by replies that come together.
        self._members: dict[str, Invocation] = {}
        self.process.fork_from(template.process)
        self._temporary_folder = str(pool.temporary_folder / str(worker.id))
        self._job: Job | None = None  # Until the worker says that it is done.
        trusts_helpers = pool.settings.on_cancel == "keep"
        gpus = worker.group.placement.gpus
        start = wire.Start(gpus, self._temporary_folder, os.getpid(), trusts_helpers)
        self.process.send([wire.frame(start)])
        self.listener = gevent.spawn(self._listen)

    # Actions.

    def run(self, job: Job, invocations: list[Invocation]) -> None:
        self._job, self._members, self._answer_fields = job, {}, None
        self.join(job, invocations)

    def join(self, job: Job, invocations: list[Invocation]) -> None:
        self.process.shared.clear_flags(len(self._members), len(invocations))
        parts = []
        for invocation in invocations:
            request = invocation.request
            self._members[request.id] = invocation
            head = wire.JobMember(
                request.id, invocation.headers, request.deadline_at, request.deadline_s
            )
            parts += [wire.frame(head, invocation.body_bytes), *invocation.body]
        parts.append(wire.frame(wire.Run(job.id)))
        self.process.send(parts)

    def interrupt(self, job: Job, insist_at: float) -> None:
        self.process.shared.ask_to_interrupt(job.id, insist_at)
        self.process.signal()
        gevent.spawn_later(_FIRST_SIGNAL_INTERVAL_S, self._keep_signalling, job)

    def retire(self) -> None:
        def see_it_out() -> None:
            self.process.await_exit(wire.EXIT_LIMIT_S)
            self.process.kill()

        self.process.hang_up()
        gevent.spawn(see_it_out)

    def leave_quietly(self) -> None:
        """Only a worker that is not stuck in a job or a load is given the time to exit."""

        def kill_if_stuck() -> None:
            if self._job or self._worker.state is WorkerState.LOADING:
                self.process.kill()

        super().leave_quietly()
        if self._job:
            self.interrupt(self._job, insist_at=0.0)
        gevent.spawn_later(_LAST_STOP_WAIT_S, kill_if_stuck)
        gevent.spawn_later(wire.EXIT_LIMIT_S, self.process.kill)

    def kill(self, event: str, message: str, request_id: str | None) -> None:
        def with_stack() -> None:
            stack = self._stack_now()
            self.process.kill()
            self._pool.reporter.worker_event(
                "error",
                event,
                self._worker,
                self.process.pid,
                message=message,
                request_id=request_id,
                **stack,
            )

        self._pool.pending_logs.spawn(with_stack)

    def report_failure(self, invocation: Invocation, failure: Failure) -> None:
        """Log a request that the scheduler ended while it was on this worker."""
        fields = self._failure_fields() | {"ended_at": time.monotonic()}
        is_interrupted = self._worker.state is WorkerState.INTERRUPTED
        # Work that goes on for others is disturbed only to explain a deadline.
        if not (is_interrupted or failure.code == "deadline_exceeded"):
            self._pool.reporter.failed(invocation, failure, **fields)
            return

        def with_stack() -> None:
            stack = explain_stack(self.process.await_stack(_STACK_WAIT_S), self._pool.model.folder)
            fields.update(stack)
            self._pool.reporter.failed(invocation, failure, **fields)

        # An interruption asks for itself. A second signal could find the handler already gone.
        if not is_interrupted:
            self.process.signal()
        self._pool.pending_logs.spawn(with_stack)

    # Listening.

    def report_free_slots(self) -> None:
        if free_slots := self.process.shared.take_free_slots():
            self._scheduler.has_free_slots(self._worker, free_slots)

    def _listen(self) -> None:
        messages = self.process.messages()
        first = gevent.with_timeout(FORK_WAIT_S, next, messages, None, timeout_value=_LATE)
        if isinstance(first, wire.Forked):
            self._worker.is_forked = True
            self.process.identify(first.pid)
            with suppress(wire.ChannelClosed):
                for message in messages:
                    self._receive(message)
                    self._pool.step()
            self._report_death()
        else:
            self._template.is_frozen |= first is _LATE
            self._template.process.kill()
            self._template.listener.join(EXIT_STATUS_WAIT_S)
        self.process.reap()
        self._pool.forget(self._worker)
        # In a thread, since removing large files can take long enough to hold up a deadline.
        gevent.get_hub().threadpool.apply(shutil.rmtree, (self._temporary_folder, True))

    def _receive(self, message: wire.Message) -> None:
        worker, scheduler = self._worker, self._scheduler
        match message:
            case wire.Reply(request_id, status, headers, is_last):
                self._relay(request_id, is_last, (status, headers))
            case wire.Done(memory, fault):
                self._job = None
                self.process.collect_output()
                scheduler.done(worker, memory, fault)
            case wire.HasFreeSlots():
                self.report_free_slots()
            case wire.Chunk(request_id, is_last):
                self._relay(request_id, is_last, None)
            case wire.Failed(request_id, status, code, text, details):
                self._relay_failure(request_id, Failure(code, text, details, status))
            case wire.Split(size, text):
                self._pool.note("warning", "batch_split", worker, batch_size=size, message=text)
            case wire.RunningOn(reason):
                scheduler.running_on(worker, reason)
            case wire.Stopped():
                self._job = None
                scheduler.stopped(worker)
            case wire.Ready():
                self.process.collect_output()
                scheduler.fleet.worker_ready(worker, message, self._pool.cgroup.free_bytes())
            case wire.LoadFailed(text, traceback):
                self.process.collect_output()
                scheduler.fleet.worker_failed_to_load(worker, text, {"traceback": traceback})

    def _relay(
        self, request_id: str, is_last: bool, head: tuple[int, dict[str, str]] | None
    ) -> None:
        pieces = self.process.reader.body_pieces()
        invocation = self._members.get(request_id)
        if invocation is None:
            return
        status = head[0] if head else invocation.status
        if self._scheduler.replied(self._worker, invocation.request, status, is_last=is_last):
            if head:
                invocation.status, invocation.reply_headers = head
            part = Part(pieces, sum(map(len, pieces)), is_last)
            if is_last:
                if not (self._answer_fields and self._pool.handover.is_busy):
                    self._answer_fields = self._progress()
                invocation.store(part)
                self._pool.handover.add(invocation, self._answer_fields)
            else:
                invocation.put(part)
                if invocation.is_full or invocation.resume:
                    self._pause(invocation, invocation.is_full)

    def _pause(self, invocation: Invocation, is_paused: bool) -> None:
        invocation.resume = partial(self._pause, invocation, False) if is_paused else None
        self.process.shared.flag_paused(list(self._members).index(invocation.request.id), is_paused)
        self._scheduler.time_stream(invocation.request, is_paused=is_paused)

    def _relay_failure(self, request_id: str, failure: Failure) -> None:
        invocation = self._members.get(request_id)
        if invocation is None:
            return
        self.process.collect_output()
        if self._scheduler.replied(self._worker, invocation.request, failure.status, is_last=True):
            invocation.put(failure)
            self._pool.reporter.failed(invocation, failure, **self._failure_fields())
        else:
            fields = {"request_id": request_id, "message": failure.message, **failure.details}
            self._pool.note("warning", "late_error", self._worker, **fields)

    def _report_death(self) -> None:
        if self._is_dismissed or self._worker.state is WorkerState.EXITING:
            self.process.await_exit(wire.EXIT_LIMIT_S)
            return
        message, details = self._explain_end("worker")
        job = self._worker.job
        had_started_job = job is not None and self.process.shared.has_started(job.id)
        self._scheduler.died(self._worker, message, details, had_started_job=had_started_job)
        self._pool.step()

    def _keep_signalling(self, job: Job) -> None:
        while self._job is job and self._worker.state is not WorkerState.EXITING:
            self.process.signal()
            gevent.sleep(_SIGNAL_INTERVAL_S)

    def _progress(self) -> dict[str, Any]:
        return {
            "pid": self.process.pid,
            "stages_ms": self.process.shared.stages_ms(),
            "batch_size": len(self._members) if len(self._members) > 1 else None,
        }

    def _failure_fields(self) -> dict[str, Any]:
        return self._progress() | {"memory": self._memory_now()}

    def _memory_now(self) -> dict[str, float]:
        """The worker's last report, with what can be read from outside brought up to date."""
        fields = memory_fields(self._worker.usage.memory)
        with suppress(psutil.Error):
            info = psutil.Process(self.process.pid).memory_info()
            fields["host_mb"] = to_mb(info.rss - info.shared) or fields["host_mb"]
            fields["host_peak_mb"] = max(fields["host_mb"], fields["host_peak_mb"])
        return fields | self._pool.gpu_use(self._worker)
