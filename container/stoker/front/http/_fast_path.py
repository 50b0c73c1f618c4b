"""The fast path for the usual request: a plain POST to /invocations with a Content-Length.

gunicorn's C parser reads it, but its request and response objects, WSGI and Flask are left out:
together they cost more than all the rest of a small call. Anything unusual is left to them.
"""

import socket

from gunicorn_h1c import parse_request

from stoker.front.http._connection import Connection
from stoker.ipc import wire

_REQUEST_LINE = b"POST /invocations HTTP/1.1\r\n"
_UNUSUAL_HEADERS = frozenset(("TRANSFER-ENCODING", "EXPECT", "UPGRADE"))
_MOST_LENGTH_DIGITS = 18


class FastPathBody:
    """A body that begins in what has been read, and may go on in the socket."""

    __slots__ = ("_left_bytes", "_socket", "_start", "beyond")

    def __init__(self, sock: socket.socket, received: bytes, size_bytes: int) -> None:
        self._socket = sock
        self._start, self.beyond = received[:size_bytes], received[size_bytes:]
        self._left_bytes = size_bytes - len(self._start)

    def read(self, limit_bytes: int) -> bytes:
        if self._start or not self._left_bytes:
            piece, self._start = self._start, b""
            return piece
        # Whatever has come, but not so little that a trickle would make millions of pieces.
        limit_bytes = min(limit_bytes, self._left_bytes)
        piece = self._socket.recv(limit_bytes)
        while 0 < len(piece) < min(limit_bytes, wire.SMALL_BYTES // 4):
            if not (more := self._socket.recv(limit_bytes - len(piece))):
                break
            piece += more
        self._left_bytes -= len(piece)
        return piece


def take_request(connection: Connection, data: bytes) -> FastPathBody | None:
    """Put the request on the connection, if `data` holds the whole head of a usual one."""
    if not data.startswith(_REQUEST_LINE):
        return None
    try:
        parsed = parse_request(data)
    except Exception:
        return None
    pairs = parsed["headers"]
    headers = {name.decode("latin-1").upper(): value.decode("latin-1") for name, value in pairs}
    length = headers.get("CONTENT-LENGTH", "")
    if (
        len(headers) != len(pairs)
        or not (length.isascii() and length.isdigit() and len(length) <= _MOST_LENGTH_DIGITS)
        or not _UNUSUAL_HEADERS.isdisjoint(headers)
        or headers.get("CONNECTION", "keep-alive").lower() != "keep-alive"
    ):
        return None
    received, size_bytes = data[parsed["consumed"] :], int(length)
    body = FastPathBody(connection.socket, received, size_bytes)
    connection.headers, connection.read_body = headers, body.read
    connection.has_whole_body, connection.can_chunk = len(received) >= size_bytes, True
    return body
