"""Reading request bodies, within the limits on their size, their total and their time."""

import time
import zlib
from math import inf

import gevent

from stoker.common import MB, Failure, ServerSettings, to_mb
from stoker.front.http._requests import HttpRequest, MalformedRequest
from stoker.ipc import wire
from stoker.ipc.parent import give_way
from stoker.machine import Budget
from stoker.pool import Invocation

_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS
_LOOK_EVERY_BYTES = 16 * MB


def payload_limit_bytes(settings: ServerSettings) -> float:
    return settings.max_payload_mb * MB or inf


class Uploads:
    """Small bodies count against no budget, so that large ones cannot shut them out."""

    def __init__(self, settings: ServerSettings, budget: Budget) -> None:
        self._settings = settings
        self._payload_limit_bytes = payload_limit_bytes(settings)
        self._budget = budget
        self._owners: dict[Invocation, object] = {}  # Whose share of the budget each is charged to.

    def read(self, request: HttpRequest, invocation: Invocation, owner: object) -> None:
        """Fill the invocation's body, or raise a Failure. Either way, call `release` afterwards."""
        self._owners[invocation], declared_bytes = owner, request.left_bytes
        self._check_size(declared_bytes or 0)
        if request.has_whole_body:
            invocation.body, invocation.body_bytes = [request.read()], declared_bytes or 0
            return
        try:
            with gevent.Timeout(max(0.0, invocation.deadline_at - time.monotonic())):
                while piece := request.read():
                    self.hold(invocation, piece)
                    if request.left_bytes != 0 and (declared_bytes or inf) > wire.PIECE_BYTES:
                        give_way()
        except gevent.Timeout:
            message = f"The deadline passed {_before(declared_bytes)} had arrived."
            raise _broken(request, "deadline_exceeded", message) from None
        except TimeoutError:
            message = f"The upload stalled for {self._settings.stall_s:g} s; see stall_s."
            raise _broken(request, "request_timeout", message) from None
        except (OSError, MalformedRequest) as error:
            kind = error if isinstance(error, MalformedRequest) else type(error).__name__
            message = f"The body is cut short or wrongly chunked ({kind})."
            raise _broken(request, "bad_input", message) from None
        if request.left_bytes:
            message = f"The body ended {_before(declared_bytes)} had arrived."
            raise _broken(request, "bad_input", message)

    def decompress(self, invocation: Invocation) -> None:
        """Undo gzip or deflate, within the same limits."""
        pieces, inflater = invocation.body, zlib.decompressobj(_ANY_ZLIB_HEADER)
        self._budget.add(self._owners[invocation], -_charged_bytes(invocation))
        invocation.body, invocation.body_bytes = [], 0
        try:
            for piece in pieces:
                while data := inflater.decompress(piece, wire.PIECE_BYTES):
                    self.hold(invocation, data)
                    piece = inflater.unconsumed_tail
                    give_way()
                    if time.monotonic() > invocation.deadline_at:
                        message = "The deadline passed while the body was being decompressed."
                        raise Failure("deadline_exceeded", message)
        except zlib.error as error:
            raise Failure("bad_input", f"The body cannot be decompressed: {error}.") from None
        if not inflater.eof or inflater.unused_data:
            raise Failure("bad_input", "The compressed body is cut short, or something follows it.")

    def release(self, invocation: Invocation) -> None:
        owner = self._owners.pop(invocation, None)
        if charged_bytes := _charged_bytes(invocation):
            self._budget.add(owner, -charged_bytes)
        invocation.body = []

    def hold(self, invocation: Invocation, piece: bytes) -> None:
        owner, budget, earlier_bytes = self._owners[invocation], self._budget, invocation.body_bytes
        charged_bytes = _charged_bytes(invocation)
        invocation.body.append(piece)
        invocation.body_bytes = size_bytes = earlier_bytes + len(piece)
        budget.add(owner, _charged_bytes(invocation) - charged_bytes)
        self._check_size(size_bytes)
        # One body is always let in, if the machine could hold a worker's copy of it too.
        is_alone = budget.held_by(owner) <= size_bytes
        if _charged_bytes(invocation) and not is_alone and budget.room_bytes(owner) < 0:
            raise Failure(
                "overloaded",
                f"{to_mb(budget.held_by(owner)):g} MB of bodies are waiting, which is all that "
                "max_queue_mb and the free memory allow.",
            )
        is_due = size_bytes // _LOOK_EVERY_BYTES > earlier_bytes // _LOOK_EVERY_BYTES
        if is_due and not budget.could_hold(size_bytes):
            message = f"There is no memory for a body of over {to_mb(size_bytes):g} MB."
            raise Failure("payload_too_large" if is_alone else "overloaded", message)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._payload_limit_bytes:
            limit_mb = self._settings.max_payload_mb
            raise Failure(
                "payload_too_large",
                f"The body is over {limit_mb:g} MB. Raise max_payload_mb (STOKER_MAX_PAYLOAD_MB, "
                "or SAGEMAKER_MAX_PAYLOAD_IN_MB) to accept it.",
            )


def _charged_bytes(invocation: Invocation) -> int:
    return invocation.body_bytes if invocation.body_bytes > wire.SMALL_BYTES else 0


def _broken(request: HttpRequest, code: str, message: str) -> Failure:
    request.must_close = True  # Where the next request would begin is unknown.
    return Failure(code, message)


def _before(declared_bytes: int | None) -> str:
    if declared_bytes is None:
        return "before the whole body"
    return f"before all of the declared {declared_bytes} bytes"
