"""Judging a model's start: its layout, its load time and its pre-fork stage. No I/O."""

import re
from collections.abc import Iterator
from math import ceil
from typing import Any

from stoker.common import Settings, is_our_file
from stoker.tools.check._findings import Finding, Terms, Verdict, duration
from stoker.tools.check._record import Comparison, Record
from stoker_aws import SERVERLESS

_REMEDY_BY_DOUBT = {
    "requirements_ignored": "Move it to code/requirements.txt.",
    "config_ignored": "Remove them, or see docs/reference/compatibility.md.",
    "torch_replaced": "Leave torch out of requirements.txt, or build it into the image.",
    "setting_doubtful": "Correct or remove the variable.",
    "handler_output": "Say which you mean, so that Stoker need not guess.",
}
_LONGEST_START_WINDOW_S = 3600
_SLOW_WORKER_START_S = 2.0
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)', re.MULTILINE)
_LIBRARY = re.compile(r"^<|/lib(64)?/python\d")


def layout(record: Record, terms: Terms) -> Iterator[Finding]:
    if message := _lost_handler(record):
        remedy = "Put the script at code/inference.py, at the top of the folder or archive."
        yield Finding(Verdict.PROBLEM, message, remedy)
    if not record.layout:
        return
    dialects = [each["dialect"] for each in record.logged("preloaded") if "dialect" in each]
    dialect = dialects[-1] if dialects else None
    summary = f"{record.layout}, in the {dialect} dialect." if dialect else f"{record.layout}."
    for event in record.logged("model_unpacked"):
        name = event["archive"].rpartition("/")[2]
        summary += f" {name} unpacked in {duration(event['unpack_ms'] / 1000)}."
    yield Finding(Verdict.OK, summary, figures={"dialect": dialect})
    # A second template says it all again.
    doubts = {e["message"]: e["event"] for e in record.logged(*_REMEDY_BY_DOUBT, level="warning")}
    for message, name in doubts.items():
        yield Finding(Verdict.WARNING, message, _REMEDY_BY_DOUBT[name])


def load(record: Record, terms: Terms) -> Iterator[Finding]:
    if record.start_failure:
        if not _lost_handler(record):
            yield _failed_start(record)
        return
    load_s, window_s = record.load_s, terms.limits.start_s
    summary = f"Ready in {duration(load_s)}; SageMaker allows {window_s} s."
    figures = {"load_s": round(load_s, 3), "window_s": window_s}
    if load_s <= window_s / 2:
        yield Finding(Verdict.OK, summary, figures=figures)
        return
    remedy = "Put the weights in the model folder and the packages in the image."
    settings = {}
    can_wait = terms.mode != SERVERLESS
    is_provided_for = can_wait and terms.settings.load_timeout_s > Settings.load_timeout_s
    if can_wait and not is_provided_for:
        wanted_s = max(2 * load_s, Settings.load_timeout_s + 60)
        settings = {"load_timeout_s": min(60 * ceil(wanted_s / 60), _LONGEST_START_WINDOW_S)}
        remedy += " Or raise load_timeout_s, and the host's window, as `stoker deploy` then does."
    is_late = load_s > (_LONGEST_START_WINDOW_S if is_provided_for else window_s)
    yield Finding(
        Verdict.PROBLEM if is_late else Verdict.WARNING, summary, remedy, settings, figures
    )


def may_be_the_forks_fault(record: Record) -> bool:
    """The server drops a stage only when its forks die. They may instead raise, or hang."""
    stages = [event["stage"] for event in record.logged("preloaded")]
    errors = [call.error for call in record.calls]
    return errors in (["handler_error"], ["deadline_exceeded"]) and stages[-1:] != ["torch"]


def clears_the_handler(unforked: Record, terms: Terms) -> bool:
    """Whether its first call went too well for a slow model's luck to explain it."""
    return any(
        not call.error and call.longest_wait_s < terms.settings.deadline_s / 2
        for call in unforked.calls[:1]
    )


