"""How long work that nobody wants may run on before it costs its worker. No I/O."""

from math import inf

from stoker.pool.policy._state import Worker, WorkerState

_LEAST_S, _MOST_S = 0.5, 30.0
_QUIET_S = 60.0


class Grace:
    """Waiting as long as a replacement takes is never worse than twice the best choice.

    But impatient callers must not keep a lazy load from ever finishing. So the wait doubles with
    each worker that is interrupted before it has finished a long call.
    """

    def __init__(self, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._doublings = 0
        self._interrupted_at = -inf

    def seconds(self, worker: Worker, now: float) -> float:
        if now - self._interrupted_at > _QUIET_S:
            self._doublings = 0
        usual_s = replacement_s(worker)
        return max(usual_s, min(usual_s * 2**self._doublings, self._deadline_s))

    def note_answer(self, worker: Worker, work_s: float) -> None:
        if work_s > _LEAST_S and work_s > replacement_s(worker):
            worker.has_finished_a_long_call, self._doublings = True, 0

    def note_interruption(self, worker: Worker, now: float) -> None:
        self._interrupted_at = now
        if not worker.has_finished_a_long_call:
            self._doublings = min(self._doublings + 1, 30)


def replacement_s(worker: Worker) -> float:
    group, start_s = worker.group, worker.start_s
    if any(each.is_spare and each.is_loaded for each in group.workers):
        start_s = 0.0
    elif group.standby and group.standby.state is WorkerState.IDLE:
        start_s -= worker.device_s
    return min(max(start_s, _LEAST_S), _MOST_S)
