"""Running one job: a request or a batch, answered whole or as streams."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.common import STATUS_BY_CODE
from stoker.ipc import Fault, SharedState, wire
from stoker.worker._device import Device
from stoker.worker._failures import (
    describe,
    format_traceback,
    function_that_raised,
    is_about_mixed_devices,
    out_of_memory_evidence,
    without_payload,
)
from stoker.worker._interruption import Interrupter
from stoker.worker._leftovers import Snapshot
from stoker.worker._memory import Meter
from stoker.worker._out_of_memory import (
    Shortage,
    find_out_of_memory,
    is_about_the_host,
    with_sizes_from,
)
from stoker.worker._replies import Replies
from stoker.worker._stream import Stream
from stoker_handler._batching import Batcher
from stoker_handler._context import Context
from stoker_handler._errors import Cancelled, RequestError
from stoker_handler._media_types import GZIP_MAGIC
from stoker_handler._protocol import HandlerRequest
from stoker_handler._remedies import remedy_for


@dataclass(slots=True)
class Outcome:
    """What a job means for its worker."""

    has_succeeded: bool = False
    shortage: Shortage | None = None  # If it ran out of memory.
    ran_out_on_gpu: bool = False
    fault: Fault | None = None


@dataclass
class JobRunner:
    batcher: Batcher
    context: Context
    device: Device
    shared: SharedState
    interrupter: Interrupter
    replies: Replies
    meter: Meter
    was_deferred: bool

    def run(self, requests: list[HandlerRequest], snapshot: Snapshot) -> Outcome:
        """Answer every request, unless the job is interrupted."""
        self.interrupter.begin_job()
        self._outcome = Outcome()
        self._streams: deque[Stream] = deque()
        self.replies.begin(requests)
        try:
            self._answer(requests)
            while self._streams:
                self.replies.flush()
                self._advance_streams()
        except Cancelled:
            while self._streams:
                self._streams.popleft().close()
        if self.shared.should_interrupt() or all(map(self.replies.is_cancelled, requests)):
            self.replies.cancelled_tasks.update(snapshot.running_tasks().values())
        # A handler that gave up by itself can leave its answer with a helper, just as we would.
        if self.replies.may_stop_early and any(map(self._is_unwanted, requests)):
            self.interrupter.was_cut_short = True
        if not self.shared.should_interrupt():
            for request in list(self.replies.unanswered):
                self.replies.fail(
                    request, 500, "handler_error", "The handler raised Cancelled.", {}
                )
        self.shared.enter_step(None)
        self.replies.end()
        return self._outcome

    def _is_unwanted(self, request: HandlerRequest) -> bool:
        return self.replies.is_cancelled(request) or time.monotonic() >= request.deadline_at

    def _answer(self, requests: Sequence[HandlerRequest]) -> None:
        failed, ran_out_of_memory = self._try(requests)
        self.replies.admits_latecomers = False
        # Out here the exception is gone, and with it the tensors of the failed attempt.
        if ran_out_of_memory:
            self.meter.clean_up()
        for request in failed:
            request.start_over()
        if failed:
            self._answer_in_halves(failed)

    def _try(self, requests: Sequence[HandlerRequest]) -> tuple[list[HandlerRequest], bool]:
        """Those that may have failed only for being in a batch, and whether memory ran out."""
        try:
            results = self.interrupter.run(self.batcher.answer, requests)
        except Cancelled:
            raise
        except BaseException as error:
            failed = [each for each in requests if self._may_retry(each, requests)]
            for request in requests:
                if request not in failed:
                    self._fail(request, error)
            if failed:
                self.replies.note_split(len(requests), describe(error))
            return failed, bool(failed and find_out_of_memory(error))
        failed = []
        for request, result in zip(requests, results, strict=True):
            if isinstance(result, bytes | bytearray):
                self._finish(request, result)
            elif not isinstance(result, Exception):
                self._streams.append(Stream(request, result, self.context, self.interrupter))
            elif find_out_of_memory(result) and self._may_retry(request, requests):
                if not failed:
                    self.replies.note_split(len(requests), describe(result))
                failed.append(request)
            else:
                self._fail(request, result, function_that_raised(result))
        return failed, bool(failed)

    def _may_retry(self, request: HandlerRequest, batch: Sequence[HandlerRequest]) -> bool:
        return len(batch) > 1 and not (self.replies.has_begun(request) or self._is_device_broken())

    def _answer_in_halves(self, requests: Sequence[HandlerRequest]) -> None:
        middle = len(requests) // 2
        for half in (requests[:middle], requests[middle:]):
            if wanted := [request for request in half if not self._drop_if_cancelled(request)]:
                self.replies.flush()  # What is answered must not be lost if this half crashes.
                self._answer(wanted)

    def _advance_streams(self) -> None:
        """Take one chunk from the stream whose turn it is."""
        stream = self._streams[0]
        request = stream.request
        if self.replies.is_paused(request):
            self.replies.await_reader([each.request for each in self._streams])
            self._streams.rotate(-1)
            return
        try:
            # The last one is left to the interruption, so that on_cancel applies to it.
            may_drop = len(self._streams) > 1 and not stream.shields
            if not (may_drop and self._drop_if_cancelled(request)):
                if (chunk := stream.next_chunk()) is not None:
                    self.replies.send_now(request, chunk)
                    self._streams.rotate(-1)
                    return
                self._finish(request, b"")
        except Cancelled:
            raise
        except BaseException as error:
            self._fail(request, error, function_that_raised(error))
        self._streams.popleft().close()

    def _drop_if_cancelled(self, request: HandlerRequest) -> bool:
        """End a request that has no caller, as neither a success nor an error."""
        if is_cancelled := self.replies.is_cancelled(request):
            request.status, request.reply_headers = STATUS_BY_CODE["cancelled"], {}
            self.replies.finish(request, b"")
        return is_cancelled

    def _finish(self, request: HandlerRequest, body: bytes | bytearray) -> None:
        if len(body) >= wire.SMALL_BYTES:  # It is sent, and logged, before the job is measured.
            self.shared.note_peaks(*self.meter.peaks_so_far_bytes())
        try:
            self.replies.finish(request, body)
            self._outcome.has_succeeded |= request.status < 400
        except ValueError as error:
            self._fail(request, error)

    def _fail(
        self, request: HandlerRequest, error: BaseException, stage: str | None = None
    ) -> None:
        stage = stage or self.shared.step()
        details: dict[str, Any] = {"stage": stage, "traceback": format_traceback(error)}
        if self.was_deferred and is_about_mixed_devices(error):
            self._outcome.fault = Fault(wire.MIXED_DEVICES, describe(error), details["traceback"])
        if self._is_device_broken():
            status, code, message = 500, "gpu_error", f"The GPU failed: {describe(error)}"
        elif cause := find_out_of_memory(error):
            status, code, message = 507, "out_of_memory", describe(cause)
            details |= self._explain_out_of_memory(message)
        elif isinstance(error, RequestError):
            status, code, message = error.status, error.code, describe(error, named=False)
            if status == 400 and not request.body:
                message = f"The request's body was empty. {message}"
            elif status == 400 and request.body.startswith(GZIP_MAGIC):
                message = f"The request's body was gzipped, and Stoker leaves it so. {message}"
            if status < 500 and not error.is_inferred:
                del details["traceback"]
            details["message"] = without_payload(message, error)
        else:
            status, code = 500, "handler_error"
            message = f"{stage or 'The handler'} raised {describe(error)}"
            details["hint"] = remedy_for(error)
        self.replies.fail(request, status, code, message, details)

    def _explain_out_of_memory(self, message: str) -> dict[str, Any]:
        allocator = self.device.allocator_figures()
        is_on_gpu = bool(allocator) and not is_about_the_host(message)
        shortage = self.meter.gpu_shortage(allocator) if is_on_gpu else self.meter.host_shortage()
        shortage = with_sizes_from(message, shortage)
        self._outcome.shortage, self._outcome.ran_out_on_gpu = shortage, is_on_gpu
        return out_of_memory_evidence(shortage, allocator, is_on_gpu=is_on_gpu)

    def _is_device_broken(self) -> bool:
        """Sticky errors are found by trying the device, never by reading their messages."""
        if self.device.name == "cpu":
            return False
        fault = device_fault(self.device)
        self._outcome.fault = fault or self._outcome.fault
        return fault is not None


def device_fault(device: Device) -> Fault | None:
    try:
        device.probe()
    except Exception as error:
        reason = "gpu_error" if device.name == "cuda" else "health_check_failed"
        return Fault(reason, f"The device failed its probe: {describe(error)}")
    return None
