"""The time that a check may spend on calls."""

import time

# A smaller budget is overrun up to this, but only for calls that a topic cannot do without.
_LEAST_LIMIT_S = 15


class Budget:
    def __init__(self, budget_s: float) -> None:
        self._budget_s = budget_s
        self.restart()

    def restart(self) -> None:
        self._started_at = time.monotonic()

    def allows(self, cost_s: float, share: float = 1.0, *, is_needed: bool = True) -> bool:
        """Whether a step would end within the first `share` of the budget."""
        limit_s = max(self._budget_s, _LEAST_LIMIT_S) if is_needed else self._budget_s
        return time.monotonic() - self._started_at + cost_s <= share * limit_s
