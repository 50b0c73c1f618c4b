"""Noticing a worker that is alive but can no longer answer. No I/O.

Failed jobs may mean a broken worker or only bad callers. So they lead to replacements, at a
limited rate, and never by themselves to a failed /ping.
"""

from stoker.pool.policy._backoff import Backoff
from stoker.pool.policy._latency_estimate import LatencyEstimate
from stoker.pool.policy._state import Job, Worker

FAILURES_THAT_RAISE_DOUBT = 4
# A caller may leave for reasons of its own, so its job counts in full only once it has run so long.
_ABANDONED_FOR_A_FAILURE_S = 5.0
# The wait between replacements grows with any start that is slower than this.
_CHEAP_START_S = 3.0


class FailureWatch:
    def __init__(self, latency: LatencyEstimate) -> None:
        self._latency = latency
        self._fresh_failures = 0.0  # On replacements that have yet to answer anything.
        self._replacements = Backoff(2.0, 60.0, uses_without_waiting=4)
        self.has_warned = False

    def count(self, worker: Worker, job: Job, now: float) -> None:
        if job.has_succeeded:
            if not worker.has_answered_a_caller:
                worker.has_answered_a_caller, self._fresh_failures = True, 0.0
            worker.failures, self.has_warned = 0.0, False
            return
        failures = self._weight_of(job, worker, now)
        worker.failures += failures
        # One that has answered the warm-up samples has shown that the template is sound.
        if worker.is_replacement and not (worker.has_answered_a_caller or worker.is_warm):
            self._fresh_failures += failures

    def _weight_of(self, job: Job, worker: Worker, now: float) -> float:
        """How much a job that answered nobody says against its worker, from 0 to 1."""
        silent_s = max(0.0, now - max(job.started_at, job.progressed_at))
        if job.has_timed_out:  # A deadline that is too short for the usual job says little.
            return min(1.0, silent_s / max(2 * self._latency.usual_completed_s(), 1e-9))
        # A broken worker may blame the caller. With a sample, finding out costs little.
        if job.has_failed or (job.has_refused and worker.is_warm):
            return 1.0
        return min(1.0, silent_s / _ABANDONED_FOR_A_FAILURE_S) if job.first_loss_at <= now else 0.0

    def take_fresh_failures(self) -> bool:
        """Whether replacements fail as the first worker did. If so, the count starts again."""
        if is_enough := self._fresh_failures >= FAILURES_THAT_RAISE_DOUBT:
            self._fresh_failures = 0.0
        return is_enough

    def may_replace(self, worker: Worker, capacity: int, now: float) -> bool:
        scale = max(1.0, worker.start_s / _CHEAP_START_S) / max(1, capacity)
        return self._replacements.take(now, scale)
