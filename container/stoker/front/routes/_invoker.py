"""The one path that carries every route's invocation to its pool, and its answer back."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from math import inf

from stoker.common import Failure, Settings
from stoker.front.http import AbortReply, Answer, Connection, Uploads, error_answer
from stoker.front.models import Models
from stoker.front.routes._sessions import SESSION_HEADER, close_ended_sequences, read_session
from stoker.front.routes._trace_id import traced_request_id
from stoker.machine import Machine
from stoker.pool import Invocation, Pool
from stoker_handler._for_server import CUSTOM_ATTRIBUTES, TARGET_MODEL, Operation

_DEADLINE_MS = re.compile(r"(?:^|[;,])\s*deadline_ms\s*=([^;,]*)")
_ATTRIBUTES, _TARGET_MODEL = CUSTOM_ATTRIBUTES.upper(), TARGET_MODEL.upper()
_LONGEST_WAIT_S = 3600.0  # No caller of SageMaker's waits for more.


class StreamBroken(AbortReply):
    def __init__(self, failure: Failure, request_id: str) -> None:
        self.failure = failure
        self.request_id = request_id


class Invoker:
    def __init__(self, models: Models, machine: Machine, settings: Settings) -> None:
        self._models, self._log = models, machine.log
        self._uploads = Uploads(settings, machine.uploads)
        self._has_many = settings.multi_model
        self._deadline_s = settings.deadline_s

    def find(self, connection: Connection, name: str | None, version: str | None = None) -> Pool:
        """With no name, the only model, or the one that the request names as its target."""
        if not self._has_many:
            return self._models.find_or_load(name, version, inf)
        headers = connection.request.headers
        limit_s = min(self._deadline_s, asked_deadline_s(headers.get(_ATTRIBUTES, "")))
        name = name or headers.get(_TARGET_MODEL)
        return self._models.find_or_load(name, version, connection.arrived_at + limit_s)

    def find_by_body(
        self, connection: Connection, name_in: Callable[[bytes], str | None]
    ) -> tuple[Pool, Callable[[Invocation, Uploads], None]]:
        """The pool that the body names, and a `prepare` that gives the invocation that body."""
        arrived_at, limit_s = connection.arrived_at, self._deadline_s
        early = Invocation("", arrived_at, arrived_at + limit_s, limit_s, headers={})
        try:
            self._uploads.read(connection.request, early, self)
            pieces = early.body
            pool = self.find(connection, name_in(b"".join(pieces)))
        finally:
            self._uploads.release(early)

        def prepare(invocation: Invocation, uploads: Uploads) -> None:
            invocation.body = []
            while pieces:
                uploads.hold(invocation, pieces.pop(0))

        return pool, prepare

    def invoke(
        self,
        connection: Connection,
        pool: Pool | None = None,
        operation: Operation = "invoke",
        *,
        model_name: str = "",
        prepare: Callable[[Invocation, Uploads], None] | None = None,
        explain: Callable[[Failure, str], Answer] = error_answer,
    ) -> Answer:
        """`prepare` may look at the body, change it or raise a Failure, before it is queued."""
        pool, request, arrived_at = (
            pool or self.find(connection, None),
            connection.request,
            connection.arrived_at,
        )
        deadline_s = pool.settings.deadline_s
        wait_s = _LONGEST_WAIT_S if pool.settings.deadline_from == "start" else 0.0
        invocation = Invocation(
            traced_request_id(request.headers, self._log),
            arrived_at,
            arrived_at + wait_s + deadline_s,
            deadline_s,
            headers=request.headers,
            query=request.query,
            operation=operation,
            model_name=model_name,
        )
        try:
            self._submit(connection, invocation, pool, prepare)
            invocation.wait()
        except Failure as failure:
            pool.reporter.failed(invocation, failure)
            return explain(failure, invocation.id)
        finally:
            self._uploads.release(invocation)
        if pool.model.has_sequences:
            close_ended_sequences(invocation, pool)
        if invocation.is_reply_held:
            connection.on_replied = partial(pool.release, invocation)
            if invocation.has_ended:
                connection.stop_watching()
        if invocation.failure and not invocation.is_streaming:
            if invocation.failure.code == "out_of_memory":
                self._models.note_out_of_memory(pool, invocation.failure)
            return explain(invocation.failure, invocation.id)
        headers = [*(invocation.reply_headers or {}).items(), ("X-Request-Id", invocation.id)]
        if invocation.is_streaming:
            return Answer(invocation.status, headers, _stream(invocation, pool))
        return Answer(invocation.status, headers, list(invocation.pieces))

    def _submit(
        self,
        connection: Connection,
        invocation: Invocation,
        pool: Pool,
        prepare: Callable[[Invocation, Uploads], None] | None,
    ) -> None:
        pool.uploading += 1
        try:
            if refusal := pool.refusal():
                raise refusal
            if attributes := invocation.headers.get(_ATTRIBUTES):
                invocation.shorten(asked_deadline_s(attributes))
            if SESSION_HEADER in invocation.headers or pool.model.has_sequences:
                invocation.session_call = read_session(invocation, pool)
            self._uploads.read(connection.request, invocation, pool)
            if prepare:
                prepare(invocation, self._uploads)
        finally:
            pool.uploading -= 1
        invocation.drop_caller = connection.evict
        connection.watch(partial(pool.cancel, invocation, "The caller disconnected."))
        pool.submit(invocation)


def _stream(invocation: Invocation, pool: Pool) -> Iterator[bytes]:
    yield b""  # Sends the headers even if the first chunk is empty.
    while invocation.pieces or not invocation.has_ended:
        if not invocation.pieces:
            invocation.wait()
            continue
        piece = invocation.pieces.popleft()
        yield piece
        pool.note_sent(invocation, piece)
    if invocation.failure:
        raise StreamBroken(invocation.failure, invocation.id)


def asked_deadline_s(custom_attributes: str) -> float:
    if not (match := _DEADLINE_MS.search(custom_attributes)):
        return inf
    try:
        asked_s = float(match[1]) / 1000
    except ValueError:
        asked_s = 0
    if not asked_s > 0:
        raise Failure("bad_input", "deadline_ms, in the custom attributes, must be above 0.")
    return asked_s
