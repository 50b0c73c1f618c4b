"""Judging undisturbed calls: their latency, their memory and their replies' size. No I/O."""

from collections.abc import Iterator
from dataclasses import asdict
from math import ceil

from stoker.common import MB, to_ms
from stoker.tools.check._findings import Finding, Terms, Verdict, duration, size
from stoker.tools.check._growth import Growth, find_count_growth, find_growth
from stoker.tools.check._record import Holder, Record, Sample
from stoker_aws import ASYNC, SERVERLESS

_GO_FASTER = "Speed the model up, or deploy and check it with --mode async."
_REMEDY_BY_ERROR = {
    "bad_input": "Give a sample that the model accepts, and its --content-type.",
    "unsupported_media_type": "Give the sample's --content-type.",
    "not_acceptable": "Give an --accept that the model can write.",
    "payload_too_large": "Send less, or deploy and check with --mode async.",
    "deadline_exceeded": _GO_FASTER,
    "out_of_memory": "Shrink or tile the input, or use an instance with more memory.",
}
_END_THEM = "Join them before the call returns, or keep one pool for all calls."
_RESOURCES = {
    "descriptors": ("Open descriptors", "Close each file and socket, as `with` does."),
    "threads": ("Threads and child processes", _END_THEM),
    "native_threads": ("Native threads", _END_THEM),
    "temporary_files": ("Temporary files", "Remove each in `finally`, or use TemporaryDirectory."),
    "stray_files": ("Files left on the disk", "Remove each when its request ends."),
    "shared_files": ("Files in a shared folder", "If they are the handler's, remove each."),
}
_SLOW_FIRST_CALL_S = 1.0
_SERVERLESS_MEMORY_MB = 6144
_NEARLY_FULL = 0.9
# AWS's guide gives 25 MB for a real-time reply, but its API reference still gives this.
_CERTAIN_REPLY_BYTES = 6 * MB
_CONVINCING_REQUESTS = 20
_HOLDERS_SHOWN = 3


def latency(record: Record, terms: Terms) -> Iterator[Finding]:
    if not record.calls:
        return
    if record.calls[-1].error:
        yield _failed_call(record)
        return
    first, usual_s = record.calls[0], record.usual_call_s
    longest_s = max(call.longest_wait_s for call in record.calls)
    limit_s = min(terms.settings.deadline_s, terms.limits.call_s)
    longest = "longest wait for a chunk" if first.is_stream else "slowest"
    summary = (
        f"Median {duration(usual_s)} and {longest} {duration(longest_s)}, in "
        f"{len(record.calls)} calls; the deadline is {limit_s:g} s."
    )
    figures = {
        "calls": len(record.calls),
        "median_ms": to_ms(usual_s),
        "first_ms": to_ms(first.duration_s),
        "longest_wait_ms": to_ms(longest_s),
        "deadline_s": limit_s,
    }
    if longest_s <= limit_s / 2:
        yield Finding(Verdict.OK, summary, figures=figures)
    else:
        verdict = Verdict.PROBLEM if longest_s > limit_s else Verdict.WARNING
        wanted_s = min(ceil(3 * longest_s), terms.limits.call_s - 2)
        settings = {"deadline_s": wanted_s} if wanted_s > limit_s else {}
        remedy = "Raise deadline_s." if settings else _GO_FASTER
        summary += " A larger input, or one call ahead in the queue, would miss it."
        yield Finding(verdict, summary, remedy, settings, figures)
    later_s = record.usual_s(first.sample)
    if first.duration_s > max(3 * later_s, later_s + _SLOW_FIRST_CALL_S):
        summary = f"A worker's first call took {duration(first.duration_s)}."
        yield Finding(Verdict.WARNING, summary, "Put a sample in the model's warmup/ folder.")
    if record.false_starts and len({each["stage"] for each in record.logged("preloaded")}) == 1:
        summary = f"The first call failed. {record.false_starts[0].message}"
        yield Finding(Verdict.PROBLEM, summary, "Run `stoker serve`, and read `worker_died`.")


