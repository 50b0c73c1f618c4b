"""Refusing a request that could not be answered by its deadline. No I/O."""

from stoker.common import Failure, ModelSettings
from stoker.pool.policy._fleet import Fleet
from stoker.pool.policy._state import ABLE_TO_SERVE, Request, WorkerState


def refusal_on_arrival(
    request: Request, queue_length: int, fleet: Fleet, settings: ModelSettings, now: float
) -> Failure | None:
    """Also notes on the request whether it may be refused later."""
    capacity, latency = max(1, fleet.capacity), fleet.latency
    running = [w for w in fleet.workers if w.job and w.state is WorkerState.BUSY]
    waiting = queue_length - (capacity - len(running))
    if waiting < 0:
        return None  # A worker is free for it, so no estimate can lock everybody out.
    if waiting >= settings.max_queue:
        return Failure("overloaded", f"The queue is full: max_queue is {settings.max_queue}.")
    request.may_be_refused = settings.overload == "refuse"
    limit_s = request.deadline_at - now
    if not request.may_be_refused or (running and latency.is_surely_within(limit_s, waiting)):
        return None
    if running:
        free_in_s = latency.usual_busy_s() - (now - min(worker.since for worker in running))
    elif any(worker.state in ABLE_TO_SERVE for worker in fleet.workers):
        return None
    else:
        free_in_s, waiting = fleet.next_ready_in_s(), queue_length
    if latency.expected_answer_s(free_in_s, waiting // fleet.batch_size // capacity) > limit_s:
        return _cannot_finish(request, fleet)
    return None


def refusal_at_its_turn(
    request: Request, fleet: Fleet, now: float, *, do_others_wait: bool
) -> Failure | None:
    """With nobody behind it, any chance of finishing is worth the worker's time."""
    latency, left_s = fleet.latency, request.deadline_at - now
    if not request.may_be_refused or latency.is_surely_within(left_s, 0):
        return None
    needed_s = latency.cautious_answer_s() if do_others_wait else latency.quickest_answer_s()
    return _cannot_finish(request, fleet) if needed_s > left_s else None


def _cannot_finish(request: Request, fleet: Fleet) -> Failure:
    hint = "Add workers or instances, or set overload to queue."
    if not any(worker.is_loaded for worker in fleet.workers):
        hint = "Every worker is being recycled or replaced. Find out why, or set spare_workers."
    return Failure(
        "overloaded",
        f"At the present load the request cannot finish in its {request.deadline_s:g} s.",
        {"hint": hint},
    )
