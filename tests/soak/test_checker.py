"""The checker passes a sound record, and each of its checks fails a doctored one."""

import ast
from dataclasses import replace
from math import inf
from pathlib import Path

import pytest

from tests.soak import checker
from tests.soak.record import Call, Fault, Job, Ping, Record, Sample

ARBITER, FRONT, WORKER, OTHER_WORKER = 1, 2, 3, 4
LATE = "Unanswered, or answered late"
TWICE = "Answered or run twice"
WRONG = "Given another's reply, or a damaged one"
FAILED = "Failed with no fault to explain it"
PING = "Wrong `/ping`"
USELESS = "Useless behind a 200 for too long"
ORPHAN = "Orphans"
GROWTH = "Growth in descriptors or memory"
HARM = "Crashes, or faults never recovered from"


def call(tag=9, **changes):
    """Sent at 100 s, and answered a second later."""
    sound = Call(tag, "plain", 20, 7, 100, 100, 101, 101, "ok", request_id=f"id-{tag}")
    return replace(sound, **{"reply_tag": tag, "reply_crc": 7} | changes)


def life(pid, role, owner, seconds=60, fds_per_s=0.0, mb_per_s=0.0, start=0):
    times = range(start, start + seconds)
    return [Sample(at, pid, role, owner, 10 + at * fds_per_s, 50 + at * mb_per_s) for at in times]


def broken(exit_status=0, **additions):
    """The promises that are broken once those are added to a sound record."""
    record = Record(64, exit_status=exit_status)
    record.calls += [call(1), call(2)]
    record.jobs += [Job(WORKER, [1, 2])]
    record.pings += [Ping(0, 0.01, 200)]
    record.samples += life(ARBITER, "arbiter", None) + life(FRONT, "front", ARBITER)
    for name, items in additions.items():
        getattr(record, name).extend(items)
    return {promise for promise, found in checker.violations(record).items() if found}


DIED = call(outcome="worker_died")
CLOSED = call(outcome="closed", answered_at=None)
OUTAGE = Fault("unloadable model", 10, ended_at=30, repaired_at=20)
ON_WORKER = [Job(WORKER, [9])]

SOUND = {
    "nothing amiss": {},
    "its worker was killed": {
        "calls": [DIED],
        "jobs": ON_WORKER,
        "faults": [Fault("kill worker", 100.5, WORKER, 100.6)],
    },
    "its batch crashed, and it was run again": {
        "calls": [call(), call(8, kind="crash", outcome="worker_died")],
        "jobs": [Job(WORKER, [8, 9]), Job(OTHER_WORKER, [9])],
    },
    "its batch hung": {
        "calls": [
            call(outcome="deadline_exceeded"),
            call(8, kind="hang holding the GIL", outcome="deadline_exceeded"),
        ],
        "jobs": [Job(WORKER, [8, 9])],
    },
    "nothing succeeded, but /ping said so": {
        "calls": [call(sent_at=299, answered_at=300, ended_at=300)],
        "faults": [replace(OUTAGE, at=190, ended_at=210, repaired_at=205)],
        "pings": [Ping(200, 200, 503)],
    },
    "its front was killed": {"calls": [CLOSED], "faults": [Fault("kill front", 100, FRONT, 101)]},
    "it waited for a frozen front": {
        "calls": [call(answered_at=130)],
        "faults": [Fault("freeze front", 99, FRONT, 112)],
    },
    "503 in an outage": {"faults": [OUTAGE], "pings": [Ping(11, 11, 200), Ping(15, 15, 503)]},
    "a front gets its workers late": {
        "samples": [
            *life(8, "front", ARBITER, 30),
            *(replace(each, descriptors=70) for each in life(8, "front", ARBITER, 30, start=30)),
            *life(WORKER, "worker", 8, 30, start=30),
        ]
    },
    "a worker leaks within its limit": {"samples": life(WORKER, "worker", FRONT, mb_per_s=2)},
}

