"""What is measured, and its running totals, which are kept from the log's events. No I/O."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stoker._logs import Event
from stoker.common import MB, SessionsStatus, Status

# CloudWatch bills for each name, and a handler might put a request id in one.
MAX_HANDLER_METRICS = 50
HANDLERS_PREFIX = "custom"
_NAME_LIMIT_CHARS = 60
_MOST_MODELS_KEPT = 1000  # Beyond this, a model's totals go when it does.
# Beyond this, as for NaN, CloudWatch would refuse the whole event.
_LARGEST_VALUE = 2.0**360
# Ten steps to each power of ten, from 0.1 ms to over an hour.
_STEPS = (1, 1.25, 1.6, 2, 2.5, 3.15, 4, 5, 6.3, 8)
BOUNDS_MS = tuple(round(step * 10.0**power, 3) for power in range(-1, 7) for step in _STEPS)


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    unit: str = "Count"  # As CloudWatch spells it.
    label: str | None = None


REQUESTS = Metric("requests", "counter", "Requests that have ended, in any way.")
ERRORS = Metric("errors", "counter", "Requests that were answered with an error.", label="code")
CANCELLATIONS = Metric("cancellations", "counter", "Requests whose caller left.")
RECYCLES = Metric("recycles", "counter", "Workers that were replaced.", label="reason")
QUEUE_TIME = Metric("queue_time", "histogram", "From arrival to a worker.", "Milliseconds")
HANDLER_TIME = Metric("handler_time", "histogram", "Time on a worker.", "Milliseconds")
READY_WORKERS = Metric("ready_workers", "gauge", "Workers that are loaded and not spares.")
QUEUE_LENGTH = Metric("queue_length", "gauge", "Requests that are waiting for a worker.")
GROWTH = Metric("growth_per_request", "gauge", "Live growth of the leakiest worker.", "Bytes")
GPU_USED = Metric("gpu_memory_used", "gauge", "Memory in use on the fullest GPU.", "Bytes")
GPU_FREE = Metric("gpu_memory_free", "gauge", "Memory left on the fullest GPU.", "Bytes")
# In multi-model mode. To CloudWatch their label is a field, and no dimension.
MODEL = "model"
MODEL_REQUESTS = Metric("model_requests", "counter", "A model's requests.", label=MODEL)
MODEL_ERRORS = Metric("model_errors", "counter", "A model's errors.", label=MODEL)
MODEL_RECYCLES = Metric("model_recycles", "counter", "A model's replaced workers.", label=MODEL)
LOADED_MODELS = Metric("loaded_models", "gauge", "Models that are taking up memory.")
# Once there has been a session.
OPEN_SESSIONS = Metric("open_sessions", "gauge", "Sessions that are open.")
SESSIONS_IN_MEMORY = Metric("sessions_in_memory", "gauge", "Those that a worker holds.")
SESSIONS_ON_DISK = Metric("sessions_on_disk", "gauge", "Those whose file is up to date.")
LOST_SESSIONS = Metric("lost_sessions", "counter", "Sessions that were lost.")
# Only for Prometheus, since CloudWatch would bill for each model and each worker.
ACTIVE_REQUESTS = Metric("active_requests", "gauge", "Requests that are running or waiting.")
MODEL_LATENCY = Metric("model_latency", "histogram", "From arrival to the end.", "Milliseconds")
WORKER_MEMORY = Metric("worker_memory", "gauge", "A worker's own, between requests.", "Bytes")
WORKER_GPU_MEMORY = Metric("worker_gpu_memory", "gauge", "What its torch has reserved.", "Bytes")
METRICS = (
    REQUESTS, ERRORS, CANCELLATIONS, RECYCLES, QUEUE_TIME, HANDLER_TIME,
    READY_WORKERS, QUEUE_LENGTH, GROWTH, GPU_USED, GPU_FREE,
)  # fmt: skip

_RECYCLE_REASONS = {"worker_died": "died", "worker_killed": "killed"}


@dataclass(slots=True)
class Histogram:
    # One for each bound, of the values up to it and above the one before; then one for the rest.
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_MS) + 1))
    sum_ms: float = 0.0

    def add(self, value_ms: float) -> None:
        self.counts[bisect_left(BOUNDS_MS, value_ms)] += 1
        self.sum_ms += value_ms

    def copy(self) -> "Histogram":
        return Histogram(self.counts[:], self.sum_ms)


# A metric that has a label has a Counter, with a total for each of the label's values.
Value = float | Counter[str] | Histogram


class Series(NamedTuple):
    metric: Metric
    labels: dict[str, str]
    value: float | Histogram


class Tally:
    """Give `observe` every event. It runs on each request's path, so it only adds."""

    def __init__(self, status: Callable[[], Status], on_full: Callable[[str], Any]) -> None:
        """`on_full` hears of the first of a handler's metrics for which there is no room."""
        self._status = status
        self._on_full: Callable[[str], Any] | None = on_full
        self._requests = self._cancellations = self._lost_sessions = 0
        self._has_had_sessions = False
        self._errors: Counter[str] = Counter()
        self._recycles: Counter[str] = Counter()
        self._queue_time, self._handler_time = Histogram(), Histogram()
        self._by_model: dict[Metric, Counter[str]] = {
            metric: Counter() for metric in (MODEL_REQUESTS, MODEL_ERRORS, MODEL_RECYCLES)
        }
        self._latencies: defaultdict[str, Histogram] = defaultdict(Histogram)
        self._handler_metrics: dict[str, Metric] = {}
        self._handler_values: dict[Metric, float] = {}

    def observe(self, event: Event) -> None:
        name = event["event"]
        if MODEL in event:
            self._count_for_model(name, event)
        if name == "request":
            self._count_request(event)
            if event["status"] >= 400:
                self._errors[error_code(event)] += 1
        elif name == "request_failed":
            self._count_request(event)
            self._errors[error_code(event)] += 1
        elif name == "request_cancelled":
            self._count_request(event)
            self._cancellations += 1
        elif name == "sessions_lost":
            self._lost_sessions += event["count"]
        elif name == "handler_metric":
            self._note_handler_metric(event)
        elif reason := recycle_reason(event):
            self._recycles[reason] += 1

    def read(self) -> dict[Metric, Value]:
        """A copy of the present values. Counters and histograms run from the front's start."""
        status = self._status()
        return {
            REQUESTS: self._requests,
            ERRORS: self._errors.copy(),
            CANCELLATIONS: self._cancellations,
            RECYCLES: self._recycles.copy(),
            QUEUE_TIME: self._queue_time.copy(),
            HANDLER_TIME: self._handler_time.copy(),
            **dict(_gauges(status)),
            **self._about_sessions(status.sessions),
            **{metric: counts.copy() for metric, counts in self._by_model.items() if counts},
            **self._handler_values,
        }

    def details(self) -> Iterator[Series]:
        """What Prometheus gets besides."""
        status = self._status()
        yield Series(ACTIVE_REQUESTS, {}, status.queue.active)
        for model, latency in self._latencies.items():
            yield Series(MODEL_LATENCY, {MODEL: model}, latency)
        for worker in status.workers:
            labels = {"worker": str(worker.id)} | ({MODEL: worker.model} if worker.model else {})
            for metric, key in (WORKER_MEMORY, "host_mb"), (WORKER_GPU_MEMORY, "cuda_reserved_mb"):
                if worker.memory and key in worker.memory:
                    yield Series(metric, labels, round(worker.memory[key] * MB))

    def _about_sessions(self, sessions: SessionsStatus) -> dict[Metric, Value]:
        self._has_had_sessions |= bool(sessions.open or self._lost_sessions)
        values: dict[Metric, Value] = {
            OPEN_SESSIONS: sessions.open,
            SESSIONS_IN_MEMORY: sessions.in_memory,
            SESSIONS_ON_DISK: sessions.on_disk,
            LOST_SESSIONS: self._lost_sessions,
        }
        return values if self._has_had_sessions else {}

    def _count_for_model(self, name: str, event: Event) -> None:
        model, counts = event[MODEL], self._by_model
        if name in ("request", "request_failed", "request_cancelled"):
            counts[MODEL_REQUESTS][model] += 1
            counts[MODEL_ERRORS][model] += name != "request_cancelled" and event["status"] >= 400
            if "total_ms" in event:
                self._latencies[model].add(event["total_ms"])
        elif recycle_reason(event):
            counts[MODEL_RECYCLES][model] += 1
        elif name == "model_unloaded":
            self._latencies.pop(model, None)  # Its many series would slow every scrape.
            if len(counts[MODEL_REQUESTS]) > _MOST_MODELS_KEPT:
                for each in counts.values():
                    del each[model]

    def _count_request(self, event: Event) -> None:
        self._requests += 1
        if (queue_ms := event.get("queue_ms")) is not None:
            self._queue_time.add(queue_ms)
            if "worker" in event:
                self._handler_time.add(event["total_ms"] - queue_ms)

    def _note_handler_metric(self, event: Event) -> None:
        name, value = _handler_metric_name(event["name"]), event["value"]
        if not abs(value) < _LARGEST_VALUE:
            return
        if name not in self._handler_metrics:
            if len(self._handler_metrics) >= MAX_HANDLER_METRICS:
                if on_full := self._on_full:
                    self._on_full = None
                    on_full(name)
                return
            unit = _CLOUDWATCH_UNITS.get(event["unit"].lower(), "None")
            self._handler_metrics[name] = Metric(name, event["kind"], "The handler's own.", unit)
        metric = self._handler_metrics[name]
        if metric.kind == "counter":
            value = self._handler_values.get(metric, 0.0) + max(value, 0.0)
        self._handler_values[metric] = value


