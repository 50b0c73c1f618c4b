"""Turning the bytes that a child process prints into log events. No I/O."""

from collections.abc import Iterator

import msgspec

from stoker.ipc import _wire as wire

_LINE_LIMIT_BYTES = 8000
_RECORD_LIMIT_BYTES = 100_000
_TRACEBACK_LIMIT_LINES = 200
_decode_record = msgspec.json.Decoder(wire.LogRecord | wire.Metric).decode

Output = str | wire.LogRecord | wire.Metric


class OutputParser:
    """Yields a line of text, a whole traceback as one text, or a record."""

    def __init__(self, record_mark: bytes) -> None:
        self._record_mark = record_mark
        self._partial = b""
        self._traceback: list[str] = []

    def feed(self, data: bytes) -> Iterator[Output]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            yield from self._parse(line)
        if self._record_mark in self._partial and len(self._partial) < _RECORD_LIMIT_BYTES:
            return
        self._partial = _last_frame(self._partial)
        if len(self._partial) > _LINE_LIMIT_BYTES:
            yield from self.flush()

    def flush(self) -> Iterator[Output]:
        """Give up waiting for the rest of a line or a traceback."""
        if self._partial:
            line, self._partial = self._partial, b""
            yield from self._parse(line)
        if self._traceback:
            lines, self._traceback = self._traceback, []
            yield "\n".join(lines)

    def _parse(self, line: bytes) -> Iterator[Output]:
        text, mark, record = line.partition(self._record_mark)
        try:
            decoded = _decode_record(record) if mark else None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            text, decoded = line.replace(mark, b""), None
        yield from self._group(_last_frame(text).decode(errors="replace").rstrip())
        if decoded:
            yield decoded

    def _group(self, text: str) -> Iterator[str]:
        if self._traceback or text.startswith("Traceback (most recent call last)"):
            is_end = bool(self._traceback) and not text.startswith(" ")
            self._traceback.append(text)
            if is_end or len(self._traceback) >= _TRACEBACK_LIMIT_LINES:
                lines, self._traceback = self._traceback, []
                yield "\n".join(lines)
        elif text:
            yield text


def _last_frame(line: bytes) -> bytes:
    """Of a progress bar that redraws itself with carriage returns, only its latest state."""
    return line[line.rstrip(b"\r").rfind(b"\r") + 1 :]
