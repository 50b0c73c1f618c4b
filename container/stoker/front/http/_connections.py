"""Callers' connections: keep-alive, stalls, and making room so that /ping always gets in.

This takes the place of gunicorn's loop over a connection's requests, which has one timeout
for idle and stalled callers alike and logs neither.
"""

import socket
import struct
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import gevent
from gunicorn_h1c import IncompleteError

from stoker._logs import Log
from stoker.common import Failure, LogEvent, Settings
from stoker.front.http._connection import Connection
from stoker.front.http._replies import Answer, encode_reply, error_answer, new_request_id
from stoker.front.http._requests import HttpRequest, MalformedRequest, read_slow_head
from stoker.front.http._uploads import payload_limit_bytes
from stoker.ipc import wire
from stoker.ipc.parent import give_way

BACKLOG = 4096
_SKIP_LIMIT_S = 10.0
_LINGER_S = 2.0
_NO_LINGER = struct.pack("ii", 1, 0)
# A stream that always has another chunk ready lets others in after this many.
_CHUNKS_IN_A_TURN = 16

App = Callable[[Connection], Answer]


class AbortReply(Exception):
    """Raised by a reply's body to close the connection without the mark of a clean end."""


def _can_go_on(request: HttpRequest) -> bool:
    """Read past any unused body: most clients send it all before they look for an early error."""
    if request.left_bytes != 0 and not request.must_close:
        give_up_at = time.monotonic() + _SKIP_LIMIT_S
        with suppress(MalformedRequest):
            while request.read() and time.monotonic() < give_up_at:
                give_way()
    return request.left_bytes == 0 and not request.must_close


def _send(connection: Connection, answer: Answer, *, must_close: bool, can_chunk: bool) -> None:
    pieces = encode_reply(answer, must_close=must_close, can_chunk=can_chunk)
    for count, piece in enumerate(pieces, 1):
        connection.send(piece)
        if len(piece) > wire.SMALL_BYTES or not count % _CHUNKS_IN_A_TURN:
            give_way()


class Connections:
    def __init__(self, app: App, log: Log, settings: Settings, limit: int) -> None:
        self._app = app
        self._max_connection_s = settings.max_connection_s
        self._stall_s, self._deadline_s = settings.stall_s, settings.deadline_s
        self._payload_limit_bytes = payload_limit_bytes(settings)
        self._log = log
        self._open = 0
        self.replying = 0
        # In the order that they last began to wait for their caller.
        self._evictable: dict[Connection, None] = {}
        self._limit = limit

    def serve(self, sock: socket.socket, address: tuple[str, int], app: App | None = None) -> None:
        """`app` is for a port that has routes of its own."""
        connection = Connection(sock, self._evictable)
        self._open += 1
        if self._open > self._limit and self._evictable:
            self._evict(next(iter(self._evictable)))
        try:
            with suppress(OSError):
                sock.settimeout(self._stall_s)
                if self._converse(connection, app or self._app):
                    self._linger(sock)
        except Exception:
            self._log.emit(LogEvent.CONNECTION_FAILED, traceback=traceback.format_exc())
        finally:
            self._open -= 1
            connection.close()

    def close_idle(self) -> None:
        """So that their callers' next requests go to another server."""
        for connection in [each for each in self._evictable if each.is_idle]:
            connection.evict()

    def _converse(self, connection: Connection, app: App) -> bool:
        """True if it is we who end the connection."""
        data, receive = b"", connection.socket.recv
        while True:
            connection.allow_eviction()
            if data:  # It was pipelined.
                give_way()
            elif not (data := connection.receive()):
                return False
            if not (data := data.lstrip(b"\r\n")):  # Some clients end a body with a line break.
                continue
            connection.arrived_at = time.monotonic()
            try:
                try:
                    request = HttpRequest(data, receive)
                except IncompleteError:
                    with gevent.Timeout(self._deadline_s):
                        request = read_slow_head(data, receive)
            except (gevent.Timeout, MalformedRequest, OSError) as error:
                self._refuse_head(connection, error)
                return True
            connection.request = request
            if request.can_chunk and request.headers.get("EXPECT", "").lower() == "100-continue":
                if (request.left_bytes or 0) <= self._payload_limit_bytes:
                    connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")
                else:
                    request.must_close = True  # The body may or may not follow its refusal.
            self._reply(connection, request, app)
            if not _can_go_on(request):
                return True
            data = request.beyond

    def _reply(self, connection: Connection, request: HttpRequest, app: App) -> None:
        self.replying += 1
        try:
            answer = app(connection)
            if self._max_connection_s:  # A stream may yet outlast any age.
                is_old = time.monotonic() - connection.opened_at > self._max_connection_s
                request.must_close |= is_old or not isinstance(answer.body, list)
            request.must_close |= not (request.can_chunk or isinstance(answer.body, list))
            _send(connection, answer, must_close=request.must_close, can_chunk=request.can_chunk)
        except AbortReply:
            request.must_close = True
            if not request.can_chunk:  # An orderly close would mark a clean end, so reset.
                connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                raise ConnectionAbortedError from None
        except TimeoutError:
            message = f"The caller read nothing of its reply for {self._stall_s:g} s."
            self._log.emit(LogEvent.CONNECTION_DROPPED, message=message)
            raise
        finally:
            self.replying -= 1
            connection.stop_watching()
            if on_replied := connection.on_replied:
                connection.on_replied = None
                on_replied()

    def _refuse_head(self, connection: Connection, error: BaseException) -> None:
        if connection.was_evicted:
            return
        if isinstance(error, gevent.Timeout):
            message = "The deadline passed before all of the request's headers had arrived."
            failure = Failure("deadline_exceeded", message)
        elif isinstance(error, TimeoutError):
            message = f"The request's headers stalled for {self._stall_s:g} s."
            failure = Failure("request_timeout", message)
        elif isinstance(error, MalformedRequest):
            failure = Failure("bad_input", f"Not a valid HTTP request ({error}).")
        else:
            failure = Failure("bad_input", "The connection closed within the request's headers.")
        request_id = new_request_id()
        self._log.emit_failure(failure, request_id=request_id)
        _send(connection, error_answer(failure, request_id), must_close=True, can_chunk=True)

    def _linger(self, sock: socket.socket) -> None:
        """Closing with unread input sends a reset, which can overtake the reply."""
        sock.shutdown(socket.SHUT_WR)
        with gevent.Timeout(_LINGER_S, False):
            while sock.recv(wire.PIECE_BYTES):
                give_way()

    def _evict(self, connection: Connection) -> None:
        connection.evict()
        message = f"More than {self._limit} connections were open, and this had waited longest."
        self._log.emit(LogEvent.CONNECTION_DROPPED, message=message)
