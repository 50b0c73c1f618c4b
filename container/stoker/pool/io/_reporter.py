"""A pool's log events."""

import time
from collections import deque
from functools import partial
from typing import Any

from gevent.pool import Group

from stoker._logs import Log
from stoker.common import Failure, LogEvent, to_ms
from stoker.ipc import wire
from stoker.ipc.parent import Output
from stoker.pool.io._invocation import Invocation

_EVENTS_KEPT = 20
_FIELDS_KEPT = ("time", "event", "worker", "pid", "stage", "state", "reason", "message")


class Reporter:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.recent_events: deque[dict[str, Any]] = deque(maxlen=_EVENTS_KEPT)
        self.pending = Group()  # Greenlets that still have something to log.

    def note(self, event: LogEvent, **fields: Any) -> None:
        """Log something that /status should show too."""
        record = self._log.emit(event, **fields)
        self.recent_events.append({name: record[name] for name in _FIELDS_KEPT if name in record})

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
            case wire.LogRecord(level, logger, message):
                emit(level, message=message, logger=logger, **origin)
            case wire.Metric(name, value, unit, is_counter):
                kind = "counter" if is_counter else "gauge"
                self._log.observe("handler_metric", name=name, value=value, unit=unit, kind=kind)
            case _:
                emit(message=output, stream=stream, **origin)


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
