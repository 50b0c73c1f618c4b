"""Telling a leak from a cache that fills and an allocator that wanders. No I/O."""

from collections.abc import Sequence
from itertools import combinations, groupby
from statistics import median
from typing import NamedTuple

from stoker.tools.check._record import Reading, Record

LEAST_READINGS = 6
_LEAST_COUNT_A_REQUEST = 0.1
# Memory wanders by about this much, and by more where each request allocates much.
_NOISE_MB, _NOISE_OF_PEAK = 2.0, 0.02


class Growth(NamedTuple):
    per_request_mb: float
    kind: str  # "host" or "GPU"
    requests: int
    least_visible_mb: float  # A slower leak than this cannot be told from noise.

    @property
    def is_leak(self) -> bool:
        return self.per_request_mb >= self.least_visible_mb


def find_growth(record: Record) -> Growth | None:
    """None if no worker served enough requests to tell."""
    run = _longest_run(record)
    if len(run) < LEAST_READINGS:
        return _growth_that_recycled(record)
    host_transient_mb = median(each.host_peak_mb - each.host_mb for each in run)
    growths = (
        _steady_growth([each.host_growth_mb for each in run], "host", host_transient_mb),
        _steady_growth([each.gpu_growth_mb for each in run], "GPU", 0),
    )
    return max(growths, key=lambda growth: (growth.is_leak, growth.per_request_mb))


def find_count_growth(record: Record) -> dict[str, float] | None:
    """For each kind of resource that keeps growing, how many a request leaves."""
    run = _longest_run(record)
    if len(run) < LEAST_READINGS:
        return None
    counts = {name: [each.resources[name] for each in run] for name in run[0].resources}
    slopes = {name: _steady_slope(levels) for name, levels in counts.items()}
    return {name: slope for name, slope in slopes.items() if slope >= _LEAST_COUNT_A_REQUEST}


def _longest_run(record: Record) -> list[Reading]:
    if record.opens_sessions:
        return []
    runs = [list(run) for _, run in groupby(record.readings, lambda reading: reading.worker)]
    return max(runs, key=len, default=[])


def _steady_growth(levels_mb: Sequence[float], kind: str, transient_mb: float) -> Growth:
    noise_mb = _NOISE_MB + _NOISE_OF_PEAK * transient_mb
    steps = len(levels_mb) - len(levels_mb) // 4 - 1
    return Growth(_steady_slope(levels_mb), kind, len(levels_mb), noise_mb / steps)


def _steady_slope(levels: Sequence[float]) -> float:
    """Growth counts only if, after the first quarter, it goes on through both halves."""
    settled = levels[len(levels) // 4 :]
    middle = len(settled) // 2
    return max(0.0, min(_slope(settled[: middle + 1]), _slope(settled[middle:])))


def _slope(levels: Sequence[float]) -> float:
    """Theil and Sen's: the median over all pairs, which a few spikes do not move."""
    return median((b - a) / (j - i) for (i, a), (j, b) in combinations(enumerate(levels), 2))


def _growth_that_recycled(record: Record) -> Growth | None:
    for reason, kind in (("host_growth", "host"), ("gpu_growth", "GPU")):
        for event in record.logged("worker_recycled", reason=reason):
            return Growth(event["growth_per_request_mb"], kind, event["requests"], 0.0)
    return None
