"""Reading request bodies, within the limits on their size, their total and their time."""

import time
import zlib
from math import inf

import gevent

from stoker.common import MB, Failure, ServerSettings
from stoker.front.http._connection import Connection, MalformedRequest
from stoker.ipc import wire
from stoker.ipc.parent import give_way
from stoker.pool import Invocation

_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS


class Uploads:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._payload_limit_bytes = settings.max_payload_mb * MB or inf
        self._held_bytes = 0

    def read(self, connection: Connection, invocation: Invocation) -> None:
        """Fill the invocation's body, or raise a Failure. Either way, call `release` afterwards."""
        read = connection.read_body
        if connection.has_whole_body:
            if body := read(wire.PIECE_BYTES):
                self._hold(invocation, body)
            return
        length = connection.headers.get("CONTENT-LENGTH")
        declared_bytes = int(length) if length else None
        self._check_size(declared_bytes or 0)
        deadline = gevent.Timeout(max(0.0, invocation.request.deadline_at - time.monotonic()))
        try:
            with deadline:
                while invocation.body_bytes != declared_bytes and (piece := read(wire.PIECE_BYTES)):
                    self._hold(invocation, piece)
                    if invocation.body_bytes > wire.PIECE_BYTES:
                        give_way()
        except gevent.Timeout:
            message = f"The deadline passed {_before(declared_bytes)} had arrived."
            raise _broken(connection, "deadline_exceeded", message) from None
        except TimeoutError:
            message = f"The upload stalled for {self._settings.stall_s:g} s; see stall_s."
            raise _broken(connection, "request_timeout", message) from None
        except (OSError, MalformedRequest) as error:
            kind = error if isinstance(error, MalformedRequest) else type(error).__name__
            message = f"The body is cut short or wrongly chunked ({kind})."
            raise _broken(connection, "bad_input", message) from None
        if declared_bytes and invocation.body_bytes < declared_bytes:
            message = f"The body ended {_before(declared_bytes)} had arrived."
            raise _broken(connection, "bad_input", message)

    def decompress(self, invocation: Invocation) -> None:
        """Undo gzip or deflate, within the same limits."""
        pieces, inflater = invocation.body, zlib.decompressobj(_ANY_ZLIB_HEADER)
        self.release(invocation)
        invocation.body_bytes = 0
        try:
            for piece in pieces:
                while data := inflater.decompress(piece, wire.PIECE_BYTES):
                    self._hold(invocation, data)
                    piece = inflater.unconsumed_tail
                    give_way()
                    if time.monotonic() > invocation.request.deadline_at:
                        message = "The deadline passed while the body was being decompressed."
                        raise Failure("deadline_exceeded", message)
        except zlib.error as error:
            raise Failure("bad_input", f"The body cannot be decompressed: {error}.") from None
        if not inflater.eof or inflater.unused_data:
            raise Failure("bad_input", "The compressed body is cut short, or something follows it.")

    def release(self, invocation: Invocation) -> None:
        if invocation.body:
            self._held_bytes -= invocation.body_bytes
            invocation.body = []

    def _hold(self, invocation: Invocation, piece: bytes) -> None:
        invocation.body.append(piece)
        invocation.body_bytes += len(piece)
        self._held_bytes += len(piece)
        self._check_size(invocation.body_bytes)
        limit_mb = self._settings.max_queue_mb
        if self._held_bytes > max(limit_mb * MB, invocation.body_bytes):
            raise Failure("overloaded", f"The queue is full: max_queue_mb is {limit_mb:g}.")

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._payload_limit_bytes:
            limit_mb = self._settings.max_payload_mb
            raise Failure(
                "payload_too_large",
                f"The body is over {limit_mb:g} MB. Raise max_payload_mb (STOKER_MAX_PAYLOAD_MB, "
                "or SAGEMAKER_MAX_PAYLOAD_IN_MB) to accept it.",
            )


def _broken(connection: Connection, code: str, message: str) -> Failure:
    connection.must_close = True  # Where the next request would begin is unknown.
    return Failure(code, message)


def _before(declared_bytes: int | None) -> str:
    if declared_bytes is None:
        return "before the whole body"
    return f"before all of the declared {declared_bytes} bytes"
