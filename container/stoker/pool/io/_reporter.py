"""What the pool says of itself: its log events, and /status."""

import time
from collections import deque
from typing import Any

from stoker._errors import Failure
from stoker._logs import Level, Log
from stoker._units import to_mb, to_ms
from stoker.ipc import _wire as wire
from stoker.ipc.parent._output import Output
from stoker.pool.io._invocation import Invocation
from stoker.pool.policy._state import Worker, WorkerState

_EVENTS_KEPT = 20


class Reporter:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.recent_events: deque[dict[str, Any]] = deque(maxlen=_EVENTS_KEPT)

    def worker_event(
        self, level: Level, event: str, worker: Worker | None, pid: int | None, **fields: Any
    ) -> None:
        if worker and worker.usage.memory.host_bytes:
            fields["memory"] = memory_fields(worker.usage.memory)
        record = self._log.emit(level, event, worker=worker and worker.id, pid=pid, **fields)
        brief = ("time", "event", "worker", "pid", "stage", "state", "reason", "message")
        self.recent_events.append({name: record[name] for name in brief if name in record})

    # Every request gets one of these two.

    def answered(self, invocation: Invocation, fields: dict[str, Any]) -> None:
        self._log.emit("info", "request", **_about(invocation, invocation.status), **fields)

    def failed(
        self, invocation: Invocation, failure: Failure, ended_at: float = 0.0, **fields: Any
    ) -> None:
        fields = _about(invocation, failure.status, ended_at) | fields
        event = "request_cancelled" if failure.code == "cancelled" else "request_failed"
        level: Level = "error" if failure.status >= 500 else "warning"
        said = {"code": failure.code, "message": failure.message}
        self._log.emit(level, event, **(said | failure.details | fields))

    def output(self, stream: str, output: Output, worker: Worker | None) -> None:
        job = worker and worker.job
        origin = {"request_id": job and job.members[0].id, "worker": worker and worker.id}
        match output:
            case wire.LogRecord(level, logger, message):
                self._log.emit(level, "handler_output", message=message, logger=logger, **origin)
            case wire.Metric(name, value, unit, is_counter):
                kind = "counter" if is_counter else "gauge"
                self._log.observe("handler_metric", name=name, value=value, unit=unit, kind=kind)
            case _:
                self._log.emit("info", "handler_output", message=output, stream=stream, **origin)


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


def memory_fields(memory: wire.Memory) -> dict[str, float]:
    fields = {"host_mb": to_mb(memory.host_bytes), "host_peak_mb": to_mb(memory.host_peak_bytes)}
    if memory.cuda_reserved_bytes:
        fields["cuda_live_mb"] = to_mb(memory.cuda_live_bytes)
        fields["cuda_peak_mb"] = to_mb(memory.cuda_peak_bytes)
        fields["cuda_reserved_mb"] = to_mb(memory.cuda_reserved_bytes)
    return fields


def worker_status(worker: Worker, pid: int | None) -> dict[str, Any]:
    is_standing_by = worker.is_spare and worker.is_loaded
    usage = worker.usage
    return {
        "id": worker.id,
        "pid": pid,
        "state": "spare" if is_standing_by else worker.state,
        "state_s": round(time.monotonic() - worker.since, 3),
        "device": "cuda" if worker.group.placement.gpus else "cpu",
        "gpus": worker.group.placement.gpus,
        "requests": usage.requests,
        "batch_size": worker.batch_size,
        "memory": None
        if worker.state is WorkerState.LOADING
        else memory_fields(usage.memory)
        | {
            "host_growth_mb": to_mb(usage.host.growth_bytes),
            "gpu_growth_mb": to_mb(usage.gpu.growth_bytes),
        },
    }
