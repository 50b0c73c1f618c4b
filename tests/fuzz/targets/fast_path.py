"""Whatever the fast path accepts, gunicorn accepts too, with the same headers, body and end."""

import socket
from pathlib import Path
from types import SimpleNamespace

from gunicorn import http

from stoker.arbiter._arbiter import _Application
from stoker.front.http._fast_path import take_request

# The request line is put before each input, since the fast path takes no other.
_REQUEST_LINE = b"POST /invocations HTTP/1.1\r\n"
SEEDS = [
    b"Host: a\r\nContent-Length: 2\r\n\r\nhi",
    b"Host: a:80\r\nConnection: keep-alive\r\ncontent-length:  1 \r\nX_y:\t\xe9\r\n\r\nxGET /",
    b"Host: a\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"Host: a\r\nContent-Length: 0\r\nA: b\r\n c\r\nContent-Type: text/csv\r\n\r\n",
    b"Host: a\r\nContent-Length: 0\r\nX-Forwarded-Proto: https\r\nExpect: 100-continue\r\n\r\n",
    b"Content-Length: 9\r\n\r\nshort",
    b"Host: a\r\nContent-Length: 0\r\n" + b"".join(b"H%d: v\r\n" % n for n in range(99)) + b"\r\n",
    b"Host: a\r\nContent-Length: 0\r\nLong: " + b"v" * 8200 + b"\r\n\r\n",
]
_CONFIG = _Application(None, socket.socket(), Path()).cfg  # The server's own. Nothing is bound.
_ENDED_SOCKET = SimpleNamespace(recv=lambda size_bytes: b"")


def check(data):
    data = _REQUEST_LINE + data
    connection = SimpleNamespace(socket=_ENDED_SOCKET)
    if not (body := take_request(connection, data)):
        return
    parser = http.get_parser(_CONFIG, _ENDED_SOCKET, ("127.0.0.1", 1))
    parser.unreader.unread(data)
    request = next(parser)
    assert list(connection.headers.items()) == request.headers
    assert not request.should_close()
    if connection.has_whole_body:
        assert connection.read_body(len(data)) == request.body.read()
        assert body.beyond == parser.unreader.take_buffered()
    else:
        assert request.body.reader.length > len(connection.read_body(len(data)))
