"""Telling whether two replies give the same answer. No I/O.

A reply is compared part by part, so that an id or a timing does not hide the rest, and so that
neither rounding nor another way of writing the same values counts as a difference.
"""

import hashlib
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.common import MB

Answer = dict[str, Any]  # The value at each path.

# A GPU need not add up in the same order twice.
TOLERANCE = 1e-4
_PARSED_LIMIT_BYTES = 25 * MB
_WHOLE = "the reply"
_PIXELS = "pixel "
_LENGTH_OF = "the length of "
_MISSING = object()
# A coarse clock can repeat for a whole drill, and then tick.
_TIMING = re.compile(r"(timestamp|latency|elapsed|took|created|_ms)$", re.IGNORECASE)
_PERHAPS_TIMING = re.compile(r"(time|duration|seconds)$", re.IGNORECASE)
_INDEX = re.compile(r"\[\d+\]")
_LEAST_ARRAY_SIZE = 16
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
        for read in _READERS if self.size_bytes == len(self.head) > 0 else ():
            with suppress(Exception):  # It is in another format.
                return read(bytes(self.head))
        return {_WHOLE: self._digest.digest()}


def in_common(usual: Answer, answer: Answer) -> Answer:
    """If one item of a list varies, those like it have agreed only by chance."""

    def kind(path: str) -> tuple[str, type]:
        return _INDEX.sub("[]", path), type(usual[path])

    varied = {kind(path) for path, value in usual.items() if _mismatch(path, value, answer)}
    return {path: value for path, value in usual.items() if not varied or kind(path) not in varied}


def without_clocks(answer: Answer) -> Answer:
    """Less what may be a prediction, but may as well be a clock."""
    return {path: value for path, value in answer.items() if not _PERHAPS_TIMING.search(path)}


def beyond_chance(answer: Answer) -> Answer:
    """The parts that a random handler would hardly give twice, unlike a label or a count."""
    return {
        path: value
        for path, value in answer.items()
        if isinstance(value, float | bytes | np.ndarray) or len(str(value)) > _SHOWN_CHARS
    }


def has_values(answer: Answer) -> bool:
    """False if only its shape is left, as with a list of random numbers."""
    return any(not path.startswith(_LENGTH_OF) or value == 0 for path, value in answer.items())


def difference(usual: Answer, answer: Answer, tolerance: float = TOLERANCE) -> str | None:
    """The first part of the usual answer that this one lacks."""
    mismatches = (_mismatch(path, value, answer, tolerance) for path, value in usual.items())
    return next(filter(None, mismatches), None)


def _json(body: bytes) -> Answer:
    return dict(_fields(json.loads(body), "$"))


def _json_lines(body: bytes) -> Answer:
    return dict(_fields([json.loads(line) for line in body.splitlines()], "$"))


def _csv(body: bytes) -> Answer:
    def cell(text: str) -> Any:
        for number in (int, float) if len(text) <= _SHOWN_CHARS else ():
            with suppress(ValueError):
                return number(text)
        return text

    rows = [list(map(cell, line.split(","))) for line in body.decode().splitlines()]
    if all(isinstance(each, str) for row in rows for each in row):
        raise ValueError("it is only text")
    return dict(_fields(rows, "$"))


def _npy(body: bytes) -> Answer:
    return {"$": np.lib.format.read_array(io.BytesIO(body), allow_pickle=False)}


def _safetensors(body: bytes) -> Answer:
    from safetensors.numpy import load

    return {f"$.{name}": array for name, array in load(body).items()}


def _image(body: bytes) -> Answer:
    from PIL import Image

    image = Image.open(io.BytesIO(body), formats=["PNG", "JPEG", "WEBP", "BMP"])
    return {_PIXELS: np.asarray(image)}


_READERS: tuple[Callable[[bytes], Answer], ...] = (
    _json, _npy, _image, _safetensors, _json_lines, _csv
)  # fmt: skip


def _fields(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            if isinstance(item, dict | list) or not _TIMING.search(key):
                yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield _LENGTH_OF + path, len(value)
        if len(value) >= _LEAST_ARRAY_SIZE and set(map(type, value)) <= {int, float}:
            yield path, np.array(value)
        else:
            for index, item in enumerate(value):
                yield from _fields(item, f"{path}[{index}]")
    else:
        yield path, value


def _mismatch(path: str, value: Any, answer: Answer, tolerance: float = TOLERANCE) -> str | None:
    other = answer.get(path, _MISSING)
    if isinstance(value, np.ndarray) and isinstance(other, np.ndarray):
        return _array_mismatch(path, value, other, tolerance)
    kinds = {type(value), type(other)}
    if kinds in ({float}, {int, float}):
        is_close = math.isclose(value, other, rel_tol=tolerance, abs_tol=tolerance / 100)
        if is_close or (math.isnan(value) and math.isnan(other)):
            return None
    elif len(kinds) == 1 and value == other:
        return None
    return (
        "its bytes differ" if path == _WHOLE else f"{path} was {_show(value)} and is {_show(other)}"
    )


def _array_mismatch(path: str, before: Any, after: Any, tolerance: float) -> str | None:
    if before.shape != after.shape:
        return f"the shape of {path.strip()} was {before.shape} and is {after.shape}"
    if "f" in (before.dtype.kind, after.dtype.kind):
        # A sum that nearly cancels out is as uncertain as its terms.
        scale = np.median(np.abs(np.nan_to_num(before))) if before.size else 0
        agree = np.isclose(after, before, tolerance, tolerance * max(scale, 0.01), equal_nan=True)
    else:
        agree = before == after
    if np.all(agree):
        return None
    at = np.unravel_index(np.argmin(agree), before.shape)
    where = "".join(f"[{index}]" for index in at)
    return f"{path}{where} was {_show(before[at].item())} and is {_show(after[at].item())}"


def _show(value: Any) -> str:
    if value is _MISSING:
        return "missing"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}..."
