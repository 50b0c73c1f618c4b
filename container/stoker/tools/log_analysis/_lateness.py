"""Which calls were late because they waited for a new worker, or for their model. No I/O."""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_LEAST_WAIT_S = 0.1
_LONGEST_EXIT_S = 5.0  # From a worker's last event to the start of its replacement.
LOAD = "load"  # In place of the reason for a replacement.


class Wait(NamedTuple):
    start_s: float
    end_s: float
    code: str | None  # If the call failed.
    where: str | None


class Lateness:
    def __init__(self) -> None:
        self._waits: list[Wait] = []
        self._replacements: list[tuple[float, float, str]] = []
        self._lost: list[tuple[float, str]] = []

    def note_loss(self, at_s: float, reason: str) -> None:
        self._lost.append((at_s, reason))

    def note_ready(self, at_s: float, start_s: float) -> None:
        # An older loss had its replacement ready beforehand, so nobody waited for it.
        self._lost = [each for each in self._lost if each[0] >= at_s - start_s - _LONGEST_EXIT_S]
        if self._lost:
            lost_at_s, reason = self._lost.pop(0)
            insort(self._replacements, (at_s, lost_at_s, reason))

    def note_load(self, at_s: float, load_s: float) -> None:
        insort(self._replacements, (at_s, at_s - load_s, LOAD))

    def note_call(
        self, end_s: float, total_s: float, queue_s: float, code: str | None, where: str | None
    ) -> None:
        if queue_s >= max(_LEAST_WAIT_S, total_s / 2):
            self._waits.append(Wait(end_s - total_s, end_s - total_s + queue_s, code, where))

    def blamed(self) -> Iterator[tuple[Wait, str]]:
        """Each wait that was mostly for replacements, and their reason."""
        reasons = ((wait, self.reason_for(wait)) for wait in self._waits)
        return ((wait, reason) for wait, reason in reasons if reason and reason != LOAD)

    def reason_for(self, wait: Wait) -> str | None:
        """That of most of the replacements during the wait, if they took half of it."""
        replacements = self._replacements
        overlaps_ms: Counter[str] = Counter()
        index = bisect_right(replacements, wait.start_s, key=lambda each: each[0])
        while index < len(replacements) and replacements[index][1] < wait.end_s:
            ready_s, lost_s, reason = replacements[index]
            overlap_s = min(ready_s, wait.end_s) - max(lost_s, wait.start_s)
            overlaps_ms[reason] += round(overlap_s * 1000)
            index += 1
        is_blamed = overlaps_ms and overlaps_ms.total() >= (wait.end_s - wait.start_s) * 1000 / 2
        return overlaps_ms.most_common(1)[0][0] if is_blamed else None
