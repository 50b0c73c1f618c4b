"""Judging what a cancelled call and a killed worker do to a model. No I/O."""

from collections.abc import Iterator
from math import inf

from stoker._logs import Event
from stoker.common import to_ms
from stoker.tools.check._findings import Finding, Terms, Verdict, duration
from stoker.tools.check._record import Cancellation, Record

_MAKE_INTERRUPTIBLE = "Work in smaller steps, and do not catch BaseException."
_POLL = "Poll `context.cancelled`, and return when it is true."
_WORTH_STOPPING_S = 0.25
_LEAST_GRACE_S = 0.5
_SLOW_RECOVERY_S = 5.0


def cancellation(record: Record, terms: Terms) -> Iterator[Finding]:
    if record.cancellations == [] and not record.breakdown:
        yield Finding(Verdict.SKIPPED, "Every call ended before it could be cancelled.")
    if not record.cancellations:
        return
    slowest_s = max(each.freed_s for each in record.cancellations)
    count = len(record.cancellations)
    summary = f"The worker was free within {duration(slowest_s)}; calls cancelled: {count}."
    figures = {"cancelled": count, "freed_ms": to_ms(slowest_s)}
    # By default a call may run on for as long as its worker's replacement would take.
    grace_s = max(_LEAST_GRACE_S, (record.kill and record.kill.recovery_s) or 0)
    allowed_s = {"interrupt": 2 * grace_s, "finish": inf}.get(terms.settings.on_cancel, 0)
    if lost := _consequences(record, "worker_killed") or _consequences(record, "worker_died"):
        where = f" It was at {lost[0]['where']}." if "where" in lost[0] else ""
        summary = (
            f"A cancelled call did not stop, so its worker could save nothing, and the next call "
            f"had to wait {duration(slowest_s)}. {lost[0]['message']}{where}"
        )
        yield Finding(Verdict.WARNING, summary, _MAKE_INTERRUPTIBLE, figures=figures)
    elif unsafe := _consequences(record, "worker_recycled", reason="unsafe_to_keep"):
        summary += f" {unsafe[0]['message']} So its worker was replaced."
        yield Finding(Verdict.OK, summary, figures=figures)
    elif _consequences(record, "worker_recycled", reason="on_cancel"):
        summary += " A worker that was interrupted was replaced."
        if slowest_s > _SLOW_RECOVERY_S:
            yield Finding(Verdict.WARNING, summary, _POLL, figures=figures)
        else:
            yield Finding(Verdict.OK, summary, figures=figures)
    elif slowest_s > allowed_s and _runs_on(record.cancellations, record.usual_call_s):
        summary += " Each ran on to its end, however early it was cancelled."
        yield Finding(Verdict.WARNING, summary, _POLL, figures=figures)
    else:
        yield Finding(Verdict.OK, summary, figures=figures)


def next_answer(record: Record, terms: Terms) -> Iterator[Finding]:
    if record.cancellations == [] and not record.breakdown:
        yield Finding(Verdict.SKIPPED, "No call was cancelled.")
    if not record.cancellations:
        return
    if harmful := next((each for each in record.cancellations if each.change), None):
        where = f" at {harmful.where}" if harmful.where else ""
        summary = f"After a call was cancelled{where}, the next answer changed: {harmful.change}"
        # What a new worker does not cure lies outside the process, as in a file.
        on_cancel = "interrupt" if terms.settings.on_cancel == "keep" else "finish"
        remedy = f"Undo half-made changes in `finally`. Until then, set on_cancel={on_cancel}."
        figures = {"where": harmful.where}
        summary = summary.removesuffix(".") + "."
        yield Finding(Verdict.PROBLEM, summary, remedy, {"on_cancel": on_cancel}, figures)
    elif record.can_compare:
        yield Finding(Verdict.OK, "The same after each cancellation.")
    else:
        summary = "Calls still succeed, but no part of the answer repeats, so none was compared."
        yield Finding(Verdict.SKIPPED, summary, "Give a sample that fixes the seed.")


def recovery(record: Record, terms: Terms) -> Iterator[Finding]:
    if not (kill := record.kill):
        return
    if kill.recovery_s is None or kill.failure:
        summary = f"After a worker was killed, nothing served in its place. {kill.failure}"
        remedy = "Make loading repeatable: it must not trip on a file or lock that it left before."
        yield Finding(Verdict.PROBLEM, summary, remedy)
        return
    summary = f"A killed worker was replaced in {duration(kill.recovery_s)}."
    figures = {"recovery_ms": to_ms(kill.recovery_s)}
    is_late = kill.recovery_s + record.calls[0].longest_wait_s > terms.settings.deadline_s
    if is_late or kill.recovery_s > _SLOW_RECOVERY_S:
        summary += " Calls that wait for it would miss their deadline." if is_late else ""
        remedy = (
            "Follow the advice on the pre-fork stage, so that a new worker has less to load. "
            "Or, if two copies of the model fit, set spare_workers=1."
        )
        verdict = Verdict.PROBLEM if is_late else Verdict.WARNING
        peak_mb = max((each.cuda_peak_mb for each in record.readings), default=0)
        settings = {} if 2 * peak_mb > record.gpu_total_mb > 0 else {"spare_workers": 1}
        yield Finding(verdict, summary, remedy, settings, figures)
    else:
        yield Finding(Verdict.OK, summary, figures=figures)
    if kill.change:
        summary = f"The new worker answers differently: {kill.change}."
        remedy = "Unless that is meant, look for weights that are initialised but never loaded."
        yield Finding(Verdict.WARNING, summary, remedy)


def _consequences(record: Record, name: str, **fields: object) -> list[Event]:
    workers = {each.worker for each in record.cancellations or ()}
    if name == "worker_died":
        workers -= record.killed_workers
    return [event for event in record.logged(name, **fields) if event.get("worker") in workers]


def _runs_on(cancellations: list[Cancellation], call_s: float) -> bool:
    """Whether leaving early gained nothing over leaving late. A fixed cost cancels out."""
    early, late = (pick(cancellations, key=lambda each: each.after_s) for pick in (min, max))
    gap_s = late.after_s - early.after_s
    took_the_rest = all(each.freed_s > 0.7 * (call_s - each.after_s) for each in cancellations)
    gained_nothing = early.freed_s - late.freed_s > 0.7 * gap_s
    return gap_s > _WORTH_STOPPING_S and took_the_rest and gained_nothing


def sessions(record: Record) -> Iterator[Finding]:
    if not (survival := record.survival):
        return
    if survival.failure:
        remedy = "Keep in context.session only what torch.save can write, and nothing elsewhere."
        yield Finding(Verdict.PROBLEM, survival.failure, remedy)
    elif survival.change:
        summary = f"A session answers differently in a new worker: {survival.change}."
        yield Finding(Verdict.PROBLEM, summary, "Keep all of its state in context.session.")
    elif survival.was_used:
        yield Finding(Verdict.OK, "A session gives the same answer in a new worker.")
    else:
        summary = "A session is saved. --session-sample would show whether it answers the same."
        yield Finding(Verdict.OK, summary)