def pre_fork(record: Record, terms: Terms) -> Iterator[Finding]:
    if record.start_failure or not (events := record.logged("preloaded")):
        return
    if record.false_starts and record.calls and record.calls[-1].error == "worker_died":
        del events[1:]  # No stage did better, so the fork is not to blame.
    stage, reason, cause = (events[-1].get(name, "") for name in ("stage", "reason", "cause"))
    summary = (
        f"Stage `{stage}`, because {reason}."
        if reason
        else (f"Stage `{stage}`, the deepest: new workers start with the model loaded.")
    )
    figures = {"stage": stage, "reason": reason or None}
    # Going straight to the stage that works saves a load at each start.
    settings = {} if stage == "model" else {"preload": "off" if stage == "torch" else stage}
    remedy = "Create threads, connections and processes on first use, not while loading."
    if call := record.call_in_a_fork:
        summary = (
            "The handler does not survive a fork: its first call failed in one, and succeeded "
            f"with preload=off, as the other topics were measured. {call.message}"
        )
        yield Finding(Verdict.PROBLEM, summary, f"{remedy} Or set preload.", settings, figures)
    elif record.false_starts and events[0]["stage"] != stage:
        summary = (
            f"The handler does not survive a fork: {len(record.false_starts)} calls failed before "
            f"the server fell back to stage `{stage}`. {record.false_starts[0].message}"
        )
        remedy = "Set preload, or the first callers after every start will fail."
        yield Finding(Verdict.PROBLEM, summary, remedy, settings or {"preload": "imports"}, figures)
    elif record.comparison:
        yield _compared(record.comparison, summary, figures)
    elif cause in ("", "setting"):
        yield Finding(Verdict.OK, summary, figures=figures)
    elif cause != "gpu":
        if cause == "cuda_initialised":
            remedy = "Touch the GPU only in model_fn and later."
        summary += " Each new worker must load the rest."
        yield Finding(Verdict.WARNING, summary, remedy, settings, figures)
    else:
        start_s = record.logged("worker_ready")[0]["start_ms"] / 1000
        if start_s > _SLOW_WORKER_START_S:
            remedy = f"A worker takes {duration(start_s)} to start. Remove that cause if you can."
            if stage == "imports" and events[-1].get("dialect") != "torchserve":
                remedy += " Or read the weights in preload_fn."
            yield Finding(Verdict.WARNING, summary, remedy, settings, figures)
        else:
            yield Finding(Verdict.OK, summary, figures=figures)


def _compared(comparison: Comparison, summary: str, figures: dict[str, Any]) -> Finding:
    figures = figures | {"tensors": comparison.tensors, "differences": comparison.differences}
    if comparison.failure:
        summary += f" It could not be compared with an ordinary load: {comparison.failure}"
        remedy = "Compare a few answers with those of preload=weights."
        return Finding(Verdict.WARNING, summary, remedy, figures=figures)
    if differences := comparison.differences:
        summary = (
            "With its uploads deferred, the model is not the same as after an ordinary load: "
            f"{'; '.join(differences[:3])}{'; and more' * (len(differences) > 3)}."
        )
        remedy = "Set preload=weights, so that model_fn runs in each worker."
        return Finding(Verdict.PROBLEM, summary, remedy, {"preload": "weights"}, figures)
    summary += f" All {comparison.tensors} tensors and the answer are as after an ordinary load."
    return Finding(Verdict.OK, summary, figures=figures)


def _lost_handler(record: Record) -> str | None:
    failures = record.logged("start_failed", cause="handler_not_found")
    return failures[0]["message"] if failures else None


def _failed_start(record: Record) -> Finding:
    failures = record.logged("start_failed")
    event = failures[-1] if failures else {"message": str(record.start_failure)}
    frames = _FRAME.findall(event.get("traceback", ""))
    own = [each for each in frames if not (_LIBRARY.search(each[0]) or is_our_file(each[0]))]
    where = event.get("where") or (own and "{}:{} in {}".format(*own[-1]))
    summary = f"The model did not start. {event['message']}" + (f" ({where})" if where else "")
    remedy = "Mend that. `stoker serve` with this model shows the whole log."
    return Finding(Verdict.PROBLEM, summary, remedy, figures={"traceback": event.get("traceback")})
