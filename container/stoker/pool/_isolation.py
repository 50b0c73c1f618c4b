"""Keeping a request that hangs from taking the rest of its batch with it. No I/O.

A hang looks like slow work. So a batch is given up only when it has run far longer than any job
that ever finished, and while there is still time to run its members one by one.
"""

from stoker.pool._pace import Pace
from stoker.pool._state import Job

_TIMES_THE_SLOWEST = 1.5
_LEAST_PATIENCE_S = 0.5
_PATIENCE_WITH_A_SUSPECT_S = 5.0
# With no success in between, more would show that the work has become slow, and not that it hangs.
_MOST_LONE_CUTS = 2


class Isolation:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._cuts_since_a_success = 0

    def note_success(self) -> None:
        self._cuts_since_a_success = 0

    def gives_up(self, job: Job, now: float, *, do_suspects_wait: bool) -> bool:
        """Whether the job should be stopped now, and its callers' requests run again."""
        if not self._pace.slowest_answer_s or any(each.is_streaming for each in job.unfinished):
            return False
        deadline_at = max(request.deadline_at for request in job.awaited)
        allowed_s, usual_s = deadline_at - job.started_at, self._pace.usual_completed_s()
        if len(job.unfinished) > 1 and not self._cuts_since_a_success:
            after_a_loss_s = job.first_loss_at - job.started_at + _PATIENCE_WITH_A_SUSPECT_S
            slowest_s = _TIMES_THE_SLOWEST * self._pace.slowest_answer_s
            patience_s = max(slowest_s, min(allowed_s / 2, after_a_loss_s))
        elif (
            job.members[0].lost_jobs == 1
            and do_suspects_wait
            and self._cuts_since_a_success <= _MOST_LONE_CUTS
        ):
            patience_s = max(2 * usual_s, min(allowed_s / 4, _PATIENCE_WITH_A_SUSPECT_S))
        else:
            return False
        is_due = job.started_at + max(patience_s, _LEAST_PATIENCE_S) <= now < deadline_at - usual_s
        self._cuts_since_a_success += is_due
        return is_due
