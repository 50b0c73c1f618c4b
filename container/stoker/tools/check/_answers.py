"""Telling whether two replies give the same answer. No I/O.

A JSON reply is compared field by field, so that an id or a timing does not hide the rest.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stoker.common import MB

Answer = dict[str, Any]  # The value at each path.

_PARSED_LIMIT_BYTES = MB
_WHOLE = "the reply"
_LENGTH_OF = "the length of "
_MISSING = object()
# A coarse clock can repeat for a whole drill, and then tick.
_TIMING = re.compile(r"(time|timestamp|latency|elapsed|duration|took|created|seconds|_ms)$", re.I)
# A GPU need not add up in the same order twice.
_TOLERANCE = 1e-4
_SHOWN_CHARS = 40


class AnswerReader:
    """Takes a reply of any size, in pieces."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.head = bytearray()
        self._digest = hashlib.sha256()

    def add(self, chunk: bytes) -> None:
        self.size_bytes += len(chunk)
        self.head += chunk[: _PARSED_LIMIT_BYTES - len(self.head)]
        self._digest.update(chunk)

    def answer(self) -> Answer:
        if self.size_bytes == len(self.head):
            with suppress(ValueError, RecursionError):
                return dict(_fields(json.loads(self.head), "$"))
        return {_WHOLE: self._digest.digest()}


def in_common(usual: Answer, answer: Answer) -> Answer:
    return {path: value for path, value in usual.items() if _agrees(value, answer, path)}


def has_values(answer: Answer) -> bool:
    """False if only its shape is left, as with a list of random numbers."""
    return any(not path.startswith(_LENGTH_OF) or value == 0 for path, value in answer.items())


def difference(usual: Answer, answer: Answer) -> str | None:
    """The first part of the usual answer that this one lacks."""
    for path, value in usual.items():
        if _agrees(value, answer, path):
            continue
        if path == _WHOLE:
            return "its bytes differ"
        now = _show(answer[path]) if path in answer else "missing"
        return f"{path} was {_show(value)} and is {now}"
    return None


def _fields(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            if isinstance(item, dict | list) or not _TIMING.search(key):
                yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield _LENGTH_OF + path, len(value)
        for index, item in enumerate(value):
            yield from _fields(item, f"{path}[{index}]")
    else:
        yield path, value


def _agrees(value: Any, answer: Answer, path: str) -> bool:
    other = answer.get(path, _MISSING)
    if isinstance(value, float) and isinstance(other, float):
        are_both_nan = math.isnan(value) and math.isnan(other)
        return are_both_nan or math.isclose(value, other, rel_tol=_TOLERANCE, abs_tol=1e-6)
    return bool(value == other)


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}..."
