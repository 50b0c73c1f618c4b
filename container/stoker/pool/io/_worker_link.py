"""The front's end of its conversation with one worker."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gevent
import psutil

from stoker.common import Failure, LogEvent, to_mb
from stoker.ipc import SLOTS, wire
from stoker.ipc.parent import AsyncResult, Event, Output
from stoker.pool.io._invocation import Invocation
from stoker.pool.io._link import FORK_WAIT_S, Link, LinkContext
from stoker.pool.io._template_link import TemplateLink
from stoker.pool.policy import Worker, act, events
from stoker.system import list_process_tree, written_files

_LATE = object()
_LOST_IN_A_CALL = "one of its calls found its file unreadable, or was in a batch that failed"
_PARTS = wire.Reply, wire.Chunk, wire.Failed
_STACK_WAIT_S = 1.0
_LOCATE_WAIT_S = 0.2
_STREAM_END_WAIT_S = 1.0
_LAST_STOP_WAIT_S = 0.3
_SAVE_POLL_S = 0.005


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
        self._shared = self.process.shared
        self._held: dict[int, Invocation] = {}  # By slot, until the worker has ended them.
        self._free_slots = list(reversed(range(SLOTS)))
        self._sent = 0
        self._memory: wire.Memory | None = None  # Its last report, once it is ready.
        self._is_lingering, self._must_exit = False, Event()
        # Streams whose callers left with all that there was, and whether that was the end.
        self._verdicts: dict[Invocation, AsyncResult] = {}
        self._stacks: dict[int, AsyncResult] = {}  # Those that have been asked for, by slot.
        self._saves_due = 0
        template.fork(self.process)
        placement, settings = fork.placement, context.settings
        start = wire.Start(
            self._gpus,
            str(self.journal.path),
            os.getpid(),
            settings.on_cancel,
            shares_gpus=placement.is_shared or placement.workers + placement.spares > 1,
            is_standby=fork.is_standby,
            max_concurrency=settings.max_concurrency,
            sessions_folder=str(context.session_files.folder),
            session_prefix=context.session_files.terms.prefix,
            session_idle_s=settings.session_idle_s,
        )
        self.process.send([wire.frame(start)])
        self.listener = gevent.spawn(self._listen, template, on_gone)

    # What the scheduler and the memory watch ask.

    def began_at(self, invocation: Invocation) -> float | None:
        is_held = self._held.get(invocation.slot) is invocation
        return self._shared.began_at(invocation.slot) if is_held else None

    def take_back(self, invocations: list[Invocation]) -> list[Invocation]:
        slots = self._shared.take_back([each.slot for each in invocations])
        self._free_slots += slots
        return [self._held.pop(slot) for slot in slots]

    def is_busy_for_a_caller(self) -> bool:
        return bool((running := self._held.get(self._shared.turn())) and running.is_awaited)

    def has_unread(self) -> bool:
        return self._shared.has_unread()

    def must_finish(self) -> bool:
        assert self.process.pid and self._memory
        if self._shared.must_finish():
            return True
        pids = list_process_tree(self.process.pid, os.getpid())
        return not written_files(pids, self.journal) <= self._memory.written_files

    @property
    def working_pid(self) -> int | None:
        is_loading = not (self._memory or self._worker.is_standby or self.is_dismissed)
        is_working = self._held or is_loading or self._is_lingering
        return self.process.pid if is_working else None

    def make_room(self) -> None:
        if self._is_lingering:
            self.hurry()

    # Actions.

    def send(self, invocations: list[Any]) -> None:
        parts, no_room = [], self._context.scheduler.sessions.no_room
        for each in invocations:
            slot = each.slot = self._free_slots.pop()
            self._held[slot], self._sent = each, self._sent + 1
            self._shared.assign(slot, self._sent)
            head = wire.Request(
                self._sent,
                slot,
                each.id,
                each.headers,
                each.deadline_at,
                each.deadline_s,
                each.query,
                each.operation,
                each.model_name,
                each.session_call and _named_session(each),
                no_room,
            )
            parts.append(wire.frame(head, each.body_bytes))
            parts += each.body
        self.process.send(parts)

    def tell(self, order: wire.SaveSession | wire.DropSession) -> None:
        self._saves_due += isinstance(order, wire.SaveSession)
        self.process.send([wire.frame(order)])

    def cancel(self, invocation: Invocation, *, insists: bool) -> None:
        if self._held.get(invocation.slot) is invocation:
            self.process.send([wire.frame(wire.Cancel(invocation.slot, insists))])

    def interrupt(self, *, insists: bool) -> None:
        self._shared.ask_to_interrupt(insists=insists)
        self.process.signal()

    def pause_stream(self, invocation: Invocation, is_paused: bool) -> None:
        if self._held.get(invocation.slot) is invocation:
            self._shared.flag_ahead(invocation.slot, is_paused)

    def retire(self) -> None:
        def see_it_out() -> None:
            self._await_saves()
            self.process.hang_up()
            self.process.await_exit(wire.EXIT_LIMIT_S)
            if self._is_lingering and not self._must_exit.is_set():
                self._must_exit.wait()
                self.process.await_exit(wire.EXIT_LIMIT_S)
            self.process.kill()

        if not self.is_dismissed:
            self.is_dismissed = True
            gevent.spawn(see_it_out)

    def _await_saves(self) -> None:
        """Each session may take as long as a request may."""
        while (due := self._saves_due) and not self._must_exit.is_set():
            give_up_at = time.monotonic() + self._context.settings.deadline_s
            while self._saves_due == due and not self._must_exit.wait(_SAVE_POLL_S):
                if time.monotonic() > give_up_at:
                    return

    def hurry(self) -> None:
        if not self._must_exit.is_set():
            self._must_exit.set()
            self._shared.ask_to_exit()

    def drop(self) -> None:
        self.is_dismissed = True
        self.process.kill()

    def leave_quietly(self) -> None:
        """Only a worker that is not stuck in a request or a load is given the time to exit."""

        def kill_if_stuck() -> None:
            if self._held or not self._memory:
                self.process.kill()

        self.retire()
        if self._held:
            self.interrupt(insists=True)
        gevent.spawn_later(_LAST_STOP_WAIT_S, kill_if_stuck)

    def kill(self, event: LogEvent, fields: dict[str, Any]) -> None:
        def with_stack() -> None:
            stack = self._stack_now()
            self.process.kill()
            self._context.reporter.note(event, **fields, **stack)

        self.is_dismissed = True
        self._context.reporter.pending.spawn(with_stack)

    def fail(self, invocation: Invocation, failure: Failure) -> None:
        """Cancel and log a request that the scheduler ended after it had been sent."""
        reporter, is_held = self._context.reporter, self._held.get(invocation.slot) is invocation
        if invocation.started_at is None or failure.code not in ("deadline_exceeded", "cancelled"):
            fields = self._failure_fields() if invocation.started_at else {}
            reporter.failed(invocation, failure, **fields)
        else:
            stack = None
            if self._worker.concurrency and is_held:
                stack = self._stacks[invocation.slot] = AsyncResult()
                self.process.send([wire.frame(wire.Locate(invocation.slot))])
            has_stack = stack is None and self._signal_if_harmless()
            if failure.code == "cancelled" and invocation.is_streaming and not invocation.pieces:
                self._verdicts[invocation] = AsyncResult()
            fields = self._failure_fields() | {"ended_at": time.monotonic()}
            reporter.pending.spawn(
                self._log_cancelled, invocation, failure, fields, has_stack, stack
            )
        if is_held:
            self._shared.cancel(invocation.slot)

    def _signal_if_harmless(self) -> bool:
        """A signal cuts a native sleep or poll short, which could change another's answer."""
        if not self._held or any(self.began_at(r) for r in self._held.values() if r.is_awaited):
            return False
        self.process.signal()
        return True

    def _log_cancelled(
        self,
        invocation: Invocation,
        failure: Failure,
        fields: dict[str, Any],
        has_stack: bool,
        stack: AsyncResult | None,
    ) -> None:
        # With no answer, the worker's loop may be blocked, and that is what to show.
        if stack is not None and not stack.wait(_LOCATE_WAIT_S):
            has_stack = self._signal_if_harmless()
        if has_stack:
            fields |= self._explain_stack(self.process.await_stack(_STACK_WAIT_S))
        elif stack is not None and (found := stack.wait(_STACK_WAIT_S)):
            fields |= self._explain_stack(found.dump) | {"stages_ms": found.stages_ms}
        verdict = self._verdicts.get(invocation)
        end = verdict.wait(_STREAM_END_WAIT_S) if verdict is not None else None
        self._verdicts.pop(invocation, None)
        if end:  # As when a client hangs up on reading `data: [DONE]`.
            self._context.reporter.answered(invocation, end, self.process.pid)
        else:
            self._context.reporter.failed(invocation, failure, **fields)

    # Listening.

    def _listen(self, template: TemplateLink, on_gone: Callable[[Worker], object]) -> None:
        messages, context = self.process.messages(), self._context
        first = gevent.with_timeout(FORK_WAIT_S, next, messages, None, timeout_value=_LATE)
        if isinstance(first, wire.Forked):
            self._identify(first.pid)
            self._hear(first)
            with suppress(wire.ChannelClosed):
                for count, message in enumerate(messages):
                    if isinstance(message, _PARTS):
                        self._relay(message)
                        # A batch's first callers can call again while the rest are answered.
                        if count % 2 and message.end and message.end.batch_size > 2:
                            gevent.sleep(1e-9)  # With 0, the loop would not look at its sockets.
                    else:
                        self._hear(message)
            self._report_death()
        elif isinstance(first, wire.LoadFailed):  # From the template, which could not fork.
            self._hear(first)
        elif first is _LATE or not self.is_dismissed:
            template.abandon(is_frozen=first is _LATE)
        self._must_exit.set()
        self._reap()
        self._held.clear()
        context.handle(events.WorkerGone(self._worker, context.machine.cgroup.free_bytes()))
        on_gone(self._worker)
        self._dispose_of_files()

    def _hear(self, message: wire.Message) -> None:
        free_bytes = 0
        if isinstance(message, wire.Ready | wire.Done | wire.LoadFailed):
            self.process.collect_output()
        match message:
            case wire.Stack(slot):
                if (asked := self._stacks.pop(slot, None)) is not None:
                    asked.set(message)
                return
            case wire.SessionsUsed(slot):
                if invocation := self._held.get(slot):
                    self._context.handle(events.SessionsUsed(self._worker, invocation, message))
                return
            case wire.SessionSaved():
                self._saves_due -= 1
            case wire.Done(memory):
                self._memory = memory
                self._shared.resume()
            case wire.Ready(memory):
                self._context.signature.update(message.signature)
                self._memory, free_bytes = memory, self._context.machine.cgroup.free_bytes()
            case wire.Lingering():
                self._is_lingering = True
                self._context.machine.memory_watch.wake()
        self._context.handle(events.WorkerSaid(self._worker, message, free_bytes))

    def _relay(self, part: wire.Reply | wire.Chunk | wire.Failed) -> None:
        context, end, size_bytes = self._context, part.end, self.process.reader.body_bytes
        failure, pieces = None, self._body_if_it_fits(size_bytes)
        if not (invocation := self._held.get(part.slot)):
            return None
        if isinstance(part, wire.Failed):
            failure = Failure(part.code, part.message, part.details, part.status)
        elif size_bytes and not pieces:
            message = (
                f"The reply of {to_mb(size_bytes):g} MB is more than the free memory. Return "
                "less, or give the server more memory."
            )
            failure = Failure("out_of_memory", message, {"wanted_mb": to_mb(size_bytes)})
        elif isinstance(part, wire.Reply):
            invocation.status, invocation.reply_headers = part.status, part.headers
        if end and len(self._held) == 1:
            self.process.collect_output()

        if isinstance(part, wire.Failed) and not end:
            self._free(part.slot)
            return context.handle(events.Skipped(self._worker, invocation))
        if failure and not end:
            return context.handle(events.Abandoned(invocation, failure))
        status = failure.status if failure else invocation.status
        if (verdict := self._verdicts.get(invocation)) is not None and not verdict.ready():
            invocation.was_read_whole = bool(end and not (failure or size_bytes))
            verdict.set(end if invocation.was_read_whole else None)
        is_no_fault = failure is not None and failure.code in ("too_many_sessions", "session_lost")
        is_awaited = context.scheduler.replied(self._worker, invocation, status, end, is_no_fault)
        if end:
            self._free(part.slot)
        if not is_awaited:
            self._note_unwanted(invocation, failure)
            return context.end_turn()
        invocation.reply_bytes += size_bytes
        if failure and failure.code == "session_lost" and invocation.session:
            context.scheduler.handle(events.SessionEnded(invocation.session.id, _LOST_IN_A_CALL))
        if failure:
            context.reporter.failed(invocation, failure, **self._failure_fields(end))
        elif end:
            context.reporter.answered(invocation, end, self.process.pid)
        invocation.has_ended = end is not None
        return context.deliver(invocation, pieces, failure)

    def _body_if_it_fits(self, size_bytes: int) -> list[bytes]:
        reader = self.process.reader
        if size_bytes < wire.PIECE_BYTES:
            return [reader.read(size_bytes)] if size_bytes else []
        if self._context.held_replies.has_room_for(size_bytes):
            return list(reader.body_pieces())
        for _ in reader.body_pieces():
            pass
        return []

    def _free(self, slot: int) -> None:
        del self._held[slot]
        self._free_slots.append(slot)

    def _note_unwanted(self, invocation: Invocation, failure: Failure | None) -> None:
        if failure and failure.code != "cancelled":
            fields = {"request_id": invocation.id, "message": failure.message} | failure.details
            self._context.reporter.note(LogEvent.LATE_ERROR, **self._worker.log_fields(), **fields)

    def _report_death(self) -> None:
        if self.is_dismissed:
            self.process.await_exit(wire.EXIT_LIMIT_S)
            return
        message, details = self._explain_end("worker")
        code = "out_of_memory" if self.was_stopped_for_memory else "worker_died"
        self._context.handle(events.WorkerDied(self._worker, Failure(code, message, details)))

    def _on_output(self, stream: str, output: Output) -> None:
        # What bypasses sys.stdout is unmarked. With several requests here, it could be for any.
        only = next(iter(self._held.values())).id if len(self._held) == 1 else None
        self._context.reporter.output(stream, output, only, self._worker.id)

    def _failure_fields(self, end: wire.End | None = None) -> dict[str, Any]:
        """With the worker's last report of its memory, brought up to date from outside."""
        memory = (self._memory or wire.Memory()).in_mb()
        with suppress(psutil.Error):
            info = psutil.Process(self.process.pid).memory_info()
            memory["host_mb"] = to_mb(info.rss - info.shared) or memory["host_mb"]
            memory["host_peak_mb"] = max(memory["host_mb"], memory["host_peak_mb"])
        if gpus := [gpu for gpu in self._context.machine.gpus.status() if gpu.uuid in self._gpus]:
            memory["gpu_used_mb"] = sum(gpu.used_mb or 0 for gpu in gpus)
            memory["gpu_total_mb"] = sum(gpu.total_mb or 0 for gpu in gpus)
        size = end.batch_size if end else sum(bool(self._shared.began_at(s)) for s in self._held)
        return {
            "pid": self.process.pid,
            "stages_ms": end.stages_ms if end else self._shared.stages_ms(),
            "batch_size": size if size > 1 and not self._worker.concurrency else None,
            "memory": memory,
        }


def _named_session(invocation: Invocation) -> wire.NamedSession:
    call, session = invocation.session_call, invocation.session
    assert call
    if not session:
        return wire.NamedSession(call.id, "")
    return wire.NamedSession(call.id, session.key, call.is_sequence, not session.has_data)
