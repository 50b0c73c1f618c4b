"""When a worker is near a limit, judged from the memory that it reports. No I/O."""

from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from stoker.common import MB, ModelSettings, to_mb
from stoker.ipc import Memory, Resource

# A nearly full device must not reload the model over the drift that any process shows.
_LEAST_GROWTH_LIMIT_BYTES = 16 * MB
_LEAST_GROWTH_LIMIT_COUNT = 16
COPY_MARGIN = 1.2
# For each resource, the reason of a recycle and what has grown.
_RESOURCES = {
    "descriptors": ("descriptor_growth", "open files and sockets"),
    "threads": ("thread_growth", "threads and child processes"),
    "native_threads": ("thread_growth", "threads and child processes"),
    "temporary_files": ("temporary_file_growth", "temporary files"),
    "temporary_bytes": ("temporary_file_growth", "temporary files"),
}


@dataclass(slots=True)
class Gauge:
    """One kind of memory in one worker."""

    baseline_bytes: int = 0
    bytes: int = 0
    ceiling_bytes: float = inf  # What it could reach, taking its share of what is free.
    copy_bytes: int = 0  # What it took to start this worker.
    highest_bytes: int = 0
    largest_step_bytes: int = 0
    largest_peak_bytes: int = 0
    running_bytes: int = 0  # The most that requests running side by side have been shown to hold.

    def rebase(self) -> None:
        self.baseline_bytes = self.highest_bytes = self.bytes
        # A first call's peak may never recur: cuDNN's search takes all the room that there is.
        self.largest_step_bytes = self.largest_peak_bytes = 0

    def record(self, size_bytes: int, transient_bytes: int) -> None:
        self.largest_step_bytes = max(self.largest_step_bytes, size_bytes - self.highest_bytes)
        self.largest_peak_bytes = max(self.largest_peak_bytes, transient_bytes)
        self.highest_bytes = max(self.highest_bytes, size_bytes)
        self.bytes = size_bytes

    @property
    def growth_bytes(self) -> int:
        return self.bytes - self.baseline_bytes

    def limit_bytes(self, max_growth_mb: float | None) -> float:
        """By default, half of the headroom, once the largest single step is set aside.

        One step may be a cache being filled. Only growth that goes on is taken for a leak.
        """
        if max_growth_mb is not None:
            return max_growth_mb * MB
        step_bytes = self.largest_step_bytes
        headroom = self.ceiling_bytes - self.baseline_bytes - step_bytes - self.largest_peak_bytes
        return step_bytes + max(headroom / 2, _LEAST_GROWTH_LIMIT_BYTES)

    def fraction(self, max_growth_mb: float | None) -> float:
        """How much of the way to its limit it has gone."""
        set_aside = self.largest_step_bytes if max_growth_mb is None else 0
        return (self.growth_bytes - set_aside) / (self.limit_bytes(max_growth_mb) - set_aside)

    def may_be_at_its_limit(self, busy_bytes: int, max_growth_mb: float | None) -> bool:
        growth_bytes = busy_bytes - self.running_bytes - self.baseline_bytes
        return growth_bytes >= self.limit_bytes(max_growth_mb)

    def fits_a_copy(self, max_growth_mb: float | None) -> bool:
        fullest = self.baseline_bytes + self.limit_bytes(max_growth_mb) + self.largest_peak_bytes
        return not self.copy_bytes or fullest + self.copy_bytes * COPY_MARGIN < self.ceiling_bytes


class Reading(NamedTuple):
    """How near a worker is to the limit that it is nearest to. At 1 it has reached it."""

    fraction: float
    reason: str


