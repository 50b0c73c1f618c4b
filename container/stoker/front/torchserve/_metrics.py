"""TorchServe's metrics, written out here since Prometheus's client adds `_total` to a counter."""

import math
import re
import socket
from collections import defaultdict
from collections.abc import Container

import psutil

from stoker._logs import Event
from stoker.common import MB, Status

Labels = tuple[tuple[str, str], ...]
_REQUESTS = "ts_inference_requests_total"
_LATENCY, _QUEUE_LATENCY = "ts_inference_latency_microseconds", "ts_queue_latency_microseconds"
_ENDS = ("request", "request_failed", "request_cancelled")
_MOST_NAMES = 100  # A handler might put a request's id in one.
_GB = 1024 * MB


class TorchServeMetrics:
    def __init__(self) -> None:
        self._hostname = socket.gethostname()
        self._host: Labels = (("Level", "Host"), ("Hostname", self._hostname))
        self._counters: dict[str, dict[Labels, float]] = defaultdict(lambda: defaultdict(float))
        self._gauges: dict[str, dict[Labels, float]] = defaultdict(dict)
        self._running: dict[str, Labels] = {}  # By the request's id.

    def count_reply(self, status: int) -> None:
        self._counters[f"Requests{max(2, status // 100)}XX"][self._host] += 1

    def count_call(self, request_id: str, name: str, version: str | None) -> None:
        asked = ("model_name", name), ("model_version", version or "default")
        self._running[request_id] = labels = (*asked, ("hostname", self._hostname))
        self._counters[_REQUESTS][labels] += 1

    def observe(self, event: Event) -> None:
        if event["event"] in _ENDS and (labels := self._running.pop(event["request_id"], None)):
            queue_ms, run_ms = event["queue_ms"], event["total_ms"] - event["queue_ms"]
            self._counters[_LATENCY][labels] += 1000 * event["total_ms"]
            self._counters[_QUEUE_LATENCY][labels] += 1000 * queue_ms
            self._gauges["QueueTime"][self._host] = queue_ms
            self._gauges["PredictionTime"][self._of_model(event)] = run_ms
        elif event["event"] == "worker_ready":
            name = f"W-{event['worker']}-{event['model']}_{event['model_version']}"
            self._gauges["WorkerLoadTime"][(("WorkerName", name), *self._host)] = event["start_ms"]
        elif event["event"] == "handler_metric":
            self._note_handlers(event)

    def render(self, status: Status, wanted: Container[str]) -> str:
        """All of them, if none is wanted."""
        self._measure_host(status)
        lines = []
        for kind, families in (("counter", self._counters), ("gauge", self._gauges)):
            for name in (name for name in families if name in wanted or not wanted):
                lines.append(f"# TYPE {name} {kind}\n")
                for labels, value in families[name].items():
                    text = "".join(f'{key}="{_escaped(text)}",' for key, text in labels)
                    lines.append(f"{name}{{{text}}} {float(value)}\n")
        return "".join(lines)

    def _of_model(self, event: Event) -> Labels:
        return ("ModelName", event["model"]), ("Level", "Model"), ("Hostname", self._hostname)

    def _note_handlers(self, event: Event) -> None:
        name, value, is_counter = event["name"], event["value"], event["kind"] == "counter"
        own, other = (self._counters, self._gauges)[:: 1 if is_counter else -1]
        is_fit = re.fullmatch(r"(?a)(?!stoker_|ts_|Requests\dXX)[A-Za-z_]\w{0,99}", name)
        has_room = name in own or len(own) < _MOST_NAMES
        if is_fit and has_room and name not in other and "model" in event and math.isfinite(value):
            labels = self._of_model(event)
            own[name][labels] = own[name][labels] + max(0, value) if is_counter else value

    def _measure_host(self, status: Status) -> None:
        memory, disk = psutil.virtual_memory(), psutil.disk_usage("/")
        for name, value in {
            "CPUUtilization": psutil.cpu_percent(),
            "MemoryUsed": memory.used / MB,
            "MemoryAvailable": memory.available / MB,
            "MemoryUtilization": memory.percent,
            "DiskUsage": disk.used / _GB,
            "DiskAvailable": disk.free / _GB,
            "DiskUtilization": disk.percent,
        }.items():
            self._gauges[name][self._host] = value
        for index, gpu in enumerate(status.gpus):
            labels = (self._host[0], ("DeviceId", str(index)), self._host[1])
            if gpu.total_mb and gpu.used_mb is not None:
                self._gauges["GPUMemoryUsed"][labels] = gpu.used_mb
                self._gauges["GPUMemoryUtilization"][labels] = 100 * gpu.used_mb / gpu.total_mb
            if gpu.utilization_percent is not None:
                self._gauges["GPUUtilization"][labels] = gpu.utilization_percent


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
