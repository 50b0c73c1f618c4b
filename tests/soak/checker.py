"""Holds a soak's record against the promises in docs/explanation/architecture.md. No I/O.

It imports nothing of Stoker's and reads none of its opinions: only what callers received, what
was done to the server, the handler's journal and the process table.
"""

from collections import Counter, defaultdict
from math import inf
from statistics import median

# A busy machine can hold any process up for seconds. Benchmarks measure how prompt things are.
SLACK_S = 5.0
ORPHAN_SLACK_S = 15.0
LOAD_SLACK_S = 60.0
# The front holds a socket for each caller and six descriptors for each worker, and both vary.
DESCRIPTOR_SLACK = {"front": 24}
OTHER_DESCRIPTOR_SLACK = 2
MEMORY_SLACK_MB = 48
LEAST_SAMPLES = 12
WORKERS = 4

_CUT_OFF = {"deadline_exceeded", "overloaded"}
# What a fault may do to the call that carries it. Any other kind of call must succeed.
OWN_OUTCOMES = {
    "overdue call": _CUT_OFF | {"ok"},
    "hang holding the GIL": _CUT_OFF,
    "hang swallowing exceptions": _CUT_OFF,
    "crash": {"worker_died"},
    "exception": {"handler_error"},
    "disconnect": {"left"},
    "disconnect in a stream": {"left"},
    "stalled upload": {"request_timeout"},
    "stalled reader": {"closed", "ok"},
}
_SIGNAL_OUTCOMES = {"kill worker": "worker_died", "freeze worker": "deadline_exceeded"}
_FRONT_LOST = ("kill front", "freeze front", "kill arbiter")
_FRONT_HELD_UP = ("pause front", *_FRONT_LOST)
_SERVER_DOWN = ("kill arbiter", "unloadable model")
_TEMPLATE_LOST = ("kill template", "freeze template", *_FRONT_LOST, *_SERVER_DOWN)


def violations(record, promises=None):
    """For each promise, every way in which the record breaks it."""
    return {promise: list(_CHECKS[promise](record)) for promise in promises or _CHECKS}


def causes(record):
    """For each call that did not succeed, the fault that explains it, or else None."""
    # A batch that fails is run again in parts, so it is a call's last job that decides.
    jobs = {tag: job for job in record.jobs for tag in job.tags}
    hangs = {call.tag for call in record.calls if call.kind.startswith("hang")}
    found = {}
    for call in record.calls:
        own_outcomes = OWN_OUTCOMES.get(call.kind, {"ok"})
        if call.outcome not in own_outcomes:
            job = jobs.get(call.tag)
            has_hung = job and call.outcome == "deadline_exceeded" and hangs.intersection(job.tags)
            found[call.tag] = "its batch hung" if has_hung else _cause(call, job, record.faults)
            is_starved = call.outcome == "overloaded" or call.was_queued
            if not found[call.tag] and is_starved and _are_all_stuck(record, jobs, hangs, call):
                found[call.tag] = "every worker was hung or frozen"
        elif call.outcome != "ok":
            found[call.tag] = "its own fault"
    return found


def _are_all_stuck(record, jobs, hangs, starved):
    """A batch that hangs holds its worker until the last of its deadlines."""
    span = starved.ended_at - SLACK_S, starved.ended_at
    pids = {each.pid for each in _during(record.faults, *span) if each.kind == "freeze worker"}
    for call in record.calls:
        if call.sent_at < span[0] < call.ended_at and (job := jobs.get(call.tag)):
            pids |= {job.pid} if hangs.intersection(job.tags) else set()
    return len(pids) >= WORKERS


