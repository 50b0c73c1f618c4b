"""Finding a leak in the growth that each request's event reports. No I/O."""

from dataclasses import dataclass, field

_LEAST_STEPS = 3
_LEAST_GROWTH_MB = 16  # Less is the ordinary drift of a healthy process.
_LEAST_STEP_MB = 1


@dataclass
class GrowthTrail:
    """One worker's requests, and each level of growth that it has not come down from."""

    requests: int = 0
    _highs: list[tuple[int, float]] = field(default_factory=list)

    def add(self, growth_mb: float) -> None:
        self.requests += 1
        while self._highs and self._highs[-1][1] > growth_mb + _LEAST_STEP_MB:
            self._highs.pop()
        if growth_mb >= (self._highs[-1][1] if self._highs else 0) + _LEAST_STEP_MB:
            self._highs.append((self.requests, growth_mb))

    @property
    def growth_mb(self) -> float:
        return self._highs[-1][1] if self._highs else 0

    @property
    def last_step_mb(self) -> float:
        """By how much its very last request found it grown."""
        if not self._highs or self._highs[-1][0] < self.requests:
            return 0
        return self.growth_mb - (self._highs[-2][1] if len(self._highs) > 1 else 0)

    def leak_per_request_mb(self) -> float | None:
        """None unless it was still growing in the later half. A cache fills, and then stops."""
        if len(self._highs) < _LEAST_STEPS:
            return None
        (first_at, first_mb), (last_at, last_mb) = self._highs[0], self._highs[-1]
        middle = (first_at + self.requests) / 2
        middle_mb = max(size_mb for at, size_mb in self._highs if at <= middle)
        if last_mb - first_mb < _LEAST_GROWTH_MB or last_mb - middle_mb < (last_mb - first_mb) / 4:
            return None
        return (last_mb - first_mb) / (last_at - first_at)
