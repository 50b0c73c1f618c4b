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
from stoker.ipc.parent import Output, Text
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

    def answered(self, invocation: Invocation, end: wire.End, pid: int | None) -> None:
        """Written out in full, since every request pays for it."""
        now, arrived_at = time.monotonic(), invocation.arrived_at
        assert invocation.worker
        event = self._log.begin(LogEvent.REQUEST)
        event["request_id"] = invocation.id
        event["status"] = invocation.status
        event["total_ms"] = to_ms(now - arrived_at)
        event["queue_ms"] = to_ms((invocation.started_at or now) - arrived_at)
        event["request_bytes"] = invocation.body_bytes
        event["reply_bytes"] = invocation.reply_bytes
        event["worker"] = invocation.worker.id
        event["pid"] = pid
        event["stages_ms"] = end.stages_ms
        event["peak_mb"] = end.peak_mb
        if end.batch_size > 1:
            event["batch_size"] = end.batch_size
        if end.gpu_peak_mb:
            event["gpu_peak_mb"] = end.gpu_peak_mb
        if end.growth_mb:
            event["growth_mb"] = end.growth_mb
        if invocation.is_streaming:
            event["longest_wait_ms"] = to_ms(end.longest_wait_s)
        if slow := end.slow:
            event |= {"where": slow.where, "where_ms": to_ms(slow.time_s), "stack": slow.stack}
        self._log.write(event)

    def failed(
        self, invocation: Invocation, failure: Failure, ended_at: float = 0.0, **fields: Any
    ) -> None:
        now, has_begun = ended_at or time.monotonic(), invocation.started_at is not None
        self._log.emit_failure(
            failure,
            request_id=invocation.id,
            total_ms=to_ms(now - invocation.arrived_at),
            queue_ms=to_ms((invocation.started_at or now) - invocation.arrived_at),
            request_bytes=invocation.body_bytes,
            reply_bytes=invocation.reply_bytes,
            worker=invocation.worker.id if invocation.worker and has_begun else None,
            **fields,
        )

    def output(
        self, stream: str, output: Output, only_id: str | None = None, worker: int | None = None
    ) -> None:
        """`only_id` is that of the one request that the process has, for text with no mark."""
        emit = partial(self._log.emit, LogEvent.HANDLER_OUTPUT, worker=worker)
        match output:
            case wire.LogRecord(level, logger, message, extra, request_id):
                if not self._is_repeated(output):
                    fields = _fields_in(message) | (extra or {}) or None
                    emit(
                        level, message=message, logger=logger, fields=fields, request_id=request_id
                    )
            case wire.Metric(name, value, unit, is_counter):
                kind = "counter" if is_counter else "gauge"
                self._log.observe("handler_metric", name=name, value=value, unit=unit, kind=kind)
            case Text(message, marked_id):
                request_id, fields = (
                    only_id if marked_id is None else marked_id,
                    _fields_in(message),
                )
                emit(
                    message=message,
                    stream=stream,
                    fields=fields or None,
                    request_id=request_id or None,
                )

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
