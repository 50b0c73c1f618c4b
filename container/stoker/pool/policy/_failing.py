"""Noticing a worker that is alive but can no longer answer. No I/O.

Failed batches may mean a broken worker or only bad callers. So they lead to replacements, at a
limited rate, and never by themselves to a failed /ping.
"""

from stoker.pool.policy._backoff import Backoff
from stoker.pool.policy._state import Worker

# Batches in a row. A worker can be alive and yet unable to answer, but requests can be bad too.
FAILURES_THAT_RAISE_DOUBT = 4
# The wait between replacements grows with any start that is slower than this.
_CHEAP_START_S = 3.0


class FailureWatch:
    def __init__(self) -> None:
        self._fresh_failures = 0  # On replacements that have yet to answer anything.
        self._replacements = Backoff(2.0, 60.0, uses_without_waiting=4)
        self.has_warned = False

    def note_success(self, worker: Worker, had_a_caller: bool) -> None:
        worker.has_succeeded = worker.has_succeeded_since_check = True
        if had_a_caller:
            if not worker.has_answered_a_caller:
                worker.has_answered_a_caller, self._fresh_failures = True, 0
            worker.failures, worker.worst_status, self.has_warned = 0, 0, False

    def count(self, worker: Worker) -> bool:
        """Call at the end of a batch. True once replacements fail as the first worker did."""
        status, worker.worst_status = worker.worst_status, 0
        # A broken worker may blame the caller. With a sample, finding out costs little.
        if status >= 500 or (status >= 400 and worker.is_warm):
            worker.failures += 1
            # One that has answered the warm-up samples has shown that the template is sound.
            if worker.is_replacement and not (worker.has_answered_a_caller or worker.is_warm):
                self._fresh_failures += 1
        if is_enough := self._fresh_failures >= FAILURES_THAT_RAISE_DOUBT:
            self._fresh_failures = 0
        return is_enough

    def may_replace(self, worker: Worker, capacity: int, now: float) -> bool:
        scale = max(1.0, worker.start_s / _CHEAP_START_S) / max(1, capacity)
        return self._replacements.take(now, scale)
