"""One invocation, from the caller's body to the answer."""

from collections.abc import Iterator, Mapping

from stoker._errors import Failure
from stoker._logs import Log
from stoker.front._held_replies import HeldReplies
from stoker.front.http._connection import Connection
from stoker.front.http._connections import AbortReply, Environ
from stoker.front.http._replies import Answer, deadline_s, error_answer, new_request_id
from stoker.front.http._uploads import Uploads
from stoker.pool._pool import Pool
from stoker.pool.io._invocation import Invocation, Part
from stoker.pool.policy._state import Request
from stoker_handler._protocol import QUERY

# These are the server's to send, not the handler's.
_OWN_HEADERS = frozenset(
    ("content-length", "transfer-encoding", "connection", "upgrade", "date", "x-request-id")
)


class StreamBroken(AbortReply):
    def __init__(self, failure: Failure, request_id: str) -> None:
        self.failure = failure
        self.request_id = request_id


class Invoker:
    def __init__(self, pool: Pool, log: Log) -> None:
        self._pool = pool
        self._uploads = Uploads(pool.settings)
        self.held_replies = HeldReplies(pool, log)

    def invoke(self, environ: Environ, extra_headers: Mapping[str, str] | None = None) -> Answer:
        """`extra_headers`, named in upper case, reach the handler in place of the caller's."""
        connection: Connection = environ["stoker.connection"]
        connection.headers.update(extra_headers or {})
        if query := environ.get("QUERY_STRING"):
            connection.headers[QUERY] = query
        return self.answer(connection)

    def answer(self, connection: Connection) -> Answer:
        request = Request(new_request_id(), connection.arrived_at, self._pool.settings.deadline_s)
        invocation = Invocation(request, connection.headers)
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
        reply_headers.append(("Content-Length", str(part.size_bytes)))
        return Answer(invocation.status, reply_headers, part.pieces)

    def _first_part(self, connection: Connection, invocation: Invocation) -> Part | Failure:
        pool, request = self._pool, invocation.request
        try:
            if refusal := pool.scheduler.refusal() or self.held_replies.refusal():
                raise refusal
            if attributes := connection.headers.get("X-AMZN-SAGEMAKER-CUSTOM-ATTRIBUTES"):
                request.set_deadline(deadline_s(attributes, request.deadline_s))
            self._uploads.read(connection, invocation)
        except Failure as failure:
            pool.reporter.failed(invocation, failure)
            return failure.with_traceback(None)
        connection.prevent_eviction()
        connection.on_hang_up(lambda: pool.abandon(invocation, "The caller disconnected."))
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
