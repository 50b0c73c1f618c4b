"""Stopping work that has no caller: it runs on, is interrupted, and at last killed. No I/O."""

from collections.abc import Callable
from math import inf

from stoker.common import Failure, ModelSettings
from stoker.ipc import wire
from stoker.pool.policy import _actions as act
from stoker.pool.policy._dispatch import Dispatcher
from stoker.pool.policy._fleet import Fleet
from stoker.pool.policy._grace import Grace, replacement_s
from stoker.pool.policy._state import Inboxes, Request, Stop, Worker, WorkerState

_UNWINDING_S = 0.5  # From an interruption to a kill.
_BUSY, _INTERRUPTED = WorkerState.BUSY, WorkerState.INTERRUPTED
_RAN_ON = (
    "A request ran on after its caller had left or its deadline had passed, so its worker is "
    "replaced. To keep the worker, have the handler return once `context.cancelled` is true."
)
_REPLACED = "A request was cancelled, and on_cancel is replace."


class Stopper:
    def __init__(
        self,
        settings: ModelSettings,
        fleet: Fleet,
        dispatcher: Dispatcher,
        inboxes: Inboxes,
        actions: list[act.Action],
        kill: Callable[[Worker, Failure], None],
    ) -> None:
        self._settings, self._fleet, self._dispatcher = settings, fleet, dispatcher
        self._inboxes, self._actions, self._kill = inboxes, actions, kill
        self.grace = Grace(settings.deadline_s)

    def stop_unwanted(self, worker: Worker, now: float, is_tick: bool) -> float:
        """Gives the time at which it must be called again, if that is before the next tick."""
        worker.has_lost_a_caller = not all(each.is_awaited for each in worker.requests)
        if worker.state not in (_BUSY, _INTERRUPTED):
            return inf
        if worker.concurrency:
            self._stop_one_by_one(worker, now, is_tick)
            return inf
        return self._stop_batch(worker, now, is_tick)

    def _stop_batch(self, worker: Worker, now: float, is_tick: bool) -> float:
        requests, on_cancel = worker.requests, self._settings.on_cancel
        # A frozen worker begins nothing, so its first request stands for its work.
        running = [each for each in requests if self._dispatcher.has_begun(each)] or [*requests][:1]
        if any(each.is_awaited for each in running):
            if worker.state is _INTERRUPTED:  # A latecomer has joined the batch.
                self._fleet.enter(worker, _BUSY)
            return inf
        if worker.state is _BUSY:
            worker.insist_at = max(self._insist_at(each, now) for each in running)
            waits_s = {
                "interrupt": self.grace.seconds(worker, now),
                "finish": worker.insist_at - now,
            }
            worker.interrupt_at = now + max(0.0, waits_s.get(on_cancel, 0.0))
            # Where there was no grace period, a native call gets as long to return.
            unwinding_s = _UNWINDING_S if on_cancel == "interrupt" else replacement_s(worker)
            self._fleet.enter(worker, _INTERRUPTED, worker.interrupt_at - now + unwinding_s)
            self._dispatcher.take_back(worker, keep=1)
        elif not is_tick:
            return inf
        insists = on_cancel != "interrupt" or now >= worker.insist_at
        if now < worker.interrupt_at:
            return worker.interrupt_at
        if not insists and self._inboxes.must_finish(worker):  # One file may follow another.
            worker.interrupt_at = min(now + _UNWINDING_S, worker.insist_at)
            worker.limit_at = worker.interrupt_at + _UNWINDING_S
        else:
            self._interrupt_or_kill(worker, now, insists)
        return inf

    def _stop_one_by_one(self, worker: Worker, now: float, is_tick: bool) -> None:
        """A task is cancelled alone. Anything else costs the worker, once its others have ended."""
        unwanted = [each for each in worker.requests if not each.is_awaited]
        overdue = [each for each in unwanted if self._is_overdue(worker, each, now)]
        if overdue and not worker.fault:
            self.grace.note_interruption(worker, now)
            self._fleet.retire_when_empty(worker, wire.Fault(wire.INTERRUPTED, _RAN_ON))
        if overdue and len(overdue) == len(worker.requests):
            if is_first := worker.state is _BUSY:
                self._fleet.enter(worker, _INTERRUPTED, _UNWINDING_S)
            if is_first or is_tick:
                self._interrupt_or_kill(worker, now, True)

    def _is_overdue(self, worker: Worker, request: Request, now: float) -> bool:
        on_cancel = self._settings.on_cancel
        if not (stop := request.stop):
            stop = Stop(self._insist_at(request, now), now + self.grace.seconds(worker, now), now)
            request.stop = stop
            if on_cancel != "finish":
                self._actions.append(act.Cancel(worker, request, on_cancel != "interrupt"))
            if on_cancel == "replace":
                self._fleet.retire_when_empty(worker, wire.Fault(wire.INTERRUPTED, _REPLACED))
        if self._inboxes.is_busy_for_a_caller(worker):  # Then it has had no chance to stop.
            stop.give_up_at += now - stop.looked_at
        stop.looked_at = now
        if now >= stop.insist_at:
            stop.insist_at, stop.give_up_at = inf, max(stop.give_up_at, now + _UNWINDING_S)
            self._actions.append(act.Cancel(worker, request, True))
        elif stop.insist_at < inf and stop.give_up_at <= now + _UNWINDING_S / 2:
            # Renewed early, so that there is time to stop once the protection has ended.
            is_protected = on_cancel == "interrupt" and self._inboxes.must_finish(worker)
            if is_protected or on_cancel == "finish":
                stop.give_up_at = now + _UNWINDING_S
            elif stop.give_up_at <= now:
                stop.insist_at = inf
        return now >= stop.give_up_at

    def _insist_at(self, request: Request, now: float) -> float:
        began_at = now if request.is_streaming else request.started_at or now
        return began_at + self._settings.deadline_s

    def _interrupt_or_kill(self, worker: Worker, now: float, insists: bool) -> None:
        if now < worker.limit_at:  # At each tick, since a bare `except` can swallow one.
            self._actions.append(act.Interrupt(worker, insists))
            return
        message = (
            f"The handler had not stopped {now - worker.since:.1f} s after its request was "
            "cancelled. It was in native code or in shield(), or it catches BaseException. Work "
            "in smaller steps, and let Cancelled pass."
        )
        self.grace.note_interruption(worker, now)
        self._kill(worker, Failure("worker_died", message))
