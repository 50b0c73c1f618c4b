"""Which waiting request goes to which worker. No I/O.

A worker is sent its next requests while it is still busy, so that it never waits for the front.
Until it begins one, that request can be taken back at no cost.
"""

from itertools import islice
from math import ceil, inf

from stoker.common import ModelSettings
from stoker.ipc import wire
from stoker.pool.policy import _actions as act
from stoker.pool.policy._admission import UsualTime, refusal_at_its_turn
from stoker.pool.policy._fleet import Fleet
from stoker.pool.policy._recycling import MESSAGES
from stoker.pool.policy._sessions import Sessions
from stoker.pool.policy._state import Inboxes, Request, Worker, WorkerState

# How much work may be sent ahead. Slower work gains little, and is fairer from one queue.
_MOST_AHEAD_S, _MOST_AHEAD = 0.02, 15
# A batch that outlasts two usual ones may be stuck, and nothing is left waiting behind it.
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 0.01, 0.2
_NOTABLE_WAIT_S = 0.05
_SERVED_ITS_SHARE = wire.Fault("max_requests", MESSAGES["max_requests"])


class Dispatcher:
    def __init__(
        self,
        settings: ModelSettings,
        fleet: Fleet,
        sessions: Sessions,
        inboxes: Inboxes,
        actions: list[act.Action],
    ) -> None:
        self._sessions = sessions
        self._settings = settings
        self._fleet = fleet
        self._inboxes = inboxes
        self._actions = actions
        self.queue = sessions.queue
        self.usual = UsualTime()
        self.is_paused = False  # Nothing begins while the front has no room for its reply.

    def has_begun(self, request: Request) -> bool:
        if request.started_at is None and request.worker:
            request.started_at = self._inboxes.began_at(request)
        return request.started_at is not None

    def waiting(self) -> list[Request]:
        """Those that have a caller, and that no worker is at or about to begin."""
        sent = (r for worker in self._fleet.workers for r in islice(worker.requests, 1, None))
        return [
            *(each for each in sent if each.is_awaited and not self.has_begun(each)),
            *self.queue,
        ]

    def take_back(self, worker: Worker, keep: int = 0) -> None:
        """Queue again what the worker has not begun, but for its first few."""
        unbegun = [each for each in islice(worker.requests, keep, None) if not self.has_begun(each)]
        for request in reversed(self._inboxes.take_back(worker, unbegun) if unbegun else []):
            self.requeue(request)

    def requeue(self, request: Request) -> None:
        assert request.worker
        del request.worker.requests[request]
        request.worker = request.started_at = None
        if request.is_awaited:
            self.queue.appendleft(request)
        if request.session:
            self._sessions.taken_back(request)

    def dispatch(self, idle: list[Worker], now: float) -> float:
        """Gives the time at which a batch that is being held back is due."""
        usual_s, delay_s = self.usual.seconds(), self._settings.max_batch_delay_ms / 1000
        stuck_before = now - min(max(2 * usual_s, _LEAST_PATIENCE_S), _MOST_PATIENCE_S)
        moving = []
        for worker in self._fleet.workers:
            if worker.state is not WorkerState.BUSY:
                continue
            if worker.concurrency:
                if self._takes_more(worker, stuck_before, now):
                    moving.append(worker)
                continue
            is_stuck = self.is_paused or self._is_stuck(worker, stuck_before)
            if len(worker.requests) > 1 and (is_stuck or len(idle) > len(self.queue)):
                # A worker that is slow to read its batch keeps it, or it could go round for ever.
                is_at_work = self.has_begun(next(iter(worker.requests)))
                self.take_back(worker, keep=1 if is_at_work else worker.batch_size)
            if not is_stuck:
                moving.append(worker)
        if self.is_paused or not self.queue:
            return inf
        if self._sessions.open:  # A new session goes where it will hold the fewest others up.
            idle.sort(key=lambda worker: len(worker.sessions))
        for index, worker in enumerate(idle):
            if delay_s and now < (due_at := self._batch_due_at(worker, delay_s)):
                return due_at
            self._send(worker, worker.width, len(idle) - index, usual_s, now)
            if worker.requests:
                moving.append(worker)
        batches_ahead = int(_MOST_AHEAD_S / usual_s) if usual_s else 0
        moving.sort(key=lambda worker: len(worker.requests))
        for index, worker in enumerate(moving):
            if worker.concurrency:
                self._send(worker, worker.concurrency, len(moving) - index, usual_s, now)
            elif self.queue and not (delay_s and now < self._batch_due_at(worker, delay_s)):
                size = worker.batch_size
                ahead = min(batches_ahead * size, max(size, _MOST_AHEAD))
                self._send(worker, size + ahead, len(moving) - index, usual_s, now)
        return inf

    def _takes_more(self, worker: Worker, stuck_before: float, now: float) -> bool:
        """Of a worker that runs requests side by side. It is stuck if its loop is blocked."""
        is_closed = bool(worker.fault or worker.needs_rest)
        if not self._inboxes.has_unread(worker):
            worker.progressed_at = now
        elif worker.progressed_at < stuck_before and (is_closed or self._fleet.capacity > 1):
            self.take_back(worker, keep=1)
            return False
        return not is_closed

    def _is_stuck(self, worker: Worker, before: float) -> bool:
        """A batch is left to fill where there is no other worker to take its requests."""
        if worker.progressed_at >= before or (worker.batch_size > 1 and self._fleet.capacity == 1):
            return False
        return not any(self.has_begun(r) and (r.started_at or 0) >= before for r in worker.requests)

    def _batch_due_at(self, worker: Worker, delay_s: float) -> float:
        if not 0 < len(self.queue) < worker.batch_size or self.queue[0].is_suspect:
            return -inf
        return min(each.arrived_at + min(delay_s, each.deadline_s / 2) for each in self.queue)

    def _send(self, worker: Worker, capacity: int, takers: int, usual_s: float, now: float) -> None:
        """Give the worker its share of the queue."""
        held, queue, settings = worker.requests, self.queue, self._settings
        if settings.max_requests:
            capacity = min(capacity, settings.max_requests - worker.usage.requests)
        capacity, sent = min(capacity, len(held) + ceil(len(queue) / takers)), []
        passed = 0  # Calls whose sessions are in use, or on another worker.
        while passed < len(queue) and len(held) < capacity:
            request, failure = queue[passed], None
            if request.session and not self._sessions.may_go_to(request.session, worker):
                passed += 1
                continue
            if not _may_join(request, worker):
                break
            del queue[passed]
            if now >= request.deadline_at:
                failure = request.timeout()
            elif (
                queue
                and now - request.queued_at > _NOTABLE_WAIT_S
                and settings.overload == "refuse"
            ):
                turn_at = now + len(held) // worker.width * usual_s
                failure = refusal_at_its_turn(request, self.usual.needed_s(request), turn_at)
            if failure:
                request.is_awaited = False
                self._actions.append(act.Fail(request, failure))
                self._sessions.unanswered(request, has_begun=False)
                passed = 0  # Other calls of its session may have left the queue with it.
            else:
                held[request], request.worker = None, worker
                sent.append(request)
                if request.session:
                    self._sessions.sent(request, request.session, worker)
        if sent:
            if worker.state is WorkerState.IDLE:
                self._fleet.enter(worker, WorkerState.BUSY)
                worker.progressed_at = now
            self._actions.append(act.Send(worker, sent))
            if worker.concurrency and worker.usage.requests + len(held) == settings.max_requests:
                self._fleet.retire_when_empty(worker, _SERVED_ITS_SHARE)


def _may_join(request: Request, worker: Worker) -> bool:
    held = worker.requests
    if not held:
        return True
    if request.is_suspect or next(iter(held)).is_suspect:
        return False
    # A large body would be costly to send twice, and a session's call may have nowhere else to go.
    is_light = request.body_bytes <= wire.SMALL_BYTES and not request.session
    return is_light or len(held) < worker.width
