"""The one path that carries every route's invocation to the pool, and its answer back."""

import re
from collections.abc import Iterator

import flask

from stoker._logs import Log
from stoker.common import MB, Failure, ServerSettings
from stoker.front.http import AbortReply, Answer, Connection, Uploads, error_answer, new_request_id
from stoker.front.routes._held_replies import HeldReplies
from stoker.front.routes._responses import flask_connection
from stoker.host import Host
from stoker.pool import Invocation, Part, Pool, Request
from stoker_handler._protocol import Operation

_DEADLINE_MS = re.compile(r"(?:^|[;,])\s*deadline_ms\s*=([^;,]*)")
# These are the server's to send, not the handler's.
_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection", "keep-alive", "upgrade"}
_OWN_HEADERS = _FRAMING_HEADERS | {"date", "x-request-id"}


class StreamBroken(AbortReply):
    def __init__(self, failure: Failure, request_id: str) -> None:
        self.failure = failure
        self.request_id = request_id


class Invoker:
    def __init__(self, pool: Pool, host: Host, settings: ServerSettings, log: Log) -> None:
        self._pool = pool
        self._uploads = Uploads(settings)
        self.held_replies = HeldReplies(pool, host, settings.max_queue_mb * MB, log)

    def invoke_from_flask(self, operation: Operation = "invoke") -> Answer:
        return self.invoke(flask_connection(), operation, flask.request.environ["QUERY_STRING"])

    def invoke(
        self, connection: Connection, operation: Operation = "invoke", query: str = ""
    ) -> Answer:
        request = Request(new_request_id(), connection.arrived_at, self._pool.settings.deadline_s)
        invocation = Invocation(request, connection.headers, query, operation)
        try:
            part = self._first_part(connection, invocation)
        except BaseException:
            self._finish(connection, invocation)
            raise
        finally:
            self._uploads.release(invocation)
        if isinstance(part, Failure) or part.is_last:
            self._finish(connection, invocation)
        if isinstance(part, Failure):
            return error_answer(part, request.id)

        reply_headers = [
            header
            for header in invocation.reply_headers.items()
            if header[0].lower() not in _OWN_HEADERS
        ]
        reply_headers.append(("X-Request-Id", request.id))
        if not part.is_last:
            return Answer(
                invocation.status, reply_headers, _Stream(self, connection, invocation, part)
            )
        self.held_replies.hold(connection, part.size_bytes)
        return Answer(invocation.status, reply_headers, part.pieces)

    def _first_part(self, connection: Connection, invocation: Invocation) -> Part | Failure:
        pool, request = self._pool, invocation.request
        try:
            if refusal := pool.health.refusal() or self.held_replies.refusal():
                raise refusal
            if attributes := connection.headers.get("X-AMZN-SAGEMAKER-CUSTOM-ATTRIBUTES"):
                request.set_deadline(asked_deadline_s(attributes, request.deadline_s))
            self._uploads.read(connection, invocation)
        except Failure as failure:
            pool.reporter.failed(invocation, failure)
            return failure.with_traceback(None)
        connection.prevent_eviction()
        connection.on_hang_up(lambda: pool.cancel(invocation, "The caller disconnected."))
        pool.submit(invocation)
        return invocation.take()

    def _finish(self, connection: Connection, invocation: Invocation) -> None:
        connection.stop_watching()
        connection.allow_eviction()
        self._pool.release(invocation)


class _Stream:
    """A reply's body. Unlike a generator, it lets go of the pool even if it is never started."""

    def __init__(
        self, invoker: Invoker, connection: Connection, invocation: Invocation, first: Part
    ) -> None:
        self._invoker = invoker
        self._connection = connection
        self._invocation = invocation
        self._first = first

    def __iter__(self) -> Iterator[bytes]:
        part: Part | Failure = self._first
        yield b""  # Sends the headers even if the first chunk is empty.
        while isinstance(part, Part):
            self._invoker.held_replies.hold(self._connection, part.size_bytes)
            yield from part.pieces
            if part.is_last:
                return
            part = self._invocation.take()
        raise StreamBroken(part, self._invocation.request.id)

    def close(self) -> None:
        self._invoker._finish(self._connection, self._invocation)


def asked_deadline_s(custom_attributes: str, longest_s: float) -> float:
    """A caller may shorten its deadline, but not lengthen it."""
    match = _DEADLINE_MS.search(custom_attributes)
    if not match:
        return longest_s
    try:
        asked_s = float(match[1]) / 1000
    except ValueError:
        asked_s = 0
    if not asked_s > 0:
        raise Failure("bad_input", "deadline_ms, in the custom attributes, must be above 0.")
    return min(asked_s, longest_s)
