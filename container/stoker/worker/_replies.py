"""Sending a job's replies: exactly one end for each request, whole or in chunks."""

import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

from msgspec.structs import astuple

from stoker.ipc import Channel, SharedState, leave, wire, write_record
from stoker.worker._interruption import Interrupter
from stoker.worker._leftovers import task_of
from stoker_handler._protocol import HandlerRequest, Runtime

_PAUSE_POLL_S = 0.001
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]{0,8190}")


class Replies(Runtime):
    """Also what a context sees of the server."""

    def __init__(
        self, channel: Channel, shared: SharedState, find_helper: Callable[[], str | None]
    ) -> None:
        self._channel = channel
        self._shared = shared
        self.interrupter = Interrupter(shared, find_helper, self._note_running_on)
        self.cancelled_tasks: WeakSet[object] = WeakSet()
        self._members: list[HandlerRequest] = []
        self.admits_latecomers = False
        self.may_stop_early = False  # The job has raised, or has watched its deadline.
        self.unanswered: list[HandlerRequest] = []
        self._streams: set[HandlerRequest] = set()
        self._lock = threading.Lock()  # A handler may send chunks from its own threads.

    def begin(self, requests: list[HandlerRequest]) -> None:
        """Latecomers are added to this very list."""
        self._members, self.unanswered = requests, list(requests)
        self._number_members()
        self.admits_latecomers, self.may_stop_early = True, False

    def _number_members(self) -> None:
        for slot, request in enumerate(self._members):
            request.slot = slot

    def end(self) -> None:
        with self._lock:
            self._members, self.unanswered = [], []
            self.admits_latecomers = False
            self._streams.clear()

    def has_begun(self, request: HandlerRequest) -> bool:
        return request in self._streams

    def finish(self, request: HandlerRequest, body: bytes | bytearray) -> None:
        with self._lock:
            self._queue_part(request, body, is_last=True)
            self.unanswered.remove(request)

    def fail(
        self, request: HandlerRequest, status: int, code: str, message: str, details: dict[str, Any]
    ) -> None:
        with self._lock:
            self._channel.queue(wire.Failed(request.id, status, code, message, details))
            self.may_stop_early = True
            self.unanswered.remove(request)

    def is_paused(self, request: HandlerRequest) -> bool:
        """Whether the request's reader has fallen behind."""
        return request.slot is not None and self._shared.is_paused(request.slot)

    def await_reader(self, requests: Sequence[HandlerRequest]) -> None:
        while all(map(self.is_paused, requests)):
            time.sleep(_PAUSE_POLL_S)

    def note_split(self, size: int, message: str) -> None:
        with self._lock:
            self._channel.queue(wire.Split(size, message))

    def _note_running_on(self, reason: str) -> None:
        with self._lock:
            self._channel.send(wire.RunningOn(reason))

    def flush(self) -> None:
        with self._lock:
            self._channel.flush()

    def send_chunk(self, request: HandlerRequest, chunk: bytes) -> None:
        self.await_reader([request])
        self.send_now(request, chunk)

    def send_now(self, request: HandlerRequest, chunk: bytes) -> None:
        with self.interrupter.shield(), self._lock:
            if request in self.unanswered:
                self._queue_part(request, chunk, is_last=False)
                self._channel.flush()
                request.deadline_at = time.monotonic() + request.deadline_s
                self._streams.add(request)

    def count_waiting(self) -> int:
        return self._shared.count_waiting()

    def admit_latecomers(self, free_slots: int) -> Sequence[HandlerRequest]:
        if not (self.admits_latecomers and self.count_waiting()):
            return ()
        with self.interrupter.shield(), self._lock:
            # First, since this ends a fork of the handler's, which maps our shared state too.
            self._channel.queue(wire.HasFreeSlots())
            try:
                self._shared.offer_slots(free_slots)
                self._channel.flush()
                latecomers, _ = read_order(self._channel.reader, is_batching=True)
                self._members += latecomers
                self._number_members()
                self.unanswered += latecomers
            except BaseException:  # A MemoryError, say, or one from the handler's own alarm.
                # What is left of the front's answer would be taken for the next job.
                traceback.print_exc()
                leave(1)
        return latecomers

    def enter_step(self, name: str) -> None:
        self._shared.enter_step(name)

    def is_cancelled(self, request: HandlerRequest) -> bool:
        return request.slot is not None and self._shared.is_cancelled(request.slot)

    def is_thread_cancelled(self) -> bool:
        return bool(self.cancelled_tasks) and (
            task_of(threading.current_thread(), sys._getframe()) in self.cancelled_tasks
        )

    def note_deadline_check(self) -> None:
        self.may_stop_early |= threading.current_thread() is threading.main_thread()

    def shield(self) -> AbstractContextManager[None]:
        return self.interrupter.shield()

    def record_metric(self, name: str, value: float, unit: str, is_counter: bool) -> None:
        with self.interrupter.shield():
            write_record(wire.Metric(str(name), float(value), str(unit), is_counter))

    def _queue_part(
        self, request: HandlerRequest, body: bytes | bytearray, *, is_last: bool
    ) -> None:
        if request in self._streams:
            self._channel.queue(wire.Chunk(request.id, is_last), body)
            return
        _check_head(request)
        head = wire.Reply(request.id, int(request.status), request.reply_headers, is_last)
        self._channel.queue(head, body)


def read_order(
    reader: wire.Reader, *, is_batching: bool
) -> tuple[list[HandlerRequest], wire.Message]:
    """Any requests that come next, and the order that follows them."""
    requests = []
    while isinstance(head := reader.message(), wire.JobMember):
        request = HandlerRequest(head.id, reader.body(), *astuple(head)[1:])
        if is_batching:
            request.body_as_sent = bytes(request.body)
        requests.append(request)
    return requests, head


def _check_head(request: HandlerRequest) -> None:
    if not isinstance(request.status, int) or not 200 <= request.status <= 599:
        raise ValueError(f"A reply's status must be 200 to 599, not {request.status!r}.")
    for name, value in request.reply_headers.items():
        is_text = isinstance(name, str) and isinstance(value, str)
        if not (is_text and _HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise ValueError(f"The reply header {name!r} must be one short line of Latin-1 text.")
