"""The log: one event a line on stdout, written by a thread so that no deadline waits for it."""

import os
import re
import time

# Bound at import, which is before gevent patches them: the writer must be a real thread.
from _thread import allocate_lock, start_new_thread
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from os import write as blocking_write
from time import sleep as blocking_sleep
from typing import Any

import msgspec

from stoker.common import MB, Failure, Level, LogEvent, encodable

Event = dict[str, Any]

# Docker splits longer lines, and CloudWatch would then hold broken JSON.
_LINE_LIMIT_BYTES = 16_000
_BACKLOG_LIMIT_BYTES = 8 * MB
_WRITE_INTERVAL_S = 0.02
# Joining a whole backlog would double it.
_LINES_PER_WRITE = 256
_REQUEST_ENDS = (LogEvent.REQUEST, LogEvent.REQUEST_FAILED, LogEvent.REQUEST_CANCELLED)
# A request's output, or the death of its worker, can be logged after its end.
_ENDED_TRACES_KEPT = 10_000
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_encode_json = msgspec.json.Encoder(enc_hook=str).encode


class Log:
    """One process's log. When stdout is not being read, it drops events and later says so."""

    def __init__(self, log_format: str, fd: int = 1) -> None:
        self.is_text = log_format == "text" or (log_format == "auto" and os.isatty(fd))
        self._format = as_text if self.is_text else as_json
        self._fd = fd
        self._lines: deque[bytes] = deque()
        # Each counter has one writing thread, so they need no lock.
        self._queued_bytes = self._written_bytes = 0
        self._dropped = 0
        self._idle = allocate_lock()
        self._trace_ids: dict[str, str] = {}
        self._ended_traces: deque[str] = deque()
        self.observers: list[Callable[[Event], None]] = []
        start_new_thread(self._write_forever, ())

    def emit(self, event: LogEvent, level: Level | None = None, **fields: Any) -> Event:
        """Log one event, by default at its usual level. Fields that are None are left out."""
        record = self.begin(event, level)
        record.update(item for item in fields.items() if item[1] is not None)
        self.write(record)
        return record

    def begin(self, event: LogEvent, level: Level | None = None) -> Event:
        """An event to add fields to, and then `write`."""
        time_text = _timestamp(time.time_ns() // 1_000_000)
        return {"time": time_text, "level": level or event.levels[0], "event": event._value_}

    def emit_failure(self, failure: Failure, **fields: Any) -> None:
        """Log the end of a request that got no result. `fields` include its id."""
        is_cancelled = failure.code == "cancelled"
        event = LogEvent.REQUEST_CANCELLED if is_cancelled else LogEvent.REQUEST_FAILED
        said = {"code": failure.code, "message": failure.message, "status": failure.status}
        self.emit(
            event, "error" if failure.status >= 500 else None, **said | failure.details | fields
        )

    def observe(self, event: str, **fields: Any) -> None:
        """Tell the observers of something that is too frequent to be worth a line."""
        for observer in self.observers:
            observer({"event": event, **fields})

    def trace(self, request_id: str, trace_id: str) -> None:
        """Give every event of this request its caller's trace id."""
        self._trace_ids[request_id] = trace_id

    def write(self, record: Event) -> None:
        if self._trace_ids and record.get("request_id") in self._trace_ids:
            self._add_trace_id(record)
        for observer in self.observers:
            observer(record)
        # Errors get a reserve, so that a chatty handler cannot crowd them out.
        limit_bytes = _BACKLOG_LIMIT_BYTES * (2 if record["level"] == "error" else 1)
        if self._queued_bytes - self._written_bytes > limit_bytes:
            self._dropped += 1
            return
        line = self._format(record)
        self._queued_bytes += len(line)
        self._lines.append(line)
        if self._idle.locked():
            self._idle.release()

    def flush(self, timeout_s: float = 0.25) -> None:
        give_up_at = time.monotonic() + timeout_s
        while self._written_bytes < self._queued_bytes and time.monotonic() < give_up_at:
            blocking_sleep(0.002)

    def _add_trace_id(self, record: Event) -> None:
        record["trace_id"] = self._trace_ids[record["request_id"]]
        if record["event"] in _REQUEST_ENDS:
            self._ended_traces.append(record["request_id"])
            if len(self._ended_traces) > _ENDED_TRACES_KEPT:
                self._trace_ids.pop(self._ended_traces.popleft(), None)

    def _write_forever(self) -> None:
        owned_up_to = 0
        while True:
            self._idle.acquire()
            while self._lines:
                lines = range(min(len(self._lines), _LINES_PER_WRITE))
                data = b"".join([self._lines.popleft() for _ in lines])
                self._write(memoryview(data))
                self._written_bytes += len(data)
                if count := self._dropped - owned_up_to:
                    owned_up_to += count
                    notice = self.begin(LogEvent.LOGS_DROPPED) | {"count": count}
                    self._write(memoryview(self._format(notice)))
                if len(lines) < _LINES_PER_WRITE:
                    blocking_sleep(_WRITE_INTERVAL_S)

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[blocking_write(self._fd, data) :]
            except BlockingIOError:
                blocking_sleep(_WRITE_INTERVAL_S)
            except OSError:
                return  # Nobody is reading any more. Serving matters more than logging.


class LabelledLog(Log):
    """A log whose events all have some more fields, such as the name of a model."""

    def __init__(self, log: Log, **labels: str) -> None:
        self.labels = labels
        self._log = log

    def begin(self, event: LogEvent, level: Level | None = None) -> Event:
        return self._log.begin(event, level) | self.labels

    def trace(self, request_id: str, trace_id: str) -> None:
        self._log.trace(request_id, trace_id)

    def write(self, record: Event) -> None:
        self._log.write(record)

    def observe(self, event: str, **fields: Any) -> None:
        self._log.observe(event, **self.labels, **fields)


def as_json(event: Event) -> bytes:
    try:
        line = _encode_json(event)
    except UnicodeEncodeError:
        event = {k: encodable(v) if isinstance(v, str) else v for k, v in event.items()}
        line = _encode_json(event)
    while len(line) > _LINE_LIMIT_BYTES:
        longest = max(event, key=lambda name: len(_encode_json(event[name])))
        event = {**event, longest: _shorten(str(event[longest]))}
        line = _encode_json(event)
    return line + b"\n"


def as_text(event: Event) -> bytes:
    head = [event["time"][11:23], f"{event['level']:<7}", event["event"]]
    blocks = []
    for name, value in event.items():
        if name in ("time", "level", "event"):
            continue
        text = value if isinstance(value, str) else _encode_json(value).decode()
        if "\n" in text:
            blocks += [f"    {line}" for line in text.rstrip().split("\n")]
        elif name == "message":
            head.insert(3, text)
        else:
            head.append(f"{name}={text}")
    lines = map(printable, ["  ".join(head), *blocks])
    return ("\n".join(lines) + "\n").encode(errors="backslashreplace")


def printable(text: str) -> str:
    """One line of text, with whatever could steer a terminal spelt out."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _shorten(text: str) -> str:
    # Both ends matter in a traceback: the entry point, and the error.
    kept = min(len(text) * 3 // 8, _LINE_LIMIT_BYTES // 2)
    return f"{text[:kept]} [cut] {text[-kept:]}"


@lru_cache(maxsize=1)
def _timestamp(time_ms: int) -> str:
    return f"{_second(time_ms // 1000)}.{time_ms % 1000:03}Z"


@lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
