"""How long work takes, judged from the last few jobs. No I/O."""

from collections import deque
from statistics import fmean, median_low

_JOBS_FOR_A_MEDIAN = 8
_JOBS_FOR_A_MEAN = 32
_JOBS_OF_CAUTION = 128
# Under overload every admitted request is one that only just fits, so any jitter would lose it.
_MARGIN = 1.2


class LatencyEstimate:
    def __init__(self) -> None:
        # A stream answers long before it frees its worker, so the two are kept apart.
        self._answer_s: deque[float] = deque(maxlen=_JOBS_FOR_A_MEDIAN)
        self._busy_s: deque[float] = deque(maxlen=_JOBS_FOR_A_MEAN)
        self._completed_s: deque[float] = deque(maxlen=_JOBS_FOR_A_MEAN)
        self._longest_busy_s = 0.0
        self._needed_s = 0.0  # By the jobs that have timed out since the last answer.
        self._late_job_s, self._cautious_jobs_left = 0.0, 0
        self.slowest_answer_s = 0.0  # Ever.

    def record_answer(self, answer_s: float) -> None:
        self._answer_s.append(answer_s)
        self._completed_s.append(answer_s)
        self._needed_s = 0.0
        self.slowest_answer_s = max(self.slowest_answer_s, answer_s)

    def record_timeout(self, ran_s: float, deadline_s: float) -> float:
        """A job was cut off by its deadline. Returns how long it would probably have taken."""
        longer_s = [each for each in self._completed_s if each > ran_s]
        guess_s = fmean(longer_s) if longer_s else 2 * ran_s
        if longer_s:
            self._late_job_s, self._cautious_jobs_left = guess_s, _JOBS_OF_CAUTION
        self._needed_s = max(ran_s, min(max(guess_s, self._needed_s), deadline_s))
        self._answer_s.append(self._needed_s)
        return self._needed_s

    def record_busy(self, busy_s: float) -> None:
        loses_the_longest = bool(self._busy_s) and self._busy_s[0] == self._longest_busy_s
        self._busy_s.append(busy_s)
        if loses_the_longest or busy_s > self._longest_busy_s:
            self._longest_busy_s = max(self._busy_s)
        self._cautious_jobs_left = max(0, self._cautious_jobs_left - 1)

    def record_reload(self, reload_s: float) -> None:
        """The last job cost its worker, so nothing else ran there for this much longer."""
        if self._busy_s:
            self.record_busy(self._busy_s.pop() + reload_s)

    def quickest_answer_s(self) -> float:
        return min(self._answer_s, default=0.0)

    def usual_answer_s(self) -> float:
        return median_low(self._answer_s or [0.0])

    def cautious_answer_s(self) -> float:
        """Allows for a slow job, if one has lately timed out only because it began too late."""
        return max(self._late_job_s if self._cautious_jobs_left else 0.0, self.usual_answer_s())

    def usual_completed_s(self) -> float:
        return median_low(self._completed_s or [0.0])

    def usual_busy_s(self) -> float:
        """The median follows a change quickly, and the mean counts a minority of slow jobs.

        The mean leaves out the longest job, so that one hang gets nobody refused.
        """
        jobs_s = list(self._busy_s) or [0.0]
        mean_s = (sum(jobs_s) - max(jobs_s)) / max(1, len(jobs_s) - 1)
        return max(mean_s, median_low(jobs_s[-_JOBS_FOR_A_MEDIAN:]))

    def is_surely_within(self, limit_s: float, jobs_ahead: int) -> bool:
        """A cheap bound, which spares most requests the estimate."""
        return self._longest_busy_s * (jobs_ahead + 2) * _MARGIN < limit_s

    def expected_answer_s(self, free_in_s: float, jobs_ahead: int) -> float:
        """For a request that waits for a worker to be free, and then for that many more jobs."""
        wait_s = max(0.0, free_in_s) + jobs_ahead * self.usual_busy_s()
        answer_s = self.cautious_answer_s() if jobs_ahead > 1 else self.usual_answer_s()
        return (wait_s + answer_s) * _MARGIN
