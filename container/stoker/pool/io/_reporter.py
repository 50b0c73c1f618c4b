"""A pool's log events."""

import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from gevent.pool import Group

from stoker._logs import Log
from stoker.common import Failure, LogEvent, to_ms
from stoker.ipc import wire
from stoker.ipc.parent import Output
from stoker.pool.io._invocation import Invocation

_EVENTS_KEPT = 20
_MOST_BRACKETS = 200  # Which bounds the nesting, and so the recursion in writing it.
_FIELDS_KEPT = ("time", "event", "model", "worker", "pid", "stage", "state", "reason", "message")


class Reporter:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.recent_events: deque[dict[str, Any]] = deque(maxlen=_EVENTS_KEPT)
        self._warnings: deque[str] = deque(maxlen=_EVENTS_KEPT)
        self.last_failed_start: dict[str, Any] = {}
        self.pending = Group()  # Greenlets that still have something to log.

    def note(self, event: LogEvent, **fields: Any) -> None:
        """Log something that /status should show too."""
        record = self._log.emit(event, **fields)
        if event is LogEvent.START_FAILED:
            self.last_failed_start = record
        if kept := {name: record[name] for name in _FIELDS_KEPT if name in record}:
            self.recent_events.append(kept)

    # Every request gets one of these two.

    def answered(self, invocation: Invocation, fields: dict[str, Any]) -> None:
        self._log.emit(LogEvent.REQUEST, **_about(invocation, invocation.status), **fields)

    def failed(
        self, invocation: Invocation, failure: Failure, ended_at: float = 0.0, **fields: Any
    ) -> None:
        self._log.emit_failure(failure, **_about(invocation, failure.status, ended_at), **fields)

    def output(self, stream: str, output: Output, **origin: Any) -> None:
        emit = partial(self._log.emit, LogEvent.HANDLER_OUTPUT)
        match output:
            case wire.LogRecord(level, logger, message, extra):
                if not self._is_repeated(output):
                    fields = _fields_in(message) | (extra or {})
                    emit(level, message=message, logger=logger, fields=fields or None, **origin)
            case wire.Metric(name, value, unit, is_counter):
                kind = "counter" if is_counter else "gauge"
                self._log.observe("handler_metric", name=name, value=value, unit=unit, kind=kind)
            case _:
                emit(message=output, stream=stream, fields=_fields_in(output) or None, **origin)

    def _is_repeated(self, record: wire.LogRecord) -> bool:
        """Each template and worker gives Stoker's warnings about the model anew."""
        if (record.logger, record.level) != ("stoker", "warning"):
            return False
        if not (is_repeated := record.message in self._warnings):
            self._warnings.append(record.message)
        return is_repeated


def _fields_in(text: str) -> dict[str, Any]:
    """Those of a line of JSON. They go under a name of their own, so none can pass for ours."""
    if text.startswith("{") and text.count("{") + text.count("[") <= _MOST_BRACKETS:
        with suppress(ValueError):
            return dict(msgspec.json.decode(text))
    return {}


def _about(invocation: Invocation, status: int, ended_at: float = 0.0) -> dict[str, Any]:
    request, now = invocation.request, ended_at or time.monotonic()
    return {
        "request_id": request.id,
        "status": status,
        "total_ms": to_ms(now - request.arrived_at),
        "queue_ms": to_ms((request.started_at or now) - request.arrived_at),
        "request_bytes": invocation.body_bytes,
        "reply_bytes": invocation.reply_bytes,
        "worker": request.worker and request.worker.id,
    }
