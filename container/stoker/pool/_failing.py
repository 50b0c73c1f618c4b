"""Noticing a worker that is alive but can no longer answer. No I/O.

Failed jobs may mean a broken worker or only bad callers. So they lead to replacements, at a
limited rate, and never by themselves to a failed /ping.
"""

from stoker.pool._backoff import Backoff
from stoker.pool._state import Job, Worker

FAILURES_THAT_RAISE_DOUBT = 4
# A caller may leave for reasons of its own, so its job counts in full only once it has run so long.
_ABANDONED_FOR_A_FAILURE_S = 5.0
# The wait between replacements grows with any start that is slower than this.
_CHEAP_START_S = 3.0


class FailureWatch:
    def __init__(self) -> None:
        self._fresh_failures = 0.0  # On replacements that have yet to answer anything.
        self._replacements = Backoff(2.0, 60.0, uses_without_waiting=4)
        self.has_warned = False

    def count(self, worker: Worker, job: Job, now: float) -> None:
        if job.has_succeeded:
            if not worker.has_answered_a_caller:
                worker.has_answered_a_caller, self._fresh_failures = True, 0.0
            worker.failures, self.has_warned = 0.0, False
            return
        failures = float(job.has_failed)
        if not job.has_failed and job.first_loss_at <= now and not job.has_streamed:
            failures = min(1.0, (now - job.started_at) / _ABANDONED_FOR_A_FAILURE_S)
        worker.failures += failures
        # One that has answered the warm-up samples has shown that the template is sound.
        if worker.is_replacement and not (worker.has_answered_a_caller or worker.is_warm):
            self._fresh_failures += failures

    def take_fresh_failures(self) -> bool:
        """Whether replacements fail as the first worker did. If so, the count starts again."""
        if is_enough := self._fresh_failures >= FAILURES_THAT_RAISE_DOUBT:
            self._fresh_failures = 0.0
        return is_enough

    def may_replace(self, worker: Worker, capacity: int, now: float) -> bool:
        scale = max(1.0, worker.start_s / _CHEAP_START_S) / max(1, capacity)
        return self._replacements.take(now, scale)
