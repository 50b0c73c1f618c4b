"""Spacing out a remedy that costs a reload. No I/O."""

from dataclasses import dataclass
from math import inf

_QUIET_WAITS_THAT_RESET = 10


@dataclass(slots=True)
class Backoff:
    """The wait doubles with each use. A success does not reset it, but a long quiet spell does."""

    first_wait_s: float
    longest_wait_s: float
    uses_without_waiting: int = 1
    _uses: int = 0
    _due_at: float = -inf

    def is_due(self, now: float) -> bool:
        return now >= self._due_at

    def take(self, now: float, scale: float = 1.0) -> bool:
        """Whether the remedy may be used now. If so, this counts as a use."""
        if not self.is_due(now):
            return False
        if now > self._due_at + _QUIET_WAITS_THAT_RESET * self.longest_wait_s:
            self._uses = 0
        self._uses += 1
        doublings = min(self._uses - self.uses_without_waiting, 30)
        wait_s = min(self.first_wait_s * 2**doublings, self.longest_wait_s) if doublings >= 0 else 0
        self._due_at = now + wait_s * scale
        return True
