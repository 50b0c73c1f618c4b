"""Whether a worker may serve on, from what it reports after its work. No I/O."""

from collections.abc import Callable

from stoker.common import ModelSettings
from stoker.ipc import PreforkStage, wire
from stoker.pool.policy import _memory_budget, _recycling
from stoker.pool.policy._failing import FAILURES_THAT_RAISE_DOUBT
from stoker.pool.policy._fleet import KEEPS_FAILING, OUTDATED, Fleet
from stoker.pool.policy._sessions import Sessions
from stoker.pool.policy._state import Worker, WorkerState

_NEAR_LIMIT_FRACTION = 0.8
# Below this a pause is cheaper than holding two copies.
_WORTH_OVERLAPPING_S = 0.25


class Fitness:
    def __init__(
        self, settings: ModelSettings, clock: Callable[[], float], fleet: Fleet, sessions: Sessions
    ) -> None:
        self._settings, self._clock, self._fleet, self._sessions = settings, clock, fleet, sessions

    def worker_reported(
        self, worker: Worker, memory: wire.Memory, fault: wire.Fault | None
    ) -> None:
        """After a batch or a check."""
        if memory.cuda_reserved_bytes and not fault:  # A report with a fault may be an old one.
            _memory_budget.account_for_gpu(worker, memory, self._clock())
        worker.usage.record(memory, worker.has_succeeded, is_stale=fault is not None)
        if memory.ran_out:
            self._fleet.hurry(self._fleet.lingering)
        if fault and fault.reason == wire.MIXED_DEVICES:
            self._fleet.distrust_deferred_loads(fault.message)
        elif fault and worker.check != "sample":
            self._fleet.blame(worker, fault.message, had_work=not worker.check)
        elif worker.check == "sample":
            worker.failures = 0
        self._fleet.count_batch(worker)
        if fault:
            self._fleet.recycle(worker, fault.reason, fault.message, fault.traceback)
        else:
            self.worker_rested(worker)

    def busy_worker_reported(
        self, worker: Worker, memory: wire.Memory, fault: wire.Fault | None
    ) -> None:
        """One that runs requests side by side may never be idle, so it is told when to rest."""
        self._fleet.count_batch(worker)
        usage = worker.usage
        if fault:
            self._fleet.retire_when_empty(worker, fault)
        is_full = usage.may_be_at_a_limit(memory, self._settings)
        worker.needs_rest = (
            (is_full and not self._sessions.free_memory(worker))
            or worker.is_outdated
            or worker.is_condemned
            or (worker.failures >= FAILURES_THAT_RAISE_DOUBT and not worker.is_doubted)
            or (self._clock() >= worker.check_at and not worker.has_succeeded_since_check)
        )

    def worker_rested(self, worker: Worker) -> None:
        """The worker has nothing to do. Let it take more, unless it is failing or at a limit."""
        if fault := worker.fault:
            self._fleet.recycle(worker, fault.reason, fault.message, fault.traceback)
            return
        if worker.is_outdated:
            self._fleet.recycle(worker, wire.MIXED_DEVICES, OUTDATED)
            return
        if worker.needs_rest:
            worker.needs_rest = False
            self._fleet.order_check(worker, "clean_up")
            return
        if worker.usage.memory.crowded_out_by_bytes:
            self._fleet.standbys.make_room(worker.group)
        is_in_doubt = worker.is_condemned or worker.failures >= FAILURES_THAT_RAISE_DOUBT
        if is_in_doubt and self._doubt(worker):
            return
        usage = worker.usage
        fraction, reason = usage.reading(self._settings)
        if worker.sessions and self._makes_room(worker):
            return
        is_certain = usage.memory.is_clean or not reason.endswith("growth")
        is_near = fraction >= _NEAR_LIMIT_FRACTION and worker.start_s >= _WORTH_OVERLAPPING_S
        usage.is_near_limit = is_near and (is_certain or usage.is_near_limit)
        if fraction >= 1 and is_certain:
            self._fleet.recycle(worker, reason, _recycling.MESSAGES[reason])
        elif fraction >= 1 or is_near != usage.is_near_limit:  # It may be only garbage and cache.
            self._fleet.order_check(worker, "clean_up")
        else:
            self._fleet.enter(worker, WorkerState.IDLE)
            self._fleet.has_changed |= usage.is_near_limit or worker.is_doubted

    def _makes_room(self, worker: Worker) -> bool:
        """What sessions hold is no leak. They leave memory before the worker is blamed for it."""
        if worker.usage.memory_fraction(self._settings) < _NEAR_LIMIT_FRACTION:
            return False
        if worker.usage.memory.is_clean and not self._sessions.free_memory(worker):
            return False
        self._fleet.order_check(worker, "clean_up")
        worker.limit_at += self._settings.deadline_s  # For the saving.
        return True

    def _doubt(self, worker: Worker) -> bool:
        """Test or replace a worker that keeps failing. False if it is to serve on for now."""
        if worker.is_warm:
            self._fleet.order_check(worker, "sample")
            return True
        if worker.is_doubted or not (
            worker.is_condemned
            or self._fleet.failures.may_replace(worker, self._fleet.capacity, self._clock())
        ):
            return False
        is_model_safe = (
            self._fleet.template.is_ready and self._fleet.template.stage is PreforkStage.MODEL
        )
        is_model_safe |= any(each.is_loaded for each in self._fleet.workers if each is not worker)
        fits_twice = self._fleet.may_overlap and worker.usage.fits_a_copy(self._settings)
        # It may have the only copy of a model that can no longer be loaded.
        worker.is_doubted = fits_twice and not is_model_safe
        if not worker.is_doubted:
            self._fleet.recycle(worker, "keeps_failing", KEEPS_FAILING)
        return not worker.is_doubted
