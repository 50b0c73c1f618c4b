"""What `stoker logs --summary` concludes, from a log in either format."""

import io
from datetime import UTC, datetime, timedelta

import pytest

from stoker._logs import as_json, as_text
from stoker.tools.log_analysis import Summary, format_time, parse_lines, read_lines

START = datetime(2026, 3, 1, 12, tzinfo=UTC)


def at(seconds, event, level="info", **fields):
    time = format_time(START + timedelta(seconds=seconds))
    return {"time": time, "level": level, "event": event, **fields}


def answer(seconds, total_ms=10, queue_ms=0, **fields):
    times = {"total_ms": total_ms, "queue_ms": queue_ms}
    return at(seconds, "request", request_id=f"1e5-{seconds}", status=200, **times, pid=7, **fields)


@pytest.fixture(params=[as_json, as_text])
def summarise(request):
    def summarise(*events):
        log = io.BytesIO(b"".join(map(request.param, events)))
        return "\n".join(Summary(parse_lines(read_lines(log, follow=False))).lines())

    return summarise


@pytest.mark.parametrize(
    ("growths_mb", "words"),
    [
        ([0, 0, 416, 832, 1248], "leaks memory, about 416 MB a request"),
        ([number // 10 for number in range(1000)], "leaks memory, about 0.1 MB a request"),
        ([0, 500, 500, 500, 500], "Nothing is wrong"),
        ([0, 100, 200, 300, *[300] * 20], "Nothing is wrong"),
        ([3, 1, 18, 2, 8, 8, 8, 68, 8, 8, 8, 8], "Nothing is wrong"),
        ([0, 0, 100], "may leak: it kept 100 MB a request"),
        ([0, 1, 2, 3, 4, 5], "Nothing is wrong"),
    ],
)
def test_a_leak_is_named_before_it_runs_out_but_a_cache_is_not(summarise, growths_mb, words):
    text = summarise(*(answer(index, growth_mb=each) for index, each in enumerate(growths_mb)))
    assert words in text
    assert ("stoker check" in text) == ("leak" in words)


def test_a_leak_that_ran_out_is_named_with_its_rate(summarise):
    failure = {"code": "out_of_memory", "status": 507, "diagnosis": "leak", "traceback": "A\nError"}
    text = summarise(
        at(1, "request_failed", "error", message="MemoryError", **failure),
        at(2, "worker_recycled", "warning", reason="out_of_memory", growth_per_request_mb=100),
    )
    assert "leaks memory, about 100 MB a request" in text and "stoker check" in text
    assert "not Stoker's" not in text


def test_the_costliest_request_is_named(summarise):
    text = summarise(answer(1, peak_mb=20), answer(2, peak_mb=5, gpu_peak_mb=900), answer(3))
    assert "Highest peak: 900 MB  request_id=1e5-2" in text


def test_recycling_is_blamed_only_for_calls_that_waited_for_it(summarise):
    late = {"code": "deadline_exceeded", "status": 504, "total_ms": 5000, "queue_ms": 4900}
    recycle = [
        at(10, "worker_recycled", reason="recycle_peak_mb"),
        at(15, "worker_ready", start_ms=4900),
    ]
    text = summarise(*recycle, at(15.1, "request_failed", "error", **late, where="a.py:1 in f"))
    assert "Recycling made 1 call late, of which 1 failed" in text and "recycle_peak_mb" in text
    assert "hangs" not in text
    assert "Recycling" not in summarise(*recycle, answer(30, total_ms=5000, queue_ms=4900))


def test_a_line_may_span_many_reads():
    lines = ["x" * 1_000_000, "", "y"]
    assert list(read_lines(io.BytesIO("\n".join(lines).encode()), follow=False)) == lines
