"""Sending a batch's replies: exactly one end for each request, whole or in chunks."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

from stoker.common import STATUS_BY_CODE
from stoker.ipc import Channel, SharedState, wire, write_record
from stoker.worker._interruption import Interrupter
from stoker.worker._sessions import Sessions
from stoker.worker._stopwatch import Stopwatch, Timings
from stoker_handler._for_server import HandlerRequest, Runtime, Session
from stoker_handler._for_workers import pause

_READER_POLL_S = 0.001
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]{0,8190}")
# These are the server's to send, not the handler's.
_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection", "keep-alive", "upgrade"}
_OWN_HEADERS = _FRAMING_HEADERS | {"date", "x-request-id"}

_LastPart = wire.Reply | wire.Chunk | wire.Failed


class Replies(Runtime):
    """Also what a context sees of the server."""

    def __init__(
        self,
        channel: Channel,
        shared: SharedState,
        sessions: Sessions,
        is_writing: Callable[[], bool],
        timings: Timings,
    ) -> None:
        self.stopwatch = Stopwatch(timings)
        self._sessions, self._is_writing = sessions, is_writing
        self._channel = channel
        self._shared = shared
        self.enter_step = shared.enter_step  # type: ignore[method-assign]
        self.interrupter = Interrupter(channel, shared, self.is_unwanted, is_writing)
        self.batch: list[HandlerRequest] = []
        self._began_at = self.work_s = 0.0
        self.may_stop_early = False  # The handler has raised, or has watched its deadline.
        self._last_parts: list[tuple[_LastPart, bytes]] = []
        self._lock = channel.lock

    def for_one_of_many(self) -> "Replies":
        timings = self.stopwatch.timings
        return Replies(self._channel, self._shared, self._sessions, self._is_writing, timings)

    def begin(self, batch: list[HandlerRequest]) -> None:
        """Latecomers are added to this very list."""
        self.batch, self.may_stop_early = batch, False
        self._began_at, self.work_s = time.monotonic(), 0.0

    def is_unwanted(self) -> bool:
        """Whether nobody is waiting for anything that is still to be done."""
        return all(each.is_over or self.is_cancelled(each) for each in self.batch)

    # Ending a request. What is said is sent with the next `flush`.

    def finish(self, request: HandlerRequest, body: bytes) -> None:
        if request.saw_cancellation:
            self.drop(request)
            return
        with self._lock:
            self._end(request, self._head_of(request), body)

    def fail(
        self, request: HandlerRequest, status: int, code: str, message: str, details: dict[str, Any]
    ) -> None:
        self.may_stop_early = True
        with self._lock:
            self._end(request, wire.Failed(request.slot, status, code, message, details), b"")

    def drop(self, request: HandlerRequest) -> None:
        """End one that has no caller, as neither a success nor an error."""
        self.fail(request, STATUS_BY_CODE["cancelled"], "cancelled", "", {})

    def flush(self, describe: Callable[[], wire.End]) -> None:
        if self._last_parts:
            end = describe()
            with self._lock:
                for part, body in self._last_parts:
                    part.end = end
                    self._channel.queue(part, body)
                self._last_parts.clear()
                self._channel.flush()

    def _end(self, request: HandlerRequest, part: _LastPart, body: bytes) -> None:
        if request.is_over:  # Its thread was given up for stuck.
            return
        if request.session or request.opened_session:
            self._channel.queue(self._sessions.note_use(request))
            request.session = request.opened_session = None  # Or a context would hold the dict.
        self.work_s = self.work_s or time.monotonic() - self._began_at
        request.was_cancelled, request.is_over = self._shared.is_cancelled(request.slot), True
        self._last_parts.append((part, body))

    # Streams.

    def is_ahead(self, request: HandlerRequest) -> bool:
        """Whether the request's reader has fallen behind."""
        return not request.is_over and self._shared.is_ahead(request.slot)

    def await_reader(self, requests: Sequence[HandlerRequest]) -> None:
        while all(map(self.is_ahead, requests)) and pause(_READER_POLL_S):
            self.stopwatch.restart()

    def send_chunk(self, request_id: str, chunk: bytes) -> None:
        for request in self.batch:
            if request.id == request_id:
                self.await_reader([request])
                self.send_now(request, chunk)

    def send_now(self, request: HandlerRequest, chunk: bytes) -> None:
        with self.interrupter.hold(), self._lock:
            if not request.is_over:
                head = self._head_of(request)
                if request.opened_session and not request.is_streaming:
                    self._channel.queue(self._sessions.note_use(request))
                self._channel.send(head, chunk)
                self.stopwatch.lap()
                now, request.is_streaming = time.monotonic(), True
                request.deadline_at = now + request.deadline_s
                self.work_s = self.work_s or now - self._began_at

    def note_split(self, size: int, message: str) -> None:
        with self._lock:
            self._channel.queue(wire.Split(size, message))

    def _head_of(self, request: HandlerRequest) -> wire.Reply | wire.Chunk:
        if request.is_streaming:
            return wire.Chunk(request.slot)
        if not isinstance(request.status, int) or not 200 <= request.status <= 599:
            raise ValueError(f"A reply's status must be 200 to 599, not {request.status!r}.")
        try:
            headers = _fit_to_send(*request.reply_headers.items())
        except TypeError:
            raise ValueError("A reply's headers must be text.") from None
        if request.session or request.opened_session:
            headers = headers | self._sessions.reply_headers(request)
        return wire.Reply(request.slot, int(request.status), headers)

    # The rest of what a context asks.

    def is_cancelled(self, request: HandlerRequest) -> bool:
        # In this order, since a thread may ask just as the slot passes to another request.
        is_flagged = request.slot >= 0 and self._shared.is_cancelled(request.slot)
        return request.was_cancelled if request.is_over else is_flagged

    def note_deadline_check(self) -> None:
        self.may_stop_early |= threading.current_thread() is threading.main_thread()

    def shield(self) -> AbstractContextManager[None]:
        return self.interrupter.shield()

    def open_session(self) -> Session:
        return self._sessions.open()

    def read_session(self, session: Session) -> dict[Any, Any]:
        return self._sessions.read(session)

    def record_metric(self, name: str, value: float, unit: str, is_counter: bool) -> None:
        with self.interrupter.hold():
            write_record(wire.Metric(str(name), float(value), str(unit), is_counter))


@lru_cache(maxsize=64)
def _fit_to_send(*headers: tuple[str, str]) -> dict[str, str]:
    for name, value in headers:
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise ValueError(f"The reply header {name!r} must be one short line of Latin-1 text.")
    return {name: value for name, value in headers if name.lower() not in _OWN_HEADERS}
