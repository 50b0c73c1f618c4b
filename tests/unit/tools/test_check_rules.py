"""How `stoker check` judges what it measured, and how it finds what holds a leak."""

import functools
import json
import random
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from stoker.cli._aws import configure
from stoker.common._units import MB
from stoker.tools.check._answers import AnswerReader, difference, has_values, in_common
from stoker.tools.check._findings import Terms
from stoker.tools.check._growth import find_growth
from stoker.tools.check._heap_walk import walk_heap
from stoker.tools.check._judge import judge, recommended_settings
from stoker.tools.check._judge_start import clears_the_handler
from stoker.tools.check._order import Sequence, find_dependence
from stoker.tools.check._record import (
    Call,
    Cancellation,
    Contrast,
    Dependence,
    Holder,
    Kill,
    Reading,
    Record,
)
from stoker_aws._deployment import LIMITS, Deployment
from stoker_aws._hosting import Hosting
from tests.local_handler import npy


def readings(levels_mb, worker=1):
    return [Reading(worker, 200 + level, 200 + level, level) for level in levels_mb]


def leaving(resource):
    return [Reading(1, resources={resource: count}) for count in range(30)]


def calls(duration_s=0.1, reply_bytes=100, **fields):
    return [Call(duration_s, fields.pop("wait_s", duration_s), reply_bytes, **fields)] * 30


def event(name, **fields):
    return {"event": name, "level": "warning", "worker": 1, **fields}


def judged(mode="realtime", environ=None, events=(), **changes):
    """What is not ok, and the recommended settings, for a sound model with these changes."""
    sound = {
        "events": [event("preloaded", stage="model", dialect="pytorch"), *events],
        "load_s": 3,
        "layout": "The handler is code/inference.py",
        "calls": calls(),
        "readings": readings([0] * 30),
        "kill": Kill(0.05),
        "cancellations": [Cancellation(1, 0.01, 0.005)],
        "can_compare": True,
        "order": Dependence(2),
    }
    findings = judge(Record(**sound | changes), Terms.of(mode, environ or {}))
    faults = {topic: each.verdict for topic, each in findings if each.verdict != "ok"}
    return faults, recommended_settings(findings)


LEAK = readings(range(30))
RAN_ON = [Cancellation(1, 0.2, 1.8), Cancellation(1, 1.6, 0.4)]
WAITED_FOR_A_WORKER = [Cancellation(1, 0.2, 6.0), Cancellation(1, 1.6, 6.0)]
WITHIN_THE_GRACE = [Cancellation(1, 0.05, 0.45), Cancellation(1, 0.4, 0.1)]
REPLACED = event("worker_recycled", reason="on_cancel", message="")
KILLED = event("worker_killed", message="")
MISSPELT = event("handler_output", logger="stoker", message="predict_fun is never called")


