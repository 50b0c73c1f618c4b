"""Refusing requests under overload, from what has happened and with no forecast. No I/O."""

from collections import deque
from itertools import islice

from stoker.common import Failure
from stoker.pool.policy._state import Request

_BATCHES_FOR_A_MEDIAN, _BATCHES_KEPT, _BATCHES_OF_CAUTION = 8, 32, 128
# Under overload every request that is begun only just fits, so any jitter would lose it.
_MARGIN = 1.2
_MORE_WORKERS = "Add workers or instances, or set overload to queue."


class UsualTime:
    """How long a batch takes to give its first answer."""

    def __init__(self) -> None:
        self._latest_s: deque[float] = deque(maxlen=_BATCHES_KEPT)
        self._cautious_batches, self._last_s = 0, 0.0

    def record(self, work_s: float, *, is_cold: bool) -> None:
        """A worker's first call may have loaded or compiled, and says nothing of the next."""
        if work_s != self._last_s and not is_cold:  # A batch's replies all report the same.
            self._latest_s.appendleft(work_s)
            self._cautious_batches -= 1
        self._last_s = work_s

    def note_late_start(self) -> None:
        """A request has missed its deadline because it began too late, and its work is wasted."""
        self._cautious_batches = _BATCHES_OF_CAUTION

    def seconds(self) -> float:
        """0 until there has been a batch."""
        latest_s = sorted(islice(self._latest_s, _BATCHES_FOR_A_MEDIAN))
        return latest_s[(len(latest_s) - 1) // 2] if latest_s else 0.0

    def needed_s(self, request: Request) -> float:
        """Where a minority of calls is slow, the median would let each of those begin too late."""
        slowest_s = max(self._latest_s, default=0.0) if self._cautious_batches > 0 else 0.0
        return max(self.seconds(), min(slowest_s, request.deadline_s / 2))


def is_long(waited_s: float, arrival: Request) -> bool:
    """The arrival's own deadline is the measure, so that an impatient caller shuts nobody out."""
    return waited_s > (arrival.deadline_at - arrival.arrived_at) / 2


def refusal_on_arrival(request: Request, oldest: Request, now: float) -> Failure | None:
    if not is_long(waited_s := now - oldest.queued_at, request):
        return None
    message = (
        f"The server is too busy: earlier requests have waited {waited_s:.1f} s for a worker, "
        "which is over half of this one's deadline. Try again later."
    )
    return Failure("overloaded", message, {"hint": _MORE_WORKERS})


def refusal_at_its_turn(request: Request, needed_s: float, now: float) -> Failure | None:
    """Ask only if it has waited, and others wait behind it that could use the time."""
    if (left_s := request.deadline_at - now) >= needed_s * _MARGIN:
        return None
    message = (
        f"The server is too busy: a worker came free {left_s:.2f} s before this request's "
        f"deadline, and a call takes {needed_s:.2f} s. Try again later."
    )
    return Failure("overloaded", message, {"hint": _MORE_WORKERS})
