"""The front's end of its conversation with one worker."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import gevent
import psutil

from stoker.common import Failure, LogEvent, to_mb
from stoker.ipc import wire
from stoker.ipc.parent import Output
from stoker.pool.io._invocation import Head, Invocation, Part
from stoker.pool.io._link import FORK_WAIT_S, Link, LinkContext
from stoker.pool.io._template_link import TemplateLink
from stoker.pool.policy import Worker, act, events

_LATE = object()
_STACK_WAIT_S = 1.0
# The exception is lost if it is raised in a __del__, or swallowed by a bare `except`.
_SIGNAL_INTERVAL_S = 0.1
_FIRST_SIGNAL_INTERVAL_S = 0.02
_LAST_STOP_WAIT_S = 0.3


class WorkerLink(Link):
    def __init__(
        self,
        context: LinkContext,
        fork: act.Fork,
        template: TemplateLink,
        on_gone: Callable[[Worker], object],
    ) -> None:
        super().__init__(context, self._on_output)
        self._worker = fork.worker  # Only to name it in events. Its state is the policy's.
        self._gpus = fork.placement.gpus
        self._job_id: int | None = None  # Until the worker says that the job has ended.
        self._members: dict[str, Invocation] = {}
        self._is_interrupted = False
        self._memory: wire.Memory | None = None  # Its last report, once it is ready.
        self._answer_fields: dict[str, Any] | None = None  # Shared by replies that come together.
        template.fork(self.process)
        folder = str(next(context.host.temporary_folders))
        trusts_helpers = context.settings.on_cancel == "keep"
        shares_gpus = fork.placement.is_shared or fork.placement.workers + fork.placement.spares > 1
        start = wire.Start(
            self._gpus, folder, os.getpid(), trusts_helpers, shares_gpus, fork.is_standby
        )
        self.process.send([wire.frame(start)])
        self.listener = gevent.spawn(self._listen, template, folder, on_gone)

    # Actions.

    def run(self, job_id: int, invocations: list[Invocation]) -> None:
        self._job_id, self._answer_fields, self._is_interrupted = job_id, None, False
        self.join(job_id, invocations)

    def join(self, job_id: int, invocations: list[Invocation]) -> None:
        self.process.shared.clear_flags(len(self._members), len(invocations))
        parts = []
        for each in invocations:
            request = each.request
            self._members[request.id] = each
            deadline = request.deadline_at, request.deadline_s
            head = wire.JobMember(
                request.id, each.headers, *deadline, each.query, each.operation, each.model_name
            )
            parts += [wire.frame(head, each.body_bytes), *each.body]
        parts.append(wire.frame(wire.Run(job_id)))
        self.process.send(parts)

    def deliver(self, invocation: Invocation, part: Part | Failure) -> None:
        if isinstance(part, Failure):
            invocation.put(part)
            self._context.reporter.failed(invocation, part, **self._failure_fields())
            return
        if part.head:
            invocation.status, invocation.reply_headers = part.head
        if part.is_last:
            if not (self._answer_fields and self._context.handover.is_busy):
                self._answer_fields = self._progress() | self.process.shared.memory_mb()
            invocation.store(part)
            self._context.handover.add(invocation, self._answer_fields)
        else:
            invocation.put(part)
            if invocation.is_full or invocation.resume:
                self._pause(invocation, invocation.is_full)

    def interrupt(self, job_id: int, insist_at: float) -> None:
        def keep_signalling() -> None:
            while self._job_id == job_id:
                self.process.signal()
                gevent.sleep(_SIGNAL_INTERVAL_S)

        self._is_interrupted = True
        self.process.shared.ask_to_interrupt(job_id, insist_at)
        self.process.signal()
        gevent.spawn_later(_FIRST_SIGNAL_INTERVAL_S, keep_signalling)

    def retire(self) -> None:
        def see_it_out() -> None:
            self.process.await_exit(wire.EXIT_LIMIT_S)
            self.process.kill()

        self.is_dismissed = True
        self.process.hang_up()
        gevent.spawn(see_it_out)

    def drop(self) -> None:
        self.is_dismissed = True
        self.process.kill()

    def leave_quietly(self) -> None:
        """Only a worker that is not stuck in a job or a load is given the time to exit."""

        def kill_if_stuck() -> None:
            if self._job_id or not self._memory:
                self.process.kill()

        self.retire()
        if self._job_id:
            self.interrupt(self._job_id, insist_at=0.0)
        gevent.spawn_later(_LAST_STOP_WAIT_S, kill_if_stuck)

    def kill(self, event: LogEvent, fields: dict[str, Any]) -> None:
        def with_stack() -> None:
            stack = self._stack_now()
            self.process.kill()
            self._context.reporter.note(event, **fields, **stack)

        self.is_dismissed, self._job_id = True, None
        self._context.reporter.pending.spawn(with_stack)

    def report_failure(self, invocation: Invocation, failure: Failure) -> None:
        """Log a request that the scheduler ended while it was on this worker."""
        fields = self._failure_fields() | {"ended_at": time.monotonic()}

        def with_stack() -> None:
            # Work that goes on for others is disturbed only to explain a deadline. An interruption
            # sends its own signal, and a second could find the handler already gone.
            if failure.code == "deadline_exceeded" and not self._is_interrupted:
                self.process.signal()
            if failure.code == "deadline_exceeded" or self._is_interrupted:
                fields.update(self._explain_stack(self.process.await_stack(_STACK_WAIT_S)))
            self._context.reporter.failed(invocation, failure, **fields)

        if failure.code in ("deadline_exceeded", "cancelled"):
            self._context.reporter.pending.spawn(with_stack)
        else:
            self._context.reporter.failed(invocation, failure, **fields)

    # Listening.

    def report_free_slots(self) -> None:
        if free_slots := self.process.shared.take_free_slots():
            self._context.handle(events.SlotsOffered(self._worker, free_slots))

    def _listen(
        self, template: TemplateLink, folder: str, on_gone: Callable[[Worker], object]
    ) -> None:
        messages = self.process.messages()
        first = gevent.with_timeout(FORK_WAIT_S, next, messages, None, timeout_value=_LATE)
        if isinstance(first, wire.Forked):
            self.process.identify(first.pid)
            with suppress(wire.ChannelClosed):
                for message in chain([first], messages):
                    self._receive(message)
            self._report_death()
        elif first is _LATE or not self.is_dismissed:
            template.abandon(is_frozen=first is _LATE)
        self._job_id = None
        self.process.reap()
        on_gone(self._worker)
        self._context.handle(
            events.WorkerGone(self._worker, self._context.host.cgroup.free_bytes())
        )
        # In a thread, since removing large files can take long enough to hold up a deadline.
        gevent.get_hub().threadpool.apply(shutil.rmtree, (folder, True))

    def _receive(self, message: wire.Message) -> None:
        free_bytes = 0
        match message:
            case wire.Reply():
                head = message.status, message.headers
                return self._relay_part(message.request_id, message.is_last, head)
            case wire.Done():
                self.process.collect_output()
                self._job_id, self._members, self._memory = None, {}, message.memory
            case wire.HasFreeSlots():
                return self.report_free_slots()
            case wire.Chunk(request_id, is_last):
                return self._relay_part(request_id, is_last, None)
            case wire.Failed(request_id, status, code, text, details):
                self.process.collect_output()
                return self._relay(request_id, status, True, Failure(code, text, details, status))
            case wire.Stopped():
                self._job_id = None
            case wire.Ready(memory):
                self.process.collect_output()
                self._context.signature.update(message.signature)
                self._memory, free_bytes = memory, self._context.host.cgroup.free_bytes()
            case wire.LoadFailed():
                self.process.collect_output()
        return self._context.handle(events.WorkerSaid(self._worker, message, free_bytes))

    def _relay_part(self, request_id: str, is_last: bool, head: Head | None) -> None:
        pieces = self.process.reader.body_pieces()
        part = Part(pieces, sum(map(len, pieces)), is_last, head)
        self._relay(request_id, head[0] if head else None, is_last, part)

    def _relay(self, request_id: str, status: int | None, is_last: bool, part: object) -> None:
        if member := self._members.get(request_id):
            status = status or member.status
            self._context.handle(
                events.Replied(self._worker, member.request, status, is_last, part)
            )

    def _pause(self, invocation: Invocation, is_paused: bool) -> None:
        invocation.resume = partial(self._pause, invocation, False) if is_paused else None
        self.process.shared.flag_paused(list(self._members).index(invocation.request.id), is_paused)
        self._context.handle(events.StreamPaused(invocation.request, is_paused))

    def _report_death(self) -> None:
        if self.is_dismissed:
            self.process.await_exit(wire.EXIT_LIMIT_S)
            return
        message, details = self._explain_end("worker")
        had_started_job = self._job_id is None or self.process.shared.has_started(self._job_id)
        self._context.handle(events.WorkerDied(self._worker, message, details, had_started_job))

    def _on_output(self, stream: str, output: Output) -> None:
        request_id = next(iter(self._members), None)
        self._context.reporter.output(stream, output, request_id=request_id, worker=self._worker.id)

    def _progress(self) -> dict[str, Any]:
        return {
            "pid": self.process.pid,
            "stages_ms": self.process.shared.stages_ms(),
            "batch_size": len(self._members) if len(self._members) > 1 else None,
        }

    def _failure_fields(self) -> dict[str, Any]:
        """With the worker's last report of its memory, brought up to date from outside."""
        memory = (self._memory or wire.Memory()).in_mb()
        with suppress(psutil.Error):
            info = psutil.Process(self.process.pid).memory_info()
            memory["host_mb"] = to_mb(info.rss - info.shared) or memory["host_mb"]
            memory["host_peak_mb"] = max(memory["host_mb"], memory["host_peak_mb"])
        if gpus := [gpu for gpu in self._context.host.gpus.status() if gpu.uuid in self._gpus]:
            memory["gpu_used_mb"] = sum(gpu.used_mb or 0 for gpu in gpus)
            memory["gpu_total_mb"] = sum(gpu.total_mb or 0 for gpu in gpus)
        return self._progress() | {"memory": memory}