DOCTORED = {
    "no answer": ({LATE, FAILED}, {"calls": [call(outcome="silent")]}),
    "a late answer": ({LATE}, {"calls": [call(answered_at=130)]}),
    "later than a pause explains": (
        {LATE},
        {"calls": [call(answered_at=140)], "faults": [Fault("pause front", 100, FRONT, 101)]},
    ),
    "one id twice": ({TWICE}, {"calls": [call(request_id="id-1")]}),
    "bytes after the reply": ({TWICE}, {"calls": [call(surplus_bytes=80)]}),
    "run again elsewhere": ({TWICE}, {"jobs": [*ON_WORKER, Job(OTHER_WORKER, [9])]}),
    "nothing succeeds": ({USELESS}, {"calls": [call(sent_at=299, answered_at=300, ended_at=300)]}),
    "lost with a batch that crashed": (
        {FAILED},
        {
            "calls": [DIED, call(8, kind="crash", outcome="worker_died")],
            "jobs": [Job(WORKER, [8, 9])],
        },
    ),
    "another's reply": ({WRONG}, {"calls": [call(reply_tag=1)]}),
    "a damaged reply": ({WRONG}, {"calls": [call(reply_crc=8)]}),
    "a failure with no fault": ({FAILED}, {"calls": [DIED]}),
    "another worker was killed": (
        {FAILED},
        {
            "calls": [DIED],
            "jobs": ON_WORKER,
            "faults": [Fault("kill worker", 100.5, OTHER_WORKER, 100.6)],
        },
    ),
    "a worker was killed long before": (
        {FAILED},
        {"calls": [DIED], "faults": [Fault("kill worker", 50, WORKER, 51)]},
    ),
    "its worker was only paused": (
        {FAILED},
        {"calls": [DIED], "jobs": ON_WORKER, "faults": [Fault("pause worker", 100, WORKER, 101)]},
    ),
    "only the template was killed": (
        {FAILED},
        {"calls": [DIED], "faults": [Fault("kill template", 100, 5, 101)]},
    ),
    "a crash in another job": (
        {FAILED},
        {
            "calls": [DIED, call(8, kind="crash", outcome="worker_died")],
            "jobs": [Job(OTHER_WORKER, [8]), *ON_WORKER],
        },
    ),
    "an exception spread through its batch": (
        {FAILED},
        {
            "calls": [
                call(outcome="handler_error"),
                call(8, kind="exception", outcome="handler_error"),
            ],
            "jobs": [Job(WORKER, [8, 9])],
        },
    ),
    "starved by a frozen worker": (
        {FAILED},
        {
            "calls": [call(outcome="deadline_exceeded", was_queued=True)],
            "faults": [Fault("freeze worker", 90, WORKER, 110)],
        },
    ),
    "closed, having connected after the front's death": (
        {FAILED},
        {"calls": [CLOSED], "faults": [Fault("kill front", 98, FRONT, 99)]},
    ),
    "the wrong error for its own fault": (
        {FAILED},
        {"calls": [call(kind="stalled upload", outcome="bad_input")]},
    ),
    "503 while it could serve": ({PING}, {"pings": [Ping(5, 5, 503)]}),
    "503 for a lost front": (
        {PING},
        {"pings": [Ping(5, 5, 503)], "faults": [Fault("kill front", 4, FRONT, 6)]},
    ),
    "a dropped ping": ({PING}, {"pings": [Ping(5, 5, None)]}),
    "a slow ping": ({PING}, {"pings": [Ping(5, 15, 200)]}),
    "200 throughout an outage": ({PING}, {"faults": [OUTAGE], "pings": [Ping(15, 15, 200)]}),
    "200 again before the repair": (
        {PING},
        {"faults": [OUTAGE], "pings": [Ping(15, 15, 503), Ping(16, 16, 200)]},
    ),
    "a daemon outlives its worker": (
        {ORPHAN},
        {"samples": life(WORKER, "worker", FRONT, 10) + life(6, "daemon", WORKER)},
    ),
    "or one that was never seen": ({ORPHAN}, {"samples": life(6, "daemon", WORKER)}),
    "a process outlives the server": ({ORPHAN}, {"survivors": ["worker 3"]}),
    "descriptors grow": ({GROWTH}, {"samples": life(5, "template", FRONT, fds_per_s=0.2)}),
    "the front's descriptors grow": (
        {GROWTH},
        {"samples": life(8, "front", ARBITER, fds_per_s=1) + life(WORKER, "worker", 8)},
    ),
    "memory grows": ({GROWTH}, {"samples": life(5, "template", FRONT, mb_per_s=2)}),
    "a worker leaks past its limit": (
        {GROWTH},
        {"samples": life(WORKER, "worker", FRONT, mb_per_s=5)},
    ),
    "each fork inherits more": (
        {GROWTH},
        {"samples": [life(10 + at, "worker", FRONT, 1, 0.2, start=at)[0] for at in range(60)]},
    ),
    "a frozen process is never replaced": (
        {HARM},
        {"faults": [Fault("freeze monitor", 1, 7, inf)]},
    ),
    "the log owns up to a bug": ({HARM}, {"bugs": ["front_crashed"]}),
    "a bad exit": ({HARM}, {"exit_status": 1}),
}


@pytest.mark.parametrize("case", SOUND)
def test_what_the_design_allows_passes(case):
    assert broken(**SOUND[case]) == set()


@pytest.mark.parametrize("case", DOCTORED)
def test_a_doctored_record_breaks_just_its_promise(case):
    promises, additions = DOCTORED[case]
    assert broken(**additions) == promises


def test_every_check_has_a_record_that_fails_it():
    covered = set().union(*(promises for promises, _ in DOCTORED.values()))
    assert covered == set(checker.violations(Record(0)))


def test_the_checker_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(checker.__file__).read_text())))
    assert not any(isinstance(node, ast.Import) for node in nodes)
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules <= {"collections", "math", "statistics"}
