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
from typing import Any

import gevent

from stoker._logs import Log
from stoker.common import Failure, LogEvent, Settings
from stoker.front.http._connection import Connection, MalformedRequest
from stoker.front.http._fast_path import take_request
from stoker.front.http._replies import Answer, encode_reply, error_answer, new_request_id
from stoker.ipc import wire
from stoker.ipc.parent import give_way

_SKIP_LIMIT_S = 10.0
_LINGER_S = 2.0
_NO_LINGER = struct.pack("ii", 1, 0)

Environ = dict[str, Any]
# Puts the request that begins with these bytes on the connection. Gives its WSGI environ, and a way
# to take whatever has been read beyond it.
HeadParser = Callable[[Connection, bytes], tuple[Environ, Callable[[], bytes]]]


class AbortReply(Exception):
    """Raised by a reply's body to close the connection without the mark of a clean end."""


def _can_go_on(connection: Connection) -> bool:
    """Read past any unused body: most clients send it all before they look for an early error."""
    if connection.must_close or connection.has_whole_body:
        return not connection.must_close
    give_up_at = time.monotonic() + _SKIP_LIMIT_S
    with suppress(MalformedRequest):
        while connection.read_body(wire.PIECE_BYTES):
            if time.monotonic() > give_up_at:
                return False
            give_way()
        return True
    return False


def _send(connection: Connection, answer: Answer) -> None:
    is_stream = not isinstance(answer.body, list)
    connection.must_close |= is_stream and not connection.can_chunk
    try:
        for piece in encode_reply(
            answer, must_close=connection.must_close, can_chunk=connection.can_chunk
        ):
            connection.send(piece)
            if len(piece) > wire.SMALL_BYTES:
                give_way()
    finally:
        if hasattr(answer.body, "close"):
            answer.body.close()


class Connections:
    def __init__(
        self,
        parse_head: HeadParser,
        answer: Callable[[Connection, Environ], Answer],
        invoke: Callable[[Connection], Answer] | None,
        log: Log,
        settings: Settings,
        limit: int,
    ) -> None:
        self._parse_head = parse_head
        self._answer = answer
        self._invoke = invoke  # For the fast path.
        self._stall_s, self._deadline_s = settings.stall_s, settings.deadline_s
        self._log = log
        self._open = 0
        self.replying = 0
        # In the order that they last began to wait for their caller.
        self._evictable: dict[Connection, None] = {}
        self._limit = limit

    def serve(self, sock: socket.socket, address: tuple[str, int]) -> None:
        connection = Connection(sock, address, self._evictable)
        self._open += 1
        if self._open > self._limit and self._evictable:
            self._evict(next(iter(self._evictable)))
        try:
            with suppress(OSError):
                self._converse(connection)
        except Exception:
            self._log.emit(LogEvent.CONNECTION_FAILED, traceback=traceback.format_exc())
        finally:
            self._open -= 1
            connection.close()

    def _converse(self, connection: Connection) -> None:
        connection.socket.settimeout(self._stall_s)
        data: bytes | None = b""
        while data is not None:
            connection.allow_eviction()
            if not (data := data or connection.receive()):
                return
            connection.arrived_at = time.monotonic()
            data = self._answer_one(connection, data)
        self._linger(connection.socket)

    def _answer_one(self, connection: Connection, data: bytes) -> bytes | None:
        """Return what has been read of the next request, or None if there must not be one."""
        if self._invoke and (body := take_request(connection, data)):
            self._reply(connection, self._invoke)
            return body.beyond if _can_go_on(connection) else None
        try:
            with gevent.Timeout(self._deadline_s):
                environ, take_rest = self._parse_head(connection, data)
        except (gevent.Timeout, MalformedRequest, OSError) as error:
            self._refuse_head(connection, error)
            return None
        self._reply(connection, lambda connection: self._answer(connection, environ))
        return take_rest() if _can_go_on(connection) else None

    def _reply(self, connection: Connection, answer: Callable[[Connection], Answer]) -> None:
        self.replying += 1
        try:
            _send(connection, answer(connection))
        except AbortReply:
            connection.must_close = True
            if not connection.can_chunk:  # An orderly close would mark a clean end, so reset.
                connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                raise ConnectionAbortedError from None
        except TimeoutError:
            message = f"The caller read nothing of its reply for {self._stall_s:g} s."
            self._log.emit(LogEvent.CONNECTION_DROPPED, message=message)
            raise
        finally:
            self.replying -= 1
            if connection.on_replied:
                connection.on_replied()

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
        connection.must_close = True
        _send(connection, error_answer(failure, request_id))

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
