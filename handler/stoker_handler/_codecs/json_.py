"""JSON and JSON Lines."""

import base64
import datetime
import json
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stoker_handler._codecs.batch_rows import BatchRows
from stoker_handler._codecs.images import is_image, write_image
from stoker_handler._codecs.text import Body, numbered_lines, read_text
from stoker_handler._errors import BadInput

MAX_DEPTH = 100

_decode = msgspec.json.Decoder().decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class Lines(NamedTuple):
    """The records of a JSON Lines body, and the line that each stood on."""

    records: list[Any]
    numbers: Sequence[int]


def read_json(body: Body, content_type: str | None = None) -> Any:
    if content_type is None or ";" not in content_type:
        try:
            if not _is_too_deep(body):
                return _decode(body)
        except ValueError:
            pass  # Another encoding, NaN, or a fault that the slower parser can place.
    return _parse(read_text(body, content_type), first_line=1)


def read_json_lines(body: Body, content_type: str | None, batch: BatchRows | None = None) -> Lines:
    records, numbers = [], array("Q")
    text = read_text(body, content_type)
    for number, line in numbered_lines(text, batch):
        # Files that were joined end to end keep their byte-order marks.
        records.append(_parse(line.removeprefix("\ufeff"), number))
        numbers.append(number)
    if not records and not (batch and batch.gaps):
        raise BadInput("Expected one JSON value on each line, but there are no lines.")
    return Lines(records, numbers)


def _parse(text: str, first_line: int) -> Any:
    encoded = text.encode()
    if _is_too_deep(encoded):
        raise BadInput(f"Line {first_line}: the JSON is nested more than {MAX_DEPTH} deep.")
    try:
        return _decode(encoded)
    except ValueError:
        pass
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = " For a value on each line, send application/jsonlines."
        raise BadInput(
            f"Line {first_line + error.lineno - 1}, column {error.colno}: not JSON ({error.msg})."
            + (hint if error.msg == "Extra data" and error.lineno > 1 else "")
        ) from None
    except ValueError:
        raise BadInput(f"Line {first_line}: a number has too many digits.") from None


def _is_too_deep(body: Body) -> bool:
    if len(body) <= MAX_DEPTH or body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    steps = np.where(brackets & 2, np.int8(1), np.int8(-1))  # Only [ and { have that bit.
    return bool(steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date):
        return str(value)
    if is_image(value):
        return base64.b64encode(write_image(value, "image/png")).decode()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


# Each as its toolkit wrote it, but always on one line.
_spaced = json.JSONEncoder(default=_plain).encode
_compact = json.JSONEncoder(
    default=_plain, ensure_ascii=False, allow_nan=False, separators=(",", ":")
).encode


def write_json(value: Any) -> bytes:
    if hasattr(value, "tolist"):
        value = value.tolist()
        # Ten times as fast on an array, but it would write NaN as null.
        encoded = msgspec.json.encode(value, enc_hook=_plain)
        if b"null" not in encoded:
            return msgspec.json.format(encoded, indent=0)
    return _spaced(value).encode()


def write_compact_json(value: Any) -> bytes:
    return _compact(value).encode(errors="backslashreplace")


def write_json_with_nulls(value: Any) -> bytes:
    """NaN and the infinities become null."""
    return msgspec.json.encode(value, enc_hook=_plain)