def error_code(event: Event) -> str:
    """A reply that the handler itself gave a bad status has no code of ours."""
    return str(event.get("code", "handler_status"))


def recycle_reason(event: Event) -> str | None:
    """Why a worker had to be replaced, if that is what the event tells of."""
    if event["event"] == "worker_recycled":
        return str(event.get("reason"))
    return _RECYCLE_REASONS.get(event["event"])


def _gauges(status: Status) -> Iterator[tuple[Metric, float]]:
    yield READY_WORKERS, sum(w.state not in ("loading", "exiting", "spare") for w in status.workers)
    yield QUEUE_LENGTH, status.queue.length
    if status.models is not None:
        yield LOADED_MODELS, len(status.models)
    growths_mb = [
        w.memory.get("growth_per_request_mb", 0) for w in status.workers if w.memory and w.requests
    ]
    yield GROWTH, round(max([0, *growths_mb]) * MB)
    gpus = [gpu for gpu in status.gpus if gpu.total_mb and gpu.used_mb is not None]
    if sizes_mb := [((g.total_mb or 0) - (g.used_mb or 0), g.used_mb or 0) for g in gpus]:
        free_mb, used_mb = min(sizes_mb)
        yield GPU_USED, round(used_mb * MB)
        yield GPU_FREE, round(free_mb * MB)


def _handler_metric_name(name: str) -> str:
    # Prometheus adds `_total` to a counter, which could make two names one.
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name[:_NAME_LIMIT_CHARS])
    return re.sub(r"(_total|_created|_)+$", "", f"{HANDLERS_PREFIX}_{plain}")


_CLOUDWATCH_UNITS = {
    spelling: unit
    for unit, short in {
        "Count": "count",
        "Percent": "%",
        "Seconds": "s",
        "Milliseconds": "ms",
        "Bytes": "b",
        "Kilobytes": "kb",
        "Megabytes": "mb",
        "Gigabytes": "gb",
    }.items()
    for spelling in (unit.lower(), short)
}