def peak_memory(record: Record, terms: Terms) -> Iterator[Finding]:
    # A worker that is recycled after every request leaves its figures only in the log.
    levels = [asdict(reading) for reading in record.readings]
    levels += [event["memory"] for event in record.logged("worker_recycled") if "memory" in event]
    if not levels:
        return
    host_mb, cuda_mb = (
        max(level.get(name, 0) for level in levels) for name in ("host_peak_mb", "cuda_peak_mb")
    )
    summary = f"A worker peaks at {size(host_mb * MB)} of RAM"
    figures = {"host_peak_mb": host_mb}
    if record.gpus:
        total = f" of {size(record.gpu_total_mb * MB)}" if record.gpu_total_mb else ""
        summary += f", and {size(cuda_mb * MB)}{total} on the GPU"
        figures |= {"cuda_peak_mb": cuda_mb, "gpu_total_mb": record.gpu_total_mb}
    if terms.mode == SERVERLESS and host_mb > _SERVERLESS_MEMORY_MB:
        summary += f"; a serverless endpoint has {_SERVERLESS_MEMORY_MB} MB at most."
        yield Finding(Verdict.PROBLEM, summary, "Deploy in another --mode.", figures=figures)
    elif record.gpu_total_mb and cuda_mb > _NEARLY_FULL * record.gpu_total_mb:
        remedy = "A larger input would not fit. Refuse or tile it, or use a larger GPU."
        yield Finding(Verdict.WARNING, f"{summary}.", remedy, figures=figures)
    else:
        yield Finding(Verdict.OK, f"{summary}.", figures=figures)


def growth(record: Record, terms: Terms) -> Iterator[Finding]:
    found = find_growth(record)
    if found and found.is_leak:
        yield _leak(found, record, terms)
    elif found:
        summary = (
            f"No leak in {found.requests} calls. One of under "
            f"{size(found.least_visible_mb * MB)} a request would not show."
        )
        figures = {"growth_per_request_mb": round(found.per_request_mb, 4)}
        yield Finding(Verdict.OK, summary, figures=figures)
    elif record.opens_sessions:
        summary = "Each call keeps a session, which would hide a leak."
        yield Finding(Verdict.SKIPPED, summary, "Check again with a sample that opens none.")
    elif record.calls and not record.calls[-1].error:
        remedy = None if record.logged("worker_recycled") else "Raise --budget-s."
        yield Finding(Verdict.SKIPPED, "No worker served enough calls to tell.", remedy)


def resources(record: Record, terms: Terms) -> Iterator[Finding]:
    if (grown := find_count_growth(record)) is None:
        return
    if "threads" in grown:
        grown.pop("native_threads", None)
    leaks = {name: count for name, count in grown.items() if name in _RESOURCES}
    if not leaks:
        yield Finding(Verdict.OK, "No file, descriptor or thread is left behind.")
    for name, count in leaks.items():
        what, remedy = _RESOURCES[name]
        summary, verdict = f"{what} grow by {count:.2g} with each request.", Verdict.PROBLEM
        if example := record.stray_examples.get(name):
            summary += f" One is {example}."
        if name == "shared_files":
            summary, verdict = f"{summary} They may be another program's.", Verdict.WARNING
        yield Finding(verdict, summary, remedy, figures={"resource": name, "per_request": count})


