"""Turning the bytes that a child process prints into log events. No I/O."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from stoker.ipc import _wire as wire

_LINE_LIMIT_BYTES = 8000
_RECORD_LIMIT_BYTES = 100_000
_TRACEBACK_LIMIT_LINES = 200
_decode_record = msgspec.json.Decoder(wire.LogRecord | wire.Metric).decode


class Text(NamedTuple):
    """A line, or a whole traceback."""

    message: str
    request_id: str | None  # Empty if it is for no one request. None if it bypassed sys.stdout.


Output = Text | wire.LogRecord | wire.Metric


class OutputParser:
    def __init__(self, record_mark: bytes) -> None:
        self._record_mark = record_mark
        self._owner_mark = re.compile(re.escape(record_mark) + rb"=([^;\n]*);")
        self._unparsed = b""  # It may end in half of a mark or a record.
        self._line = b""  # What there is of a line so far.
        self._owner: bytes | None = None
        self._traceback: list[Text] = []

    def feed(self, data: bytes) -> Iterator[Output]:
        *lines, self._unparsed = (self._unparsed + data).split(b"\n")
        for line in lines:
            yield from self._parse(line)
            yield from self._end_line()
        has_record = self._record_mark + b"[" in self._unparsed
        if len(self._unparsed) > (_RECORD_LIMIT_BYTES if has_record else _LINE_LIMIT_BYTES):
            # Stop before the last mark, unless it is so far back that it must be whole.
            end = self._unparsed.rfind(self._record_mark[:1], -100)
            end = len(self._unparsed) if end < 0 else end
            line, self._unparsed = self._unparsed[:end], self._unparsed[end:]
            yield from self._parse(line)
            if len(self._line) > _LINE_LIMIT_BYTES // 2:
                owner = self._owner
                yield from self._end_line()
                self._owner = owner

    def flush(self) -> Iterator[Output]:
        """Give up waiting for the rest of a line or a traceback."""
        line, self._unparsed = self._unparsed, b""
        yield from self._parse(line)
        if self._line:
            yield from self._end_line()
        yield from self._end_traceback()

    def _parse(self, line: bytes) -> Iterator[Output]:
        text, mark, record = line.partition(self._record_mark + b"[")
        try:
            decoded = _decode_record(b"[" + record) if mark else None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            text, decoded = text + b"[" + record, None
        unmarked, *marked = self._owner_mark.split(text)
        self._line += unmarked
        for owner, piece in zip(marked[::2], marked[1::2], strict=True):
            if self._line and self._owner not in (None, owner):  # Another left its line unfinished.
                yield from self._end_line()
            self._line, self._owner = self._line + piece, owner
        self._line = _last_frame(self._line)
        if decoded:
            yield from self._end_line()
            yield decoded

    def _end_line(self) -> Iterator[Text]:
        text = self._line.replace(self._record_mark, b"").decode(errors="replace").rstrip()
        line = Text(text, None if self._owner is None else self._owner.decode(errors="replace"))
        self._line, self._owner = b"", None
        if self._traceback and self._traceback[0].request_id != line.request_id:
            yield from self._end_traceback()
        if self._traceback or text.startswith("Traceback (most recent call last)"):
            is_end = bool(self._traceback) and not text.startswith(" ")
            self._traceback.append(line)
            if is_end or len(self._traceback) >= _TRACEBACK_LIMIT_LINES:
                yield from self._end_traceback()
        elif text:
            yield line

    def _end_traceback(self) -> Iterator[Text]:
        if lines := self._traceback:
            self._traceback = []
            yield Text("\n".join(line.message for line in lines), lines[0].request_id)


def _last_frame(line: bytes) -> bytes:
    """Of a progress bar that redraws itself with carriage returns, only its latest state."""
    return line[line.rstrip(b"\r").rfind(b"\r") + 1 :]