@pytest.mark.parametrize(
    ("changes", "faults", "settings"),
    [
        ({}, {}, {}),
        ({"events": [MISSPELT]}, {"layout": "warning"}, {}),
        ({"load_s": 200}, {}, {}),
        ({"load_s": 200, "mode": "serverless"}, {"load": "problem"}, {}),
        ({"load_s": 300}, {"load": "warning"}, {"load_timeout_s": 960}),
        ({"load_s": 600}, {"load": "problem"}, {"load_timeout_s": 1200}),
        ({"load_s": 600, "environ": {"STOKER_LOAD_TIMEOUT_S": "1200"}}, {"load": "warning"}, {}),
        ({"calls": calls(40)}, {"latency": "warning"}, {}),
        ({"calls": calls(40), "mode": "async"}, {}, {}),
        ({"calls": calls(100, wait_s=1, is_stream=True)}, {}, {}),
        ({"calls": calls(70), "environ": {"STOKER_DEADLINE_S": "90"}}, {"latency": "problem"}, {}),
        (
            {"calls": calls(3), "environ": {"TS_DEFAULT_RESPONSE_TIMEOUT": "5"}},
            {"latency": "warning"},
            {"deadline_s": 9},
        ),
        ({"calls": [Call(5, 5), *calls()]}, {"latency": "warning"}, {}),
        ({"calls": calls(reply_bytes=5 * MB)}, {}, {}),
        ({"calls": calls(reply_bytes=5 * MB), "mode": "serverless"}, {"reply size": "problem"}, {}),
        ({"calls": calls(reply_bytes=7 * MB)}, {"reply size": "warning"}, {}),
        ({"calls": calls(reply_bytes=26 * MB)}, {"reply size": "problem"}, {}),
        ({"calls": calls(reply_bytes=26 * MB), "mode": "async"}, {}, {}),
        ({"readings": readings([7000] * 9), "mode": "serverless"}, {"peak memory": "problem"}, {}),
        (
            {"readings": [Reading(1, cuda_peak_mb=7500)] * 9, "gpus": ["a"], "gpu_total_mb": 8000},
            {"peak memory": "warning"},
            {},
        ),
        ({"readings": LEAK}, {"growth": "problem"}, {"max_growth_mb": 256}),
        ({"readings": LEAK, "environ": {"STOKER_MAX_GROWTH_MB": "256"}}, {"growth": "warning"}, {}),
        ({"readings": LEAK[:8]}, {"growth": "warning"}, {"max_growth_mb": 256}),
        (
            {"readings": LEAK[:8], "holders": [Holder("inference.SEEN", MB, 1)]},
            {"growth": "problem"},
            {"max_growth_mb": 256},
        ),
        ({"readings": leaving("stray_files")}, {"resources": "problem"}, {}),
        ({"readings": leaving("shared_files")}, {"resources": "warning"}, {}),
        ({"readings": LEAK[:3]}, {"growth": "skipped", "resources": "skipped"}, {}),
        ({"calls": calls(2), "cancellations": RAN_ON}, {"cancellation": "warning"}, {}),
        ({"calls": calls(0.5), "cancellations": WITHIN_THE_GRACE}, {}, {}),
        ({"events": [REPLACED]}, {}, {}),
        (
            {"events": [REPLACED], "cancellations": WAITED_FOR_A_WORKER},
            {"cancellation": "warning"},
            {},
        ),
        ({"can_compare": False}, {"next answer": "skipped", "order": "skipped"}, {}),
        ({"order": Dependence(2, 6, "a", "it changed")}, {"order": "problem"}, {}),
        ({"order": Dependence(2, 1, "a", "it changed")}, {"order": "warning"}, {}),
        ({"events": [KILLED]}, {"cancellation": "warning"}, {}),
        ({"readings": LEAK, "kill": Kill(4)}, {"growth": "problem"}, {}),
        ({"against": "u", "contrasts": [Contrast("a")]}, {}, {}),
        ({"against": "u", "contrasts": [Contrast("a", "it changed")]}, {"against": "problem"}, {}),
        ({"against": "u", "unfinished": ["--against"]}, {"budget": "problem"}, {}),
        ({"unfinished": ["growth"]}, {"budget": "warning"}, {}),
        ({"cancellations": []}, {"cancellation": "skipped", "next answer": "skipped"}, {}),
        ({"kill": Kill(10)}, {"recovery": "warning"}, {"spare_workers": 1}),
        ({"kill": Kill(60)}, {"recovery": "problem"}, {"spare_workers": 1}),
        ({"kill": Kill(None, "Workers cannot start.")}, {"recovery": "problem"}, {}),
        ({"kill": Kill(0.1, change="its bytes differ")}, {"recovery": "warning"}, {}),
        ({"breakdown": "Workers cannot start."}, {"server": "problem"}, {}),
    ],
)
def test_verdicts_and_recommended_settings(changes, faults, settings):
    assert judged(**changes) == (faults, settings)


