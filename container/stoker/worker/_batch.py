"""Running one batch, which may be of one request, answered whole or as streams."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Protocol

from stoker.ipc import Fault, wire
from stoker.worker._device import Device
from stoker.worker._failures import (
    describe,
    format_traceback,
    function_that_raised,
    is_about_mixed_devices,
    out_of_memory_evidence,
)
from stoker.worker._inbox import Inbox
from stoker.worker._memory import Meter
from stoker.worker._out_of_memory import (
    Shortage,
    find_out_of_memory,
    is_about_the_host,
    with_sizes_from,
)
from stoker.worker._replies import Replies
from stoker.worker._stream import Stream
from stoker_handler._for_server import (
    GZIP_MAGIC,
    Cancelled,
    HandlerRequest,
    RequestError,
    WholeBody,
    WorkerBroken,
)
from stoker_handler._for_workers import Batcher, pause, remedy_for

_SHARED_A_FAILURE = (
    "The session is lost: its call was in a batch that failed, and cannot be run twice. "
    "Open a new one."
)


@dataclass(slots=True)
class Outcome:
    """What a batch means for its worker."""

    has_succeeded: bool = False
    needs_the_front: bool = False  # It has something to judge before more work begins.
    gave_up: bool = False  # The handler may have stopped early, at a place of its own choosing.
    shortage: Shortage | None = None  # If it ran out of memory.
    ran_out_on_gpu: bool = False
    fault: Fault | None = None


class Steps(Protocol):
    """The time that a batch spends in each of the handler's functions."""

    def begin_batch(self) -> None: ...
    def enter_step(self, name: str | None) -> None: ...
    def step(self) -> str | None: ...
    def stages_ms(self) -> dict[str, float]: ...


