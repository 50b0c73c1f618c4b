"""Answers, and the one way in which they become bytes."""

import secrets
import time
from collections.abc import Iterable
from email.utils import formatdate
from functools import cache, lru_cache
from http import HTTPStatus
from itertools import chain, count
from typing import NamedTuple

import msgspec

from stoker.common import Failure
from stoker.ipc import wire

_PHRASES = {status.value: status.phrase for status in HTTPStatus} | {499: "Cancelled"}
_STATUSES_WITHOUT_A_BODY = (204, 304)
_request_numbers = count(1)
NO_BODY: list[bytes] = []  # For a HEAD request, whose headers describe a body that is not sent.


class Answer(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: Iterable[bytes]  # A list, unless it is a stream.
    failure: Failure | None = None  # If that is what it tells of, for a protocol to reword.


def new_request_id() -> str:
    return f"{_front_token()}-{next(_request_numbers):08x}"


@cache
def _front_token() -> str:
    """Not made at import, which is in the arbiter: every front would get the same one."""
    return secrets.token_hex(6)


def json_answer(status: int, value: object) -> Answer:
    return Answer(status, [("Content-Type", "application/json")], [msgspec.json.encode(value)])


def error_answer(failure: Failure, request_id: str) -> Answer:
    headers = [("Content-Type", "application/json"), ("X-Request-Id", request_id)]
    return Answer(failure.status, headers, [failure.body(request_id)], failure)


def encode_reply(answer: Answer, *, must_close: bool, can_chunk: bool = True) -> Iterable[bytes]:
    """The pieces to send. Its headers must be fit to send, and say nothing of the body's length."""
    status, headers, body, _ = answer
    head = _opening(status, int(time.time()))
    for name, value in headers:
        head += f"{name}: {value}\r\n"
    if must_close or not can_chunk:  # HTTP/1.0 closes unless it is told otherwise.
        head += f"Connection: {'close' if must_close else 'keep-alive'}\r\n"
    if body is NO_BODY or status in _STATUSES_WITHOUT_A_BODY:
        body = []
    elif isinstance(body, list):
        head += f"Content-Length: {(size_bytes := sum(map(len, body)))}\r\n"
        if size_bytes <= wire.SMALL_BYTES:
            return [f"{head}\r\n".encode("latin-1") + b"".join(body)]
    elif can_chunk:
        head += "Transfer-Encoding: chunked\r\n"
        chunks = (b"%X\r\n%b\r\n" % (len(piece), piece) for piece in body if piece)
        body = chain(chunks, [b"0\r\n\r\n"])
    return chain([f"{head}\r\n".encode("latin-1")], body)


@lru_cache(maxsize=8)
def _opening(status: int, now_s: int) -> str:
    phrase, date = _PHRASES.get(status, "Unknown"), formatdate(now_s, usegmt=True)
    return f"HTTP/1.1 {status} {phrase}\r\nDate: {date}\r\n"
