"""Reading a request with gunicorn's C parser, which also refuses every doubtful framing."""

import re
from collections.abc import Callable

from gunicorn_h1c import H1CProtocol, IncompleteError, ParseError, parse_request

from stoker.ipc import wire
from stoker.ipc.parent import give_way

_MOST_HEAD_BYTES = 1024 * 1024
_NOT_IN_A_TARGET = re.compile(rb"[^\x21-\x7e]")
# So that a trickle does not make millions of pieces.
_LEAST_PIECE_BYTES = wire.SMALL_BYTES // 4


class MalformedRequest(Exception):
    """The bytes are not HTTP. The text is a word for the kind of fault, and quotes none of them."""


class HttpRequest:
    """A head, and a body that begins in what has been read and may go on in the socket."""

    __slots__ = (
        "_chunks",
        "_decoded",
        "_receive",
        "beyond",
        "can_chunk",
        "headers",
        "left_bytes",
        "method",
        "must_close",
        "path",
        "query",
    )

    def __init__(self, data: bytes, receive: Callable[[int], bytes]) -> None:
        """Raises IncompleteError unless `data` holds the whole head."""
        try:
            parsed = parse_request(data)
        except ParseError as error:
            raise MalformedRequest(type(error).__name__) from None
        pairs, consumed, target = parsed["headers"], parsed["consumed"], parsed["path"]
        # Names are in upper case.
        self.headers = {
            name.decode("latin-1").upper(): text.decode("latin-1") for name, text in pairs
        }
        if len(self.headers) < len(pairs):
            self.headers = _with_repeats_joined(pairs)
        if _NOT_IN_A_TARGET.search(target):
            raise MalformedRequest("InvalidRequestLine")
        self.method: str = parsed["method"].decode()
        self.path, _, self.query = target.decode().partition("?")
        self.can_chunk: bool = parsed["minor_version"] > 0
        wish = self.headers.get("CONNECTION", "").lower()
        self.must_close = "close" in wish or not (self.can_chunk or "keep-alive" in wish)
        self._receive = receive
        self.beyond = data[consumed:]  # Received, and not yet read as this request's.
        # Of the body. None while it is chunked and has not ended.
        self.left_bytes: int | None = int(self.headers.get("CONTENT-LENGTH", "").lstrip("0") or 0)
        if coding := self.headers.get("TRANSFER-ENCODING"):
            if coding.lower() != "chunked":
                raise MalformedRequest("UnsupportedTransferCoding")
            self._decoded: list[bytes] = []
            self.left_bytes, self._chunks = None, H1CProtocol(on_body=self._decoded.append)
            self._feed(data[:consumed])

    @property
    def has_whole_body(self) -> bool:
        return self.left_bytes is not None and self.left_bytes <= len(self.beyond)

    def read(self) -> bytes:
        """The next piece of the body. It is empty at the end, and if the body is cut short."""
        if (left_bytes := self.left_bytes) is None:
            return self._read_chunks()
        piece, self.beyond = self.beyond[:left_bytes], self.beyond[left_bytes:]
        if len(piece) == left_bytes:
            self.left_bytes = 0
            return piece
        limit_bytes = min(left_bytes, wire.PIECE_BYTES)
        while len(piece) < min(limit_bytes, _LEAST_PIECE_BYTES):
            if not (more := self._receive(limit_bytes - len(piece))):
                break
            piece += more
        self.left_bytes = left_bytes - len(piece)
        return piece

    def _read_chunks(self) -> bytes:
        piece = b""
        while len(piece) < _LEAST_PIECE_BYTES and self.left_bytes is None:
            data, self.beyond = self.beyond[: wire.SMALL_BYTES], self.beyond[wire.SMALL_BYTES :]
            if not (data := data or self._receive(wire.SMALL_BYTES)):
                raise MalformedRequest("NoMoreData")
            self._feed(data)
            piece = b"".join([piece, *self._decoded])
            self._decoded.clear()
            if self._chunks.is_complete:
                self.left_bytes, self.beyond = 0, self._chunks.remaining() + self.beyond
                self.must_close |= self._chunks.remaining_truncated
            elif len(piece) < _LEAST_PIECE_BYTES:  # Much framing around little data.
                give_way()
        return piece

    def _feed(self, data: bytes) -> None:
        try:
            self._chunks.feed(data)
        except ValueError as error:
            raise MalformedRequest(type(error).__name__) from None


def read_slow_head(data: bytes, receive: Callable[[int], bytes]) -> HttpRequest:
    """For a head that did not come in one piece."""
    while len(data) < _MOST_HEAD_BYTES:
        if not (more := receive(wire.SMALL_BYTES)):
            raise ConnectionAbortedError
        data += more
        try:
            return HttpRequest(data, receive)
        except IncompleteError:
            give_way()
    raise MalformedRequest("LimitRequestHeaders")


def _with_repeats_joined(pairs: list[tuple[bytes, bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, text in (
        (name.decode("latin-1").upper(), text.decode("latin-1")) for name, text in pairs
    ):
        headers[name] = f"{headers[name]},{text}" if name in headers else text
    return headers
