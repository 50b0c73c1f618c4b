"""Callers' connections: keep-alive, stalls, and making room so that /ping always gets in.

gunicorn parses each request. This takes the place of its loop around that, which has one timeout
for idle and stalled callers alike and logs neither.
"""

import socket
import struct
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import gevent
from gunicorn import http
from gunicorn.http import wsgi
from gunicorn.http.errors import NoMoreData, ParseException

from stoker._errors import Failure
from stoker._logs import Log
from stoker._settings import Settings
from stoker.front.http._connection import Connection
from stoker.front.http._fast_path import send_answer, take_request
from stoker.front.http._replies import Answer, last_reply, new_request_id
from stoker.ipc._wire import PIECE_BYTES
from stoker.ipc.parent._turns import give_way

_SKIP_LIMIT_S = 10.0
_LINGER_S = 2.0
_NO_LINGER = struct.pack("ii", 1, 0)

Environ = dict[str, Any]
Application = Callable[[Environ, Callable[..., Any]], Iterable[bytes]]


class AbortReply(Exception):
    """Raised by a reply's body to close the connection without the mark of a clean end."""


def _can_go_on(connection: Connection) -> bool:
    """Read past any unused body: most clients send it all before they look for an early error."""
    if connection.must_close or connection.has_whole_body:
        return not connection.must_close
    give_up_at = time.monotonic() + _SKIP_LIMIT_S
    with suppress(ParseException):
        while connection.read_body(PIECE_BYTES):
            if time.monotonic() > give_up_at:
                return False
            give_way()
        return True
    return False


def _close(body: Iterable[bytes]) -> None:
    if hasattr(body, "close"):
        body.close()


class Connections:
    def __init__(
        self,
        cfg: Any,
        application: Application,
        invoke: Callable[[Connection], Answer],
        log: Log,
        settings: Settings,
        limit: int,
    ) -> None:
        self._cfg = cfg
        self._application = application
        self._invoke = invoke
        self._stall_s, self._deadline_s = settings.stall_s, settings.deadline_s
        self._log = log
        self._open = 0
        self.replying = 0
        # In the order that they last began to wait for their caller.
        self._evictable: dict[Connection, None] = {}
        self._limit = limit

    def serve(self, sock: socket.socket, address: tuple[str, int]) -> None:
        connection = Connection(sock, self._evictable)
        self._open += 1
        if self._open > self._limit and self._evictable:
            self._evict(next(iter(self._evictable)))
        try:
            with suppress(OSError):
                self._converse(connection, address)
        except Exception:
            self._log.emit("error", "connection_failed", traceback=traceback.format_exc())
        finally:
            self._open -= 1
            connection.close()

    def _converse(self, connection: Connection, address: tuple[str, int]) -> None:
        connection.socket.settimeout(self._stall_s)
        data: bytes | None = b""
        while data is not None:
            connection.allow_eviction()
            if not (data := data or connection.receive()):
                return
            connection.arrived_at = time.monotonic()
            data = self._answer_one(connection, address, data)
        self._linger(connection.socket)

    def _answer_one(self, connection: Connection, address: Any, data: bytes) -> bytes | None:
        """Return what has been read of the next request, or None if there must not be one."""
        if body := take_request(connection, data):
            self._reply(self._reply_on_fast_path, connection)
            return body.beyond if _can_go_on(connection) else None

        parser = http.get_parser(self._cfg, connection.socket, address)
        parser.unreader.unread(data)
        try:
            with gevent.Timeout(self._deadline_s):
                request = next(parser)
        except (gevent.Timeout, TimeoutError, NoMoreData, ParseException, ConnectionError) as error:
            self._refuse_head(connection, error)
            return None
        connection.headers = {}
        for name, value in request.headers:
            earlier = connection.headers.get(name)
            connection.headers[name] = value if earlier is None else f"{earlier},{value}"
        connection.read_body, connection.has_whole_body = request.body.read, False
        self._reply(self._reply_through_wsgi, connection, request, address)
        return parser.unreader.take_buffered() if _can_go_on(connection) else None

    def _reply(self, how: Callable[..., None], connection: Connection, *arguments: Any) -> None:
        self.replying += 1
        try:
            how(connection, *arguments)
        except AbortReply:
            connection.must_close = True
        except TimeoutError:
            message = f"The caller read nothing of its reply for {self._stall_s:g} s."
            self._log.emit("warning", "connection_dropped", message=message)
            raise
        finally:
            self.replying -= 1
            if connection.on_replied:
                connection.on_replied()

    def _reply_on_fast_path(self, connection: Connection) -> None:
        answer = self._invoke(connection)
        try:
            send_answer(connection, answer)
        finally:
            _close(answer.body)

    def _reply_through_wsgi(self, connection: Connection, request: Any, address: Any) -> None:
        # gunicorn would take this one for a proxy's word on where the routes are.
        request.headers = [header for header in request.headers if header[0] != "SCRIPT_NAME"]
        own_address = connection.socket.getsockname()
        response, environ = wsgi.create(request, connection, address, own_address, self._cfg)
        environ["stoker.connection"] = connection
        body = self._application(environ, response.start_response)
        try:
            if connection.must_close:
                response.force_close()
            for piece in body:
                response.write(piece)
                give_way()
            response.close()
        except AbortReply:
            if response.chunked:
                raise
            # Under HTTP/1.0 an orderly close is the mark of a clean end, so reset instead.
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            raise ConnectionAbortedError from None
        finally:
            _close(body)
        connection.must_close = response.should_close()

    def _refuse_head(self, connection: Connection, error: BaseException) -> None:
        if connection.was_evicted:
            return
        if isinstance(error, gevent.Timeout):
            message = "The deadline passed before all of the request's headers had arrived."
            failure = Failure("deadline_exceeded", message)
        elif isinstance(error, TimeoutError):
            message = f"The request's headers stalled for {self._stall_s:g} s."
            failure = Failure("request_timeout", message)
        elif isinstance(error, ParseException):
            # Only the kind of error: its text quotes the caller's bytes, which may be a payload.
            failure = Failure("bad_input", f"Not a valid HTTP request ({type(error).__name__}).")
        else:
            failure = Failure("bad_input", "The connection closed within the request's headers.")
        request_id = new_request_id()
        self._log.emit(
            "error" if failure.status >= 500 else "warning",
            "request_failed",
            code=failure.code,
            message=failure.message,
            request_id=request_id,
            status=failure.status,
        )
        connection.socket.sendall(last_reply(failure.status, failure.body(request_id)))

    def _linger(self, sock: socket.socket) -> None:
        """Closing with unread input sends a reset, which can overtake the reply."""
        sock.shutdown(socket.SHUT_WR)
        with gevent.Timeout(_LINGER_S, False):
            while sock.recv(PIECE_BYTES):
                give_way()

    def _evict(self, connection: Connection) -> None:
        connection.evict()
        message = f"More than {self._limit} connections were open, and this had waited longest."
        self._log.emit("warning", "connection_dropped", message=message)