@dataclass
class BatchRunner:
    batcher: Batcher
    inbox: Inbox | None  # If the handler takes batches.
    device: Device
    steps: Steps
    replies: Replies
    meter: Meter
    must_finish: Callable[[], bool]  # Whether a stream must not even be closed at a `yield`.
    was_deferred: bool
    count_others: Callable[[], int] | None = None  # If other requests run beside this one.
    _streams: deque[Stream] = field(default_factory=deque, init=False)

    def run(self, first: HandlerRequest) -> Outcome:
        """End every request. The last of the replies wait for `send_replies`."""
        batch, replies, began_at = [first], self.replies, monotonic()
        self._outcome = outcome = Outcome()
        self.steps.begin_batch()
        replies.begin(batch)
        replies.stopwatch.start()
        replies.interrupter.begin_batch()
        self._batch = batch
        try:
            self._answer(
                batch, self.inbox.fill(batch, replies.interrupter.hold) if self.inbox else batch
            )
            while self._streams:
                self.send_replies(is_running=True)
                self._advance_streams()
                if self.count_others and self._streams:
                    pause(0)  # A generator need not await anything.
        except Cancelled:
            while self._streams:
                self._streams.popleft().close()
        self.steps.enter_step(None)
        replies.stopwatch.stop()
        for request in batch:
            if not request.is_over and not self._drop_if_cancelled(request):
                replies.fail(
                    request,
                    500,
                    "handler_error",
                    "The handler raised Cancelled, though this request was not cancelled. To "
                    "refuse a request, raise BadInput.",
                    {},
                )
            if request.was_cancelled or (
                replies.may_stop_early and monotonic() >= request.deadline_at
            ):
                outcome.needs_the_front = True
                outcome.gave_up |= replies.may_stop_early
            request.body, request.body_as_sent = bytearray(), b""  # They would count as growth.
        if self.inbox:
            self.inbox.note_batch(len(batch), monotonic() - began_at)
        return outcome

    def send_replies(self, *, is_running: bool = False, pauses: bool = False) -> None:
        def describe_batch() -> wire.End:
            end = wire.End(self.replies.work_s, self.steps.stages_ms(), len(self._batch), pauses)
            stopwatch = self.replies.stopwatch
            if is_running:
                stopwatch.lap()
            end.longest_wait_s, end.slow = stopwatch.longest_s, stopwatch.slow
            if not self.count_others:  # Or nobody can say whose the memory was.
                self.meter.describe(end, is_running=is_running)
            return end

        self.replies.flush(describe_batch)

    def _answer(self, batch: Sequence[HandlerRequest], arriving: Iterable[HandlerRequest]) -> None:
        """`batch` is whole once `arriving` has given all of it."""
        failed, ran_out_of_memory = self._try(batch, arriving)
        # Out here the exception is gone, and with it the tensors of the failed attempt.
        if ran_out_of_memory:
            self.meter.clean_up()
        if not failed:
            return
        middle = len(failed) // 2
        for half in (failed[:middle], failed[middle:]):
            if wanted := [request for request in half if not self._drop_if_cancelled(request)]:
                self.send_replies(is_running=True)  # They must not be lost if this half crashes.
                for request in wanted:
                    request.start_over()
                self._answer(wanted, wanted)

    def _try(
        self, batch: Sequence[HandlerRequest], arriving: Iterable[HandlerRequest]
    ) -> tuple[list[HandlerRequest], bool]:
        """Those that may have failed only for being in a batch, and whether memory ran out."""
        interrupter = self.replies.interrupter
        try:
            results = interrupter.run(self.batcher.answer, arriving)
        except Cancelled:
            raise
        except BaseException as error:
            failed = [each for each in batch if self._may_retry(each, batch)]
            for request in batch:
                if request in failed:
                    continue
                if len(batch) > 1 and _may_have_changed_its_session(request):
                    details = {"traceback": format_traceback(error)}
                    self.replies.fail(request, 410, "session_lost", _SHARED_A_FAILURE, details)
                    self._outcome.needs_the_front = True
                else:
                    self._fail(request, error)
            if failed:
                self.replies.note_split(len(batch), describe(error))
            return failed, bool(failed and self._out_of_memory_in(error))
        failed = []
        for request, result in zip(batch, results, strict=True):
            if isinstance(result, bytes):
                self._finish(request, result)
            elif not isinstance(result, Exception):
                self._streams.append(Stream(request, result, interrupter))
            elif self._out_of_memory_in(result) and self._may_retry(request, batch):
                if not failed:
                    self.replies.note_split(len(batch), describe(result))
                failed.append(request)
            else:
                self._fail(request, result, function_that_raised(result))
        return failed, bool(failed)

    def _out_of_memory_in(self, error: BaseException) -> BaseException | None:
        return find_out_of_memory(error, self.device.has_run_out)

    def _may_retry(self, request: HandlerRequest, batch: Sequence[HandlerRequest]) -> bool:
        return len(batch) > 1 and not (
            request.is_streaming
            or _may_have_changed_its_session(request)
            or self._is_device_broken()
        )

    def _advance_streams(self) -> None:
        """Take one chunk from the stream whose turn it is."""
        stream = self._streams[0]
        request = stream.request
        step = -1 if request.takes_turns else 0
        if self.replies.is_ahead(request):
            candidates = self._streams if request.takes_turns else [stream]
            self.replies.await_reader([each.request for each in candidates])
            self._streams.rotate(step)
            return
        try:
            # Only a chunk that nobody wants ends it, since a caller may leave at the last one.
            if (chunk := stream.next_chunk()) is None:
                self._finish(request, b"")
            elif type(chunk) is WholeBody:
                self._finish(request, bytes(chunk))
            elif self.replies.is_cancelled(request) and not (stream.shields or self.must_finish()):
                stream.close()
                self.replies.drop(request)
            else:
                self.replies.send_now(request, chunk)
                self._streams.rotate(step)
                return
        except Cancelled:
            raise
        except BaseException as error:
            self._fail(request, error, function_that_raised(error))
        self._streams.popleft().close()

    def _drop_if_cancelled(self, request: HandlerRequest) -> bool:
        if is_cancelled := self.replies.is_cancelled(request):
            self.replies.drop(request)
        return is_cancelled

    def _finish(self, request: HandlerRequest, body: bytes) -> None:
        try:
            self.replies.finish(request, body)
        except ValueError as error:
            self._fail(request, error)
        else:
            self._outcome.has_succeeded |= request.status < 400 and not request.saw_cancellation
            # The front may have no room for another such reply.
            self._outcome.needs_the_front |= len(body) > wire.PIECE_BYTES

    def _fail(self, request: HandlerRequest, error: BaseException, step: str | None = None) -> None:
        step = step or self.steps.step()
        details: dict[str, Any] = {"stage": step, "traceback": format_traceback(error)}
        if self.was_deferred and is_about_mixed_devices(error):
            self._outcome.fault = Fault(wire.MIXED_DEVICES, describe(error), details["traceback"])
        if isinstance(error, WorkerBroken):
            self._outcome.fault = Fault("health_check_failed", str(error), details["traceback"])
        if self._is_device_broken():
            status, code, message = 500, "gpu_error", f"The GPU failed: {describe(error)}"
        elif cause := self._out_of_memory_in(error):
            status, code, message = 507, "out_of_memory", describe(cause)
            details |= self._explain_out_of_memory(message)
        elif isinstance(error, RequestError):
            status, code, about_the_body = error.status, error.code, ""
            if status == 400 and not request.body:
                about_the_body = "The request's body was empty. "
            elif status == 400 and request.body.startswith(GZIP_MAGIC):
                about_the_body = (
                    "The request's body was gzipped, and Stoker does not decompress it. Send "
                    "it plain, or decompress it in the handler. "
                )
            message = about_the_body + describe(error, named=False)
            if status < 500 and not error.is_inferred:
                del details["traceback"]
            details["message"] = about_the_body + describe(error, named=False, is_logged=True)
        else:
            status, code = 500, "handler_error"
            message = f"{step or 'The handler'} raised {describe(error)}"
            details["hint"] = remedy_for(error)
        self._outcome.needs_the_front = True
        self.replies.fail(request, status, code, message, details)

    def _explain_out_of_memory(self, message: str) -> dict[str, Any]:
        allocator = self.device.allocator_figures()
        is_on_gpu = bool(allocator) and not is_about_the_host(message)
        shortage = self.meter.gpu_shortage(allocator) if is_on_gpu else self.meter.host_shortage()
        shortage = with_sizes_from(message, shortage)
        if self.count_others and self.count_others():
            shortage = shortage._replace(has_other_requests=True)
        self._outcome.shortage, self._outcome.ran_out_on_gpu = shortage, is_on_gpu
        return out_of_memory_evidence(shortage, allocator, is_on_gpu=is_on_gpu)

    def _is_device_broken(self) -> bool:
        """Sticky errors are found by trying the device, never by reading their messages."""
        if self.device.name == "cpu":
            return False
        fault = device_fault(self.device)
        self._outcome.fault = fault or self._outcome.fault
        return fault is not None


def _may_have_changed_its_session(request: HandlerRequest) -> bool:
    """A sequence may live in the handler's own variables."""
    return bool((session := request.session) and (session.data is not None or session.is_sequence))


def device_fault(device: Device) -> Fault | None:
    try:
        device.probe()
    except Exception as error:
        reason = "gpu_error" if device.name == "cuda" else "health_check_failed"
        return Fault(reason, f"The device failed a small test computation: {describe(error)}")
    return None