def _cause(call, job, faults):
    # Once a stream has begun, a closed connection is the only error that it can be given.
    is_broken_stream = call.outcome == "closed" and call.is_stream and call.answered_at is not None
    for fault in _during(faults, call.connected_at, call.ended_at):
        if fault.kind in _FRONT_LOST and call.outcome == "closed":
            return "the front or the arbiter was lost"
    for fault in _during(faults, call.sent_at - SLACK_S, call.ended_at):
        # A worker may be hit between taking a job and writing it in the journal.
        is_carrier = job.pid == fault.pid if job else not call.was_queued
        outcome = _SIGNAL_OUTCOMES.get(fault.kind)
        if outcome and is_carrier and (call.outcome == outcome or is_broken_stream):
            return "its worker was killed or frozen"
    for fault in _during(faults, call.sent_at, call.ended_at):
        if fault.kind in _SERVER_DOWN and call.outcome == "unavailable":
            return "no worker could load, or the arbiter was lost"
    for fault in _during(faults, call.sent_at - LOAD_SLACK_S, call.ended_at):
        if fault.kind in _TEMPLATE_LOST and call.outcome == "deadline_exceeded" and call.was_queued:
            return "its deadline passed while a new template loaded"
    for fault in _during(faults, call.sent_at - call.deadline_s / 2, call.ended_at):
        if fault.kind == "freeze template" and call.outcome == "overloaded":
            return "others had waited too long for a frozen template"
    return None


def _during(faults, start, end):
    return (fault for fault in faults if fault.at <= end and start <= fault.ended_at)


def _held_up_s(faults, start, end):
    """For how much of that time there was no front to answer."""
    overlapping = (each for each in _during(faults, start, end) if each.kind in _FRONT_HELD_UP)
    return sum(min(end, each.ended_at + SLACK_S) - max(start, each.at) for each in overlapping)


def _unanswered(record):
    for call in record.calls:
        if call.outcome == "silent":
            yield f"no answer: {call}"
        elif call.answered_at is not None:
            late_s = call.answered_at - call.sent_at - call.deadline_s - SLACK_S
            if late_s > 0 and late_s > _held_up_s(record.faults, call.sent_at, call.answered_at):
                yield f"answered long after its deadline: {call}"


def _answered_twice(record):
    ids = Counter(call.request_id for call in record.calls if call.request_id)
    yield from (f"{count} replies had the id {id_}" for id_, count in ids.items() if count > 1)
    yield from (f"more followed the reply: {call}" for call in record.calls if call.surplus_bytes)
    # Only the members of a batch may be run again, when it has crashed.
    first_jobs = {}
    for job in record.jobs:
        for tag in job.tags:
            first = first_jobs.setdefault(tag, job)
            if first.pid != job.pid and len(first.tags) == 1:
                yield f"call {tag} ran in {first.pid} and {job.pid}"


def _wrong_replies(record):
    for call in record.calls:
        if call.reply_tag not in (None, call.tag):
            yield f"given another's reply: {call}"
        elif call.outcome == "ok" and call.reply_crc != call.expected_crc:
            yield f"the reply is damaged: {call}"


def _needless_failures(record):
    unexplained = {tag for tag, cause in causes(record).items() if cause is None}
    yield from (f"no fault explains {call}" for call in record.calls if call.tag in unexplained)


def _wrong_pings(record):
    for ping in record.pings:
        if ping.status == 200 and ping.ended_at - ping.sent_at <= SLACK_S:
            continue
        kinds = {fault.kind for fault in _during(record.faults, ping.sent_at, ping.ended_at)}
        excuses = {503: _SERVER_DOWN, None: _FRONT_LOST}.get(ping.status, ())
        held_up_s = _held_up_s(record.faults, ping.sent_at, ping.ended_at)
        if ping.status != 200 and kinds.isdisjoint(excuses):
            yield f"it could serve, but {ping}"
        elif ping.ended_at - ping.sent_at > SLACK_S + held_up_s:
            yield f"too slow: {ping}"
    for fault in record.faults:
        if fault.kind == "unloadable model":
            statuses = [
                ping.status
                for ping in record.pings
                if fault.at <= ping.sent_at and ping.ended_at <= fault.repaired_at
            ]
            if 503 not in statuses or 200 in statuses[statuses.index(503) :]:
                yield f"it did not turn to 503 and stay so in {fault}"