@pytest.mark.parametrize(
    ("level_mb", "is_leak"),
    [
        (lambda n: 0.05 * n, True),
        (lambda n: n // 10, True),
        (lambda n: 0.2 * n + random.Random(n).uniform(-2, 2), True),
        (lambda n: min(n, 40), False),  # A cache that fills.
        (lambda n: 100 * (n > 70), False),
        (lambda n: random.Random(n).uniform(-2, 2), False),
    ],
)
def test_only_growth_that_goes_on_is_a_leak(level_mb, is_leak):
    assert find_growth(Record(readings=readings(map(level_mb, range(100))))).is_leak is is_leak


def test_a_leak_too_quick_to_measure_is_read_from_the_recycle_that_it_caused():
    recycled = event("worker_recycled", reason="gpu_growth", growth_per_request_mb=900, requests=3)
    record = Record([recycled], readings=readings([0, 900]) + readings([0, 900], worker=2))
    growth = find_growth(record)
    assert (growth.is_leak, growth.kind, growth.per_request_mb) == (True, "GPU", 900)


def answer(body):
    reader = AnswerReader()
    reader.add(body if isinstance(body, bytes) else json.dumps(body).encode())
    return reader.answer()


@pytest.mark.parametrize(
    ("first", "second", "later", "expected"),
    [
        ({"id": 1, "a": 2}, {"id": 2, "a": 2}, {"id": 3, "a": 2}, None),
        ({"id": 1, "a": 2}, {"id": 2, "a": 2}, {"id": 3}, "$.a was 2 and is missing"),
        ({"took_ms": 5, "a": 2}, {"took_ms": 5, "a": 2}, {"took_ms": 6, "a": 2}, None),
        ([0.5, float("nan")], [0.5, float("nan")], [0.500001, float("nan")], None),
        ([0.5], [0.5], [0.6], "$[0] was 0.5 and is 0.6"),
        ([1], [1], [1, 1], "the length of $ was 1 and is 2"),
        (["a", "a"], ["a", "b"], ["b", "b"], None),
        (
            {"trip_duration": 1},
            {"trip_duration": 1},
            {"trip_duration": 2},
            "$.trip_duration was 1 and is 2",
        ),
        ([1, True], [1, True], [1.00001, 1], "$[1] was true and is 1"),
        (b"0.5,a\n", b"0.5,a\n", b"0.500001,a\r\n", None),
        (
            b'{"a": 1}\n{"a": 2}',
            b'{"a": 1}\n{"a": 2}',
            b'{"a":1}\n{"a":3}',
            "$[1].a was 2 and is 3",
        ),
        (npy([1.0, 0]), npy([1.0, 0]), npy(np.float32([1, 1e-5])), None),
        (npy([1.0, 0]), npy([1.0, 0]), npy([1, 0.5]), "$[1] was 0.0 and is 0.5"),
        ([1.0] * 20, [1.0] * 20, [1.0] * 19 + [2], "$[19] was 1.0 and is 2.0"),
        (b"\xff1", b"\xff1", b"\xff2", "its bytes differ"),
    ],
)
def test_only_what_repeats_in_an_answer_is_compared(first, second, later, expected):
    assert difference(in_common(answer(first), answer(second)), answer(later)) == expected


def test_an_answer_of_which_only_the_shape_repeats_proves_nothing():
    assert not has_values(in_common(answer([[0.1]]), answer([[0.2]])))
    assert has_values(in_common(answer([0.1, "cat"]), answer([0.2, "cat"])))
    assert has_values(answer({"boxes": []}))


def test_a_failed_start_points_at_the_users_line_and_not_at_a_librarys():
    files = ("/usr/lib/python3.11/importlib/a.py", "/m/code/inference.py", "<frozen b>")
    traceback = "".join(f'  File "{file}", line 2, in load\n' for file in files)
    record = Record([event("start_failed", message="No.", traceback=traceback)], "It failed.")
    summary = dict(judge(record, Terms.of("realtime", {})))["load"].summary
    assert summary.endswith("No. (/m/code/inference.py:2 in load)")


@pytest.mark.parametrize(
    ("first", "is_forks_fault"),
    [([Call(1, 1)], True), ([Call(57, 57)], False), ([Call(1, 1, error="x")], False), ([], False)],
)
def test_the_fork_is_blamed_only_if_the_call_goes_well_without_it(first, is_forks_fault):
    assert clears_the_handler(Record(calls=first), Terms.of("realtime", {})) is is_forks_fault


@pytest.mark.parametrize("mode", LIMITS)
def test_check_uses_the_settings_that_deploy_would(mode):
    hosting = Hosting(configure, "123456789012.dkr.ecr.us-east-1.amazonaws.com/stoker")
    deployed, checked = Deployment("unnamed", mode, hosting).settings, Terms.of(mode, {}).settings
    assert replace(checked, device=deployed.device) == deployed


def test_a_long_reply_is_compared_to_its_end():
    assert (
        difference(answer(b"1" * 25 * MB + b"2"), answer(b"1" * 25 * MB + b"3"))
        == "its bytes differ"
    )


def test_the_walk_charges_new_objects_to_what_gained_them():
    captured = []

    @functools.cache
    def cached(number):
        return bytes(MB)

    def remember(number, seen={}):  # noqa: B006
        seen[f"request {number}"] = np.ones(MB, np.uint8)[:1]
        captured.append(Image.new("L", (1024, 1024)))

    class Store:
        shared = deque()  # noqa: RUF012

    root = SimpleNamespace(cached=cached, remember=remember, Store=Store, parts=({"kept": []}, 0))
    root.recent = deque(maxlen=2)

    def walk_after(numbers, names):
        for number in numbers:
            cached(number)
            remember(number)
            Store.shared.append(SimpleNamespace(body=bytearray(MB)))
            root.parts[0]["kept"].append(torch.ones(MB, dtype=torch.uint8)[:1])
            root.latest = torch.ones(MB)
            root.recent.append(torch.ones(MB))
        return walk_heap({"m": root}, {}, names)

    before = walk_after(range(2), None)
    after = walk_after(range(2, 5), before)
    grown_mb = {n: round((e.size_bytes - before[n].size_bytes) / MB) for n, e in after.items()}
    assert {name: size for name, size in grown_mb.items() if size} == {
        "m.cached": 3,
        "m.remember.<default>.seen": 3,
        "m.remember.<closure>.captured": 3,
        "m.Store.shared": 3,
        "m.parts[0]['kept']": 3,
    }


def test_a_random_part_is_not_taken_for_one_that_depends_on_earlier_calls():
    sequence = Sequence([0, 0], [answer({"coin": 0, "calls": 1}), answer({"coin": 1, "calls": 2})])
    assert find_dependence([sequence]) == (0, "$.coin was 0 and is 1")
    sequence.add_replay([answer({"coin": 0, "calls": 1}), answer({"coin": 0, "calls": 2})])
    assert find_dependence([sequence]) == (0, "$.calls was 1 and is 2")
