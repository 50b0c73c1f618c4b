"""Keeping a request that hangs from taking the rest of its batch with it. No I/O.

A hang looks like slow work. So a batch is given up only when it has run far longer than any job
that ever finished, and while there is still time to run its members one by one.
"""

from math import inf

from stoker.pool.policy._latency_estimate import LatencyEstimate
from stoker.pool.policy._state import Job

_TIMES_THE_SLOWEST = 1.5
_LEAST_PATIENCE_S = 0.5
_PATIENCE_WITH_A_SUSPECT_S = 5.0
# With no success in between, more would show that the work has become slow, and not that it hangs.
_MOST_LONE_CUTS = 2


class Isolation:
    def __init__(self, latency: LatencyEstimate) -> None:
        self._latency = latency
        self._fruitless_cuts = 0
        self._cut_batch: Job | None = None
        self._cut_after_s = inf
        self._slowest_batch_s = 0.0  # Judging by its members when they ran alone.

    def note_end(self, job: Job, ran_s: float) -> None:
        if not self._cut_batch or job is self._cut_batch:
            return
        if not job.members[0].lost_jobs:
            if ran_s > self._cut_after_s:  # It was left alone, so we now know how such jobs end.
                self._fruitless_cuts = 0
        elif job.has_succeeded:
            batch_s = ran_s * len(self._cut_batch.members)
            self._fruitless_cuts, self._slowest_batch_s = 0, max(self._slowest_batch_s, batch_s)

    def gives_up(self, job: Job, now: float, *, do_suspects_wait: bool) -> bool:
        """Whether the job should be stopped now, and its callers' requests run again."""
        if not self._latency.slowest_answer_s or any(each.is_streaming for each in job.unfinished):
            return False
        deadline_at = max(request.deadline_at for request in job.awaited)
        allowed_s, usual_s = deadline_at - job.started_at, self._latency.usual_completed_s()
        is_batch = len(job.unfinished) > 1
        if is_batch and not self._fruitless_cuts:
            after_a_loss_s = job.first_loss_at - job.started_at + _PATIENCE_WITH_A_SUSPECT_S
            slowest_s = max(self._latency.slowest_answer_s, self._slowest_batch_s)
            patience_s = max(_TIMES_THE_SLOWEST * slowest_s, min(allowed_s / 2, after_a_loss_s))
        elif (
            job.members[0].lost_jobs == 1
            and do_suspects_wait
            and self._fruitless_cuts <= _MOST_LONE_CUTS
        ):
            patience_s = max(2 * usual_s, min(allowed_s / 4, _PATIENCE_WITH_A_SUSPECT_S))
        else:
            return False
        is_due = job.started_at + max(patience_s, _LEAST_PATIENCE_S) <= now < deadline_at - usual_s
        self._fruitless_cuts += is_due
        if is_due and is_batch:
            self._cut_batch, self._cut_after_s = job, now - job.started_at
        return is_due