def useless_limit_s(record):
    """The bound of docs/explanation/recovery.md, for a worker that starts within 3 s."""
    return 4 * (record.deadline_s + 1) + 60 + 3


def useless_stretches(record):
    """The start and end of each time in which /ping was 200 and no call succeeded."""
    moments = [call.ended_at for call in record.calls if call.outcome == "ok"]
    moments += [ping.ended_at for ping in record.pings if ping.status != 200]
    moments += [min(c.sent_at for c in record.calls), max(c.ended_at for c in record.calls)]
    moments.sort()
    return zip(moments, moments[1:], strict=False)  # noqa: RUF007


def _useless_for_too_long(record):
    for start, end in useless_stretches(record) if record.calls else ():
        if end - start > useless_limit_s(record):
            yield f"nothing succeeded for {end - start:.0f} s, and /ping was 200 throughout"


def _orphans(record):
    last = {sample.pid: sample for sample in record.samples}
    first_at = {sample.pid: sample.at for sample in reversed(record.samples)}
    for sample in last.values():
        owner_at = last[sample.owner].at if sample.owner in last else first_at[sample.pid]
        if sample.owner and sample.at > owner_at + ORPHAN_SLACK_S:
            yield f"outlived its owner by {sample.at - owner_at:.0f} s: {sample}"
    yield from (f"outlived the server: {survivor}" for survivor in record.survivors)


def levels(record):
    """(role, pid, seconds, descriptors early and late, MB early and late) for each process.

    Workers come and go, so they are also taken together, with no pid.
    """
    series = defaultdict(list)
    with_workers = {sample.at for sample in record.samples if sample.role == "worker"}
    for sample in record.samples:
        if sample.role == "front" and sample.at not in with_workers:
            continue  # It has far fewer descriptors then, and getting them back is no growth.
        series[sample.role, sample.pid].append(sample)
        if sample.role == "worker":
            series["worker", None].append(sample)
    for (role, pid), samples in series.items():
        if len(samples) >= LEAST_SAMPLES and role not in ("daemon", "loading template"):
            quarter = len(samples) // 4  # The first is for warming up.
            ends = samples[quarter : 2 * quarter], samples[-quarter:]
            descriptors = [median(sample.descriptors for sample in end) for end in ends]
            memory_mb = [median(sample.memory_mb for sample in end) for end in ends]
            yield role, pid, samples[-1].at - samples[0].at, descriptors, memory_mb


def _growth(record):
    for role, pid, _, descriptors, memory_mb in levels(record):
        if descriptors[1] - descriptors[0] > DESCRIPTOR_SLACK.get(role, OTHER_DESCRIPTOR_SLACK):
            yield f"{role} {pid} went from {descriptors[0]} descriptors to {descriptors[1]}"
        allowed_mb = MEMORY_SLACK_MB + (record.max_growth_mb if role == "worker" else 0)
        if memory_mb[1] - memory_mb[0] > allowed_mb:
            yield f"{role} {pid} went from {memory_mb[0]:.0f} MB to {memory_mb[1]:.0f}"


def _lasting_harm(record):
    yield from (f"never got over {fault}" for fault in record.faults if fault.ended_at == inf)
    yield from record.bugs
    if record.exit_status != 0:
        yield f"the exit status after SIGTERM was {record.exit_status}"


_CHECKS = {
    "Unanswered, or answered late": _unanswered,
    "Answered or run twice": _answered_twice,
    "Given another's reply, or a damaged one": _wrong_replies,
    "Failed with no fault to explain it": _needless_failures,
    "Wrong `/ping`": _wrong_pings,
    "Useless behind a 200 for too long": _useless_for_too_long,
    "Orphans": _orphans,
    "Growth in descriptors or memory": _growth,
    "Crashes, or faults never recovered from": _lasting_harm,
}
# Where workers are wedged on purpose, calls fail with no fault of their own.
WITH_HELPERS = (
    "Unanswered, or answered late",
    "Given another's reply, or a damaged one",
    "Wrong `/ping`",
    "Useless behind a 200 for too long",
)
