"""From a record to the findings: a topic's judge yields none if the drill did not get that far."""

from collections.abc import Callable, Iterator

from stoker.tools.check import _judge_answers as answers
from stoker.tools.check import _judge_calls as calls
from stoker.tools.check import _judge_faults as faults
from stoker.tools.check import _judge_start as start
from stoker.tools.check._findings import Finding, Terms, Verdict, duration
from stoker.tools.check._record import Record

_JUDGES: dict[str, Callable[[Record, Terms], Iterator[Finding]]] = {
    "layout": start.layout,
    "load": start.load,
    "pre-fork": start.pre_fork,
    "latency": calls.latency,
    "peak memory": calls.peak_memory,
    "growth": calls.growth,
    "resources": calls.resources,
    "order": answers.order,
    "cancellation": faults.cancellation,
    "next answer": faults.next_answer,
    "recovery": faults.recovery,
    "reply size": calls.reply_size,
}
_NOT_REACHED = Finding(Verdict.SKIPPED, "Not reached.")


def judge(record: Record, terms: Terms) -> list[tuple[str, Finding]]:
    """Each topic, with each of its findings."""
    findings = [
        (topic, finding)
        for topic, judge_topic in _JUDGES.items()
        for finding in list(judge_topic(record, terms)) or [_NOT_REACHED]
    ]
    findings += [("sessions", finding) for finding in faults.sessions(record)]
    findings += [("against", finding) for finding in answers.against(record)]
    if record.unfinished:
        summary = f"There was no time for: {', '.join(record.unfinished)}."
        remedy = f"Raise --budget-s. Calls take about {duration(record.usual_call_s)}."
        # A pass must not vouch for a comparison that was asked for and not made.
        is_uncompared = record.against and len(record.contrasts) < record.samples
        verdict = Verdict.PROBLEM if is_uncompared else Verdict.WARNING
        findings.append(("budget", Finding(verdict, summary, remedy)))
    if record.breakdown:
        summary = f"The server stopped serving during the check: {record.breakdown}"
        remedy = "Run `stoker serve` with this model and read its log."
        findings.append(("server", Finding(Verdict.PROBLEM, summary, remedy)))
    return findings


def recommended_settings(findings: list[tuple[str, Finding]]) -> dict[str, object]:
    return {name: value for _, finding in findings for name, value in finding.settings.items()}
