"""Answering 503 while the model is fetched and its requirements installed, before a front runs."""

import os
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stoker.common import MB, Failure, Status, health_paths, ping_reply
from stoker.front.http import Answer, encode_reply, error_answer, json_answer, new_request_id

# Most models are ready sooner, and then the front itself answers the first callers.
_OPENS_AFTER_S = 0.2
_PATIENCE_S = 1.0
_DRAIN_LIMIT_BYTES = 100 * MB


@contextmanager
def startup_responder(listener: socket.socket, *, has_key: bool) -> Iterator[None]:
    """Callers that arrive after this has ended wait in the listener's backlog for the front."""
    closing, closed = socket.socketpair()
    thread = threading.Thread(target=_admit, args=(listener, closed, has_key), daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.close()
        thread.join()
        closed.close()


def _admit(listener: socket.socket, closed: socket.socket, has_key: bool) -> None:
    select.select([closed], [], [], _OPENS_AFTER_S)
    while closed not in select.select([listener, closed], [], [])[0]:
        with suppress(OSError):
            connection, _ = listener.accept()
            threading.Thread(target=_answer, args=(connection, has_key), daemon=True).start()


def _answer(connection: socket.socket, has_key: bool) -> None:
    with connection, suppress(OSError):
        connection.settimeout(_PATIENCE_S)
        method, _, rest = connection.recv(8192).partition(b" ")
        answer = _answer_to(method, rest.partition(b" ")[0], has_key)
        connection.sendall(b"".join(encode_reply(answer, must_close=True)))
        # Closing on an unread body would reset the connection, and the caller lose the answer.
        connection.shutdown(socket.SHUT_WR)
        left_bytes = _DRAIN_LIMIT_BYTES
        while left_bytes > 0 and (piece := connection.recv(MB)):
            left_bytes -= len(piece)


def _answer_to(method: bytes, target: bytes, has_key: bool) -> Answer:
    starting = Status()
    path = target.partition(b"?")[0].decode("latin-1").rstrip("/") or "/"
    if path in health_paths(os.environ) and (method != b"POST" or path == "/ping"):
        return json_answer(*ping_reply(starting.state, starting.reason, os.environ))
    if path == "/v2/health/live":
        return json_answer(200, {"live": True})
    if path == "/status" and not has_key:  # Only the front reads headers.
        return json_answer(200, starting)
    return error_answer(Failure("unavailable", starting.reason), new_request_id())
