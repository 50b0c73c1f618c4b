"""However a request is cut up, the front reads the body that gunicorn's own parser reads."""

from io import BytesIO
from types import SimpleNamespace

from gunicorn import http
from gunicorn.config import Config
from gunicorn_h1c import IncompleteError

from stoker.front.http._requests import HttpRequest, MalformedRequest, read_slow_head

_REQUEST_LINE = b"POST /invocations HTTP/1.1\r\n"
_CHUNKED = b"Host: a\r\nTransfer-Encoding: chunked\r\n\r\n"
# The first byte is the size of a read.
SEEDS = [
    b"\xffHost: a\r\nContent-Length: 2\r\n\r\nhi",
    b"\x03Host: a:80\r\nConnection: close\r\ncontent-length:  1 \r\nX_y:\t\xe9\r\n\r\nxGET /",
    b"\xffHost: a\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"\x00" + _CHUNKED + b"2\r\nhi\r\n1;x=y\r\n!\r\n0\r\nTrailer: 1\r\n\r\nGET /",
    b"\x03" + _CHUNKED + b"0\r\nno colon\r\n0\r\n\r\nGET /",
    b"\xff" + _CHUNKED + b"2\r\nhi\r\n0\r\n\r\nGET /",
    b"\xffHost: a\r\nContent-Length: 0\r\nA: b\r\n c\r\nContent-Type: text/csv\r\n\r\n",
    b"\x07Host: a\r\nContent-Length: 9\r\n\r\nshort",
    b"\xffHost: a\r\nContent-Length: 0\r\nLong: " + b"v" * 8200 + b"\r\n\r\n",
]
_CONFIG = Config()
_CONFIG.set("header_map", "dangerous")


def _ours(data, read_bytes):
    """The body, and what follows it. None if the request is refused."""
    stream = BytesIO(data)

    def receive(limit_bytes):
        return stream.read(min(limit_bytes, read_bytes))

    try:
        try:
            request = HttpRequest(first := receive(read_bytes), receive)
        except IncompleteError:
            request = read_slow_head(first, receive)
        body = b"".join(iter(request.read, b""))
    except (MalformedRequest, ConnectionAbortedError):
        return None
    return None if request.left_bytes else (body, request.beyond + stream.read())


def check(data):
    sent = _REQUEST_LINE + data[1:]
    if not (ours := _ours(sent, 1 + (data or b"\0")[0])):
        return
    parser = http.get_parser(_CONFIG, SimpleNamespace(recv=lambda size: b""), ("127.0.0.2", 1))
    parser.unreader.unread(sent)
    try:
        request = next(parser)
        # The front drops trailers unread, so only where they end must agree.
        request.parse_headers = lambda data, from_trailer: []
        theirs = request.body.read(), parser.unreader.take_buffered()
    except http.errors.ExpectationFailed:  # An expectation that is not known may be ignored.
        return
    assert ours == theirs
