"""Timing each wait that a batch puts its callers to, and keeping where a slow one was spent.

A wait lasts until the first answer, or from one chunk to the next. So a long stream is not slow.
"""

from collections import deque
from collections.abc import Callable
from operator import attrgetter
from queue import SimpleQueue
from statistics import median_low
from threading import get_ident
from time import monotonic

from stoker.common import FAR_SLOWER
from stoker.ipc import wire

_WAITS_KEPT = 256  # Stalls often come in a run, which must not soon become the usual.
_SLOW_WITH_NO_HISTORY_S = 1.0
_MOST_LINES = 64
_TIME = attrgetter("time_s")


class Timings:
    """What one worker's stopwatches share with each other, and with its sampler."""

    def __init__(self) -> None:
        self.running: set[Stopwatch] = set()
        self.first_waits_s: deque[float] = deque(maxlen=_WAITS_KEPT)
        self.later_waits_s: deque[float] = deque(maxlen=_WAITS_KEPT)
        self.began_at = self.ended_at = monotonic()  # The latest of each, among the batches.
        self._is_asleep, self._alarm = False, SimpleQueue[None]()

    def sleep_until_a_batch(self) -> None:
        self._is_asleep = True
        if not self.running:
            self._alarm.get()

    def add(self, stopwatch: "Stopwatch") -> None:
        self.running.add(stopwatch)
        self.began_at = stopwatch.since
        if self._is_asleep:
            self._is_asleep = False
            self._alarm.put(None)


class Stopwatch:
    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        self.task_dump: Callable[[], str] | None = None  # If its request is an asyncio task.
        self.thread = 0
        self.since = self.seen_at = self.longest_s = 0.0
        self.slow: wire.Slow | None = None
        self._waits_s = timings.first_waits_s
        self._seen: dict[str, wire.Slow] = {}

    def start(self) -> None:
        self.thread, self.longest_s, self.slow = get_ident(), 0.0, None
        self._waits_s, self.since, self._seen = self.timings.first_waits_s, monotonic(), {}
        self.timings.add(self)

    def restart(self) -> None:
        """The time so far is not the handler's."""
        self.since, self._seen = monotonic(), {}

    def lap(self) -> None:
        """A caller gets something."""
        now = monotonic()
        waited_s, waits_s = now - self.since, self._waits_s
        if waited_s > self.longest_s:
            self.longest_s = waited_s
        if self._seen:
            slow_s = FAR_SLOWER * median_low(waits_s) if waits_s else _SLOW_WITH_NO_HISTORY_S
            if waited_s >= slow_s:
                self.slow = max(filter(None, [self.slow, *self._seen.values()]), key=_TIME)
        waits_s.append(waited_s)
        self._waits_s, self.since, self._seen = self.timings.later_waits_s, now, {}

    def stop(self) -> None:
        self.timings.running.discard(self)
        self.lap()
        self.timings.ended_at = self.since

    def note(self, where: str, stack: str, now: float) -> None:
        """It is here now, and is taken to have been since it was last seen."""
        seen, time_s = self._seen, now - max(self.since, self.seen_at)
        self.seen_at = now
        if earlier := seen.get(where):
            earlier.time_s += time_s
        elif time_s > 0:
            if len(seen) >= _MOST_LINES:
                seen.pop(min(seen.values(), key=_TIME).where, None)
            seen[where] = wire.Slow(where, stack, time_s)