@dataclass(slots=True)
class MemoryUsage:
    memory: Memory = field(default_factory=Memory)
    host: Gauge = field(default_factory=Gauge)
    gpu: Gauge = field(default_factory=Gauge)
    outside_torch_bytes: int = 0  # Its share of the GPU growth that torch does not account for.
    requests: int = 0
    requests_since_baseline: int = 0  # Those that ran to their end, and so show in the growth.
    _recorded_requests: int = 0
    has_baseline: bool = False
    is_near_limit: bool = False  # Near a limit, and not because of garbage.
    is_overlapped: bool = False  # Its replacement's memory was allowed for in advance.
    peak_bytes: int = 0  # Of the last batch, above the baseline.
    _resource_baselines: dict[str, int] = field(default_factory=dict)
    _busy: Memory | None = None  # The last report from among running requests.
    _growth: Reading | None = None  # Kept until something that it depends on changes.

    def start(self, memory: Memory, inherited_bytes: int, is_warm: bool) -> None:
        self.host.bytes, self.gpu.bytes = memory.host_bytes, memory.cuda_live_bytes
        self.memory, self.has_baseline = memory, is_warm
        self._rebase(memory)
        self.host.copy_bytes = max(1, memory.host_peak_bytes - inherited_bytes)

    def record(self, memory: Memory, has_succeeded: bool = False, is_stale: bool = False) -> None:
        """A report that `is_stale` may be from before the latest requests."""
        requests, self._recorded_requests = self.requests - self._recorded_requests, self.requests
        # One that was cut short counts only if it kept something all the same.
        if not (is_stale or memory.ran_out) or self._has_grown_to(memory):
            self.requests_since_baseline += requests
        self.memory, self._growth = memory, None
        self.peak_bytes = max(
            memory.host_peak_bytes - self.host.baseline_bytes,
            memory.cuda_peak_bytes + self.outside_torch_bytes - self.gpu.baseline_bytes,
        )
        # No room is kept for a request that did not fit anyway.
        counts = not memory.ran_out
        self.host.record(memory.host_bytes, (memory.host_peak_bytes - memory.host_bytes) * counts)
        self.gpu.record(
            memory.cuda_live_bytes + self.outside_torch_bytes,
            (memory.cuda_peak_bytes - memory.cuda_live_bytes) * counts,
        )
        if (busy := self._busy) and busy.sessions == memory.sessions:
            for gauge, name in ((self.host, "host_bytes"), (self.gpu, "cuda_live_bytes")):
                held_bytes = getattr(busy, name) - getattr(memory, name)
                gauge.running_bytes = max(gauge.running_bytes, held_bytes)
        if memory.is_clean:
            self._busy = None
        if has_succeeded and not self.has_baseline:
            self.has_baseline = True
            self._rebase(memory)

    def may_be_at_a_limit(self, busy: Memory, settings: ModelSettings) -> bool:
        """`busy` includes what running requests hold, so only a rest can show for certain."""
        self._busy, limit_mb = busy, settings.max_growth_mb
        peak_bytes = max(
            busy.host_peak_bytes - self.host.baseline_bytes,
            busy.cuda_peak_bytes - self.gpu.baseline_bytes,
        )
        return (
            self.host.may_be_at_its_limit(busy.host_bytes, limit_mb)
            or self.gpu.may_be_at_its_limit(busy.cuda_live_bytes, limit_mb)
            or peak_bytes >= (settings.recycle_peak_mb or inf) * MB
            or any(self._resource_reading(each, limit_mb).fraction >= 1 for each in busy.resources)
        )

    def memory_fraction(self, settings: ModelSettings) -> float:
        return max(gauge.fraction(settings.max_growth_mb) for gauge in (self.host, self.gpu))

    def _has_grown_to(self, memory: Memory) -> bool:
        host_bytes = memory.host_bytes - self.memory.host_bytes
        gpu_bytes = memory.cuda_live_bytes - self.memory.cuda_live_bytes
        return max(host_bytes, gpu_bytes) >= _LEAST_GROWTH_LIMIT_BYTES

    def growth_per_request_mb(self, gauge: Gauge | None = None) -> float:
        growth_bytes = max(
            each.growth_bytes for each in ([gauge] if gauge else (self.host, self.gpu))
        )
        requests = self.requests_since_baseline + self.requests - self._recorded_requests
        return round(growth_bytes / max(1, requests) / MB, 3)

    def _rebase(self, memory: Memory) -> None:
        self._resource_baselines = {each.name: each.used for each in memory.resources}
        self.host.rebase()
        self.gpu.rebase()
        self.requests_since_baseline = 0

    def reading(self, settings: ModelSettings) -> Reading:
        if settings.recycle_peak_mb and self.peak_bytes >= settings.recycle_peak_mb * MB:
            return Reading(inf, "recycle_peak_mb")
        if settings.max_requests and self.requests >= settings.max_requests:
            return Reading(inf, "max_requests")
        if 0 < self.memory.crowded_out_by_bytes <= self.outside_torch_bytes:
            return Reading(inf, "out_of_memory")
        limit_mb = settings.max_growth_mb
        self._growth = self._growth or max(
            Reading(self.host.fraction(limit_mb), "host_growth"),
            Reading(self.gpu.fraction(limit_mb), "gpu_growth"),
            *(self._resource_reading(each, limit_mb) for each in self.memory.resources),
        )
        if settings.max_requests:
            return max(self._growth, Reading(self.requests / settings.max_requests, "max_requests"))
        return self._growth

    def _resource_reading(self, resource: Resource, max_growth_mb: float | None) -> Reading:
        """The limit is half of what the worker could have taken."""
        growth = resource.used - self._resource_baselines.get(resource.name, resource.used)
        limit = max((growth + resource.free) / 2, _LEAST_GROWTH_LIMIT_COUNT)
        if resource.name.endswith("_bytes"):
            limit = min(max(limit, _LEAST_GROWTH_LIMIT_BYTES), (max_growth_mb or inf) * MB)
        return Reading(growth / limit, _RESOURCES[resource.name][0])

    def set_ceiling(self, gauge: Gauge, ceiling_bytes: float) -> None:
        if not self.is_overlapped:
            gauge.ceiling_bytes, self._growth = ceiling_bytes, None

    def fits_a_copy(self, settings: ModelSettings) -> bool:
        return all(gauge.fits_a_copy(settings.max_growth_mb) for gauge in (self.host, self.gpu))

    def explain(self, reason: str, settings: ModelSettings) -> dict[str, Any]:
        """The fields of a `worker_recycled` event."""
        gauge = {"host_growth": self.host, "gpu_growth": self.gpu}.get(reason)
        growth_bytes = (
            gauge or max(self.host, self.gpu, key=lambda g: g.growth_bytes)
        ).growth_bytes
        return {
            "requests": self.requests,
            "growth_mb": to_mb(growth_bytes),
            "growth_per_request_mb": self.growth_per_request_mb(gauge),
            "limit_mb": gauge and to_mb(gauge.limit_bytes(settings.max_growth_mb)),
            "outside_torch_mb": to_mb(self.outside_torch_bytes) if gauge is self.gpu else None,
            "resources": {
                each.name: each.used
                for each in self.memory.resources
                if _RESOURCES[each.name][0] == reason
            }
            or None,
        }


MESSAGES = {
    "host_growth": "The worker's host memory keeps growing: something holds on to request "
    "data. `stoker check MODEL --sample FILE` finds what.",
    "gpu_growth": "The worker's GPU memory keeps growing: something holds on to request "
    "data. `stoker check MODEL --sample FILE` finds what.",
    **{
        reason: f"The worker's {what} keep growing. Have the handler close, end or "
        "remove those that a request makes."
        for reason, what in _RESOURCES.values()
    },
    "out_of_memory": "Memory kept outside torch left too little for a request. Look for "
    "another library that keeps GPU memory, such as ONNX Runtime or CuPy.",
    "max_requests": "The worker has served max_requests requests.",
    "recycle_peak_mb": "The last request peaked above recycle_peak_mb.",
}