def reply_size(record: Record, terms: Terms) -> Iterator[Finding]:
    if not (sizes := [call.reply_bytes for call in record.calls if not call.error]):
        return
    reply_bytes, limit_mb = max(sizes), terms.limits.payload_mb
    summary = f"{size(reply_bytes)}; SageMaker allows {limit_mb:,} MB."
    figures = {"reply_bytes": reply_bytes, "limit_mb": limit_mb}
    remedy = "Send less, or in a denser format such as PNG or NPY."
    remedy += "" if terms.mode == ASYNC else " Or deploy and check with --mode async."
    if reply_bytes > limit_mb * MB:
        yield Finding(Verdict.PROBLEM, summary, remedy, figures=figures)
    elif reply_bytes > _CERTAIN_REPLY_BYTES and terms.mode != ASYNC:
        summary += " AWS's API reference, unlike its guide, says 6 MB."
        yield Finding(Verdict.WARNING, summary, remedy, figures=figures)
    else:
        yield Finding(Verdict.OK, summary, figures=figures)


def _failed_call(record: Record) -> Finding:
    call = record.calls[-1]
    event = (record.logged("request_failed") or [{}])[-1]
    message = event.get("message", call.message) if call.error == "broken_reply" else call.message
    summary = f"Call {len(record.calls)} failed with {call.error}: {message}"
    summary += "" if call.sample == Sample.name else f" It was of {call.sample}."
    summary += f" It was at {event['where']}." if "where" in event else ""
    remedy = _REMEDY_BY_ERROR.get(
        str(event.get("code", call.error)), "Mend the handler. --json gives the traceback, if any."
    )
    figures = {"code": call.error, "traceback": event.get("traceback") or event.get("stack")}
    return Finding(Verdict.PROBLEM, summary, remedy, figures=figures)


def _leak(found: Growth, record: Record, terms: Terms) -> Finding:
    holders = _to_blame(record.holders, found.per_request_mb * MB)
    summary = f"Each request leaks {size(found.per_request_mb * MB)} of {found.kind} memory."
    if holders:
        summary += f" It is held by {'; and by '.join(map(_describe, holders))}."
        remedy = "Stop keeping it, or limit the size of that list or cache."
        if any(holder.keeps_graph for holder in holders):
            remedy = "Predict under torch.inference_mode(), and keep only what you must."
    elif record.trace_failure:
        summary += f" The search for what holds it failed: {record.trace_failure}."
        remedy = "Look for a list, cache or session that keeps request data."
    else:
        summary += " No global or attribute holds it."
        remedy = (
            "Suspect memory or handles that a native library keeps, or a thread that never ends."
        )
    settings = {}
    is_contained = terms.settings.max_growth_mb or terms.settings.max_requests
    limit_mb = ceil(max(256, 4 * found.per_request_mb))
    between_recycles_s = limit_mb / max(found.per_request_mb, 1e-6) * record.usual_call_s
    recovery_s = (record.kill and record.kill.recovery_s) or 0.0
    if not is_contained and recovery_s <= max(1.0, between_recycles_s / 10):
        remedy += " Until then, max_growth_mb has the worker replaced in good time."
        settings = {"max_growth_mb": limit_mb}
    is_certain = bool(holders) or found.requests >= _CONVINCING_REQUESTS
    if not is_certain:
        summary += f" That is from only {found.requests} calls; raise --budget-s to be sure."
    figures = {
        "growth_per_request_mb": round(found.per_request_mb, 4),
        "memory": found.kind.lower(),
        "holders": [{"name": holder.name, "line": holder.line} for holder in holders],
    }
    verdict = Verdict.PROBLEM if is_certain and not is_contained else Verdict.WARNING
    return Finding(verdict, summary, remedy, settings, figures)


def _to_blame(holders: list[Holder], leak_bytes: float) -> list[Holder]:
    """Those that explain a fair part of the leak, or else those that collect opaque objects."""
    heavy = [each for each in holders if each.bytes_per_request >= leak_bytes / 10]
    suspects = heavy or [
        each for each in holders if each.is_users and each.objects_per_request >= 1
    ]
    return sorted(suspects, key=lambda each: -each.bytes_per_request)[:_HOLDERS_SHOWN]


def _describe(holder: Holder) -> str:
    text = f"`{holder.name}`" + (f", which grows at {holder.line}" if holder.line else "")
    return text + (", and keeps autograd graphs" if holder.keeps_graph else "")
