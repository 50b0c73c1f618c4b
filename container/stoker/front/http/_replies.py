"""Small pieces of HTTP that every route shares. No I/O."""

import re
import secrets
from collections.abc import Iterable
from functools import cache
from http import HTTPStatus
from itertools import count
from typing import NamedTuple

from stoker._errors import Failure

_PHRASES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}
_DEADLINE_MS = re.compile(r"(?:^|[;,])\s*deadline_ms\s*=([^;,]*)")
_request_numbers = count(1)


class Answer(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: Iterable[bytes]  # A list, unless it is a stream.


def new_request_id() -> str:
    return f"{_front_token()}-{next(_request_numbers):08x}"


@cache
def _front_token() -> str:
    """Not made at import, which is in the arbiter: every front would get the same one."""
    return secrets.token_hex(6)


def status_line(status: int) -> str:
    return _PHRASES.get(status) or f"{status} Unknown"


def error_answer(failure: Failure, request_id: str) -> Answer:
    body = failure.body(request_id)
    headers = [
        ("Content-Type", "application/json"),
        ("Content-Length", str(len(body))),
        ("X-Request-Id", request_id),
    ]
    return Answer(failure.status, headers, [body])


def last_reply(status: int, body: bytes) -> bytes:
    """A whole JSON reply, for a connection that will then be closed."""
    head = (
        f"HTTP/1.1 {status_line(status)}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


def deadline_s(custom_attributes: str, longest_s: float) -> float:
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
