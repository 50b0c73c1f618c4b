"""The one path that carries every route's invocation to the pool, and its answer back."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import flask

from stoker._logs import Log
from stoker.common import Failure, Settings, vertex_predict_path
from stoker.front.http import AbortReply, Answer, Connection, Uploads, error_answer, new_request_id
from stoker.front.models import Models
from stoker.front.routes._held_replies import HeldReplies
from stoker.front.routes._responses import flask_connection
from stoker.host import Host
from stoker.pool import Invocation, Part, Pool, Request
from stoker_handler._protocol import TARGET_MODEL, Operation

_DEADLINE_MS = re.compile(r"(?:^|[;,])\s*deadline_ms\s*=([^;,]*)")
# These are the server's to send, not the handler's.
_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection", "keep-alive", "upgrade"}
_OWN_HEADERS = _FRAMING_HEADERS | {"date", "x-request-id"}


class StreamBroken(AbortReply):
    def __init__(self, failure: Failure, request_id: str) -> None:
        self.failure = failure
        self.request_id = request_id


class Target(NamedTuple):
    """What a route has made of a request."""

    pool: Pool
    operation: Operation = "invoke"
    query: str = ""
    model_name: str = ""
    # Looks at the body, or changes it, before it is queued. It may raise a Failure.
    prepare: Callable[[Invocation, Uploads], None] | None = None
    explain: Callable[[Failure, str], Answer] = error_answer


class Invoker:
    def __init__(self, models: Models, host: Host, settings: Settings, log: Log) -> None:
        self._models = models
        self._uploads = Uploads(settings)
        self.held_replies = HeldReplies(models, host, settings, log)
        self._has_many = settings.multi_model
        self.fast_path = None
        # The fast path knows no route but /invocations, and no pool but the first.
        is_usual = vertex_predict_path(os.environ) != "/invocations"
        if is_usual and not (settings.multi_model or settings.reload):
            self.fast_path = partial(self.invoke, target=Target(models.find_or_load(None)))

    def invoke_from_flask(
        self, pool: Pool | None = None, operation: Operation = "invoke"
    ) -> Answer:
        """By default, the call is for the only model, or the one that it names as its target."""
        connection, query = flask_connection(), flask.request.environ["QUERY_STRING"]
        pool = pool or self._models.find_or_load(
            connection.headers.get(TARGET_MODEL.upper()) if self._has_many else None
        )
        return self.invoke(connection, Target(pool, operation, query))

    def invoke(self, connection: Connection, target: Target) -> Answer:
        pool, operation, query, model_name, _, explain = target
        request = Request(new_request_id(), connection.arrived_at, pool.settings.deadline_s)
        invocation = Invocation(request, connection.headers, query, operation, model_name)
        pool.callers += 1
        try:
            part = self._first_part(connection, invocation, target)
        except BaseException:
            self._finish(connection, invocation, pool)
            raise
        finally:
            self._uploads.release(invocation)
        if isinstance(part, Failure) or part.is_last:
            self._finish(connection, invocation, pool)
        if isinstance(part, Failure):
            if part.code == "out_of_memory":
                self._models.note_out_of_memory(pool, part)
            return explain(part, request.id)

        reply_headers = [
            header
            for header in invocation.reply_headers.items()
            if header[0].lower() not in _OWN_HEADERS
        ]
        reply_headers.append(("X-Request-Id", request.id))
        if not part.is_last:
            return Answer(
                invocation.status, reply_headers, _Stream(self, connection, invocation, pool, part)
            )
        self.held_replies.hold(connection, part.size_bytes)
        return Answer(invocation.status, reply_headers, part.pieces)

    def _first_part(
        self, connection: Connection, invocation: Invocation, target: Target
    ) -> Part | Failure:
        pool, request = target.pool, invocation.request
        try:
            if refusal := pool.health.refusal() or self.held_replies.refusal():
                raise refusal
            if attributes := connection.headers.get("X-AMZN-SAGEMAKER-CUSTOM-ATTRIBUTES"):
                request.set_deadline(asked_deadline_s(attributes, request.deadline_s))
            self._uploads.read(connection, invocation)
            if target.prepare:
                target.prepare(invocation, self._uploads)
        except Failure as failure:
            pool.reporter.failed(invocation, failure)
            return failure.with_traceback(None)
        connection.prevent_eviction()
        connection.on_hang_up(lambda: pool.cancel(invocation, "The caller disconnected."))
        pool.submit(invocation)
        return invocation.take()

    def _finish(self, connection: Connection, invocation: Invocation, pool: Pool) -> None:
        connection.stop_watching()
        connection.allow_eviction()
        pool.callers -= 1
        pool.release(invocation)


class _Stream:
    """A reply's body. Unlike a generator, it lets go of the pool even if it is never started."""

    def __init__(
        self,
        invoker: Invoker,
        connection: Connection,
        invocation: Invocation,
        pool: Pool,
        first: Part,
    ) -> None:
        self._invoker = invoker
        self._connection = connection
        self._invocation = invocation
        self._pool: Pool | None = pool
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
        pool, self._pool = self._pool, None
        if pool:
            self._invoker._finish(self._connection, self._invocation, pool)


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
