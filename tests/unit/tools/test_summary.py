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


def usual(count=198):
    return [answer(100 + index) for index in range(count)]


def test_the_slowest_are_placed_in_the_queue_or_at_a_replacement(summarise):
    recycle = [
        at(10, "worker_recycled", reason="max_requests"),
        at(15, "worker_ready", start_ms=4900),
    ]
    text = summarise(
        *recycle, answer(15.1, 5000, 4900), answer(29.9), answer(30, 900, 890), *usual(197)
    )
    assert (
        "1 waiting for a worker to be replaced (max_requests), up to 5,000.0 ms: 1e5-15.1" in text
    )
    assert "1 in the queue, up to 900.0 ms: 1e5-30" in text


def test_those_that_queued_behind_a_stall_are_put_down_to_its_line(summarise):
    stalls = [answer(end, 1000, where="a.py:3 in f") for end in (10, 20)]
    behind = [answer(end + 0.03, 1020, 1010) for end in (10, 20)]
    text = summarise(*stalls, *behind, *usual(196))
    assert "2 in the queue, behind a slow request at a.py:3 in f, up to 1,020.0 ms" in text
    assert "- 2 requests were slow at a.py:3 in f. They took about 1,000 ms" in text
    assert "Add workers" not in text


def test_a_long_stream_is_not_among_the_slowest(summarise):
    streams = [answer(end, 60_000, longest_wait_ms=9) for end in (70, 71)]
    text = summarise(*streams, answer(1, 30), answer(2, 20), *usual(196))
    assert "2 in the handler, up to 30.0 ms: 1e5-1, 1e5-2" in text and "Nothing is wrong" in text


def test_a_log_with_no_lines_in_it_names_the_function(summarise):
    stalls = [answer(end, 1000, stages_ms={"input_fn": 990, "predict_fn": 9}) for end in (10, 20)]
    assert "- 2 requests were slow in input_fn." in summarise(*stalls, *usual())
    assert "Nothing is wrong" in summarise(stalls[0], *usual())


def test_each_model_is_judged_by_its_own_usual_time_and_its_load_is_no_queue(summarise):
    events = [answer(100 + index, model="fast") for index in range(300)]
    events += [answer(500 + index, 300, model="big") for index in range(9)]
    for end, name in ((10, "fast"), (20, "big")):
        events += [at(end, "model_loaded", model=name, load_ms=2000)]
        events += [answer(end + 0.01, 2010, 2000, model=name)]
    text = summarise(*events)
    assert "1 waiting for the model to load (model big), up to 2,010.0 ms: 1e5-20.01" in text
    assert "Nothing is wrong" in text
    stalls = [answer(end, 5000, model="big", where="a.py:3 in f") for end in (600, 610)]
    found = "slow at a.py:3 in f (model big). They took about 5,000 ms, "
    assert f"{found}and the handler usually takes 300 ms." in summarise(*events, *stalls)


def test_a_leak_from_before_a_reload_is_forgotten(summarise):
    leak = [answer(index, growth_mb=100 * index) for index in range(5)]
    assert "Nothing is wrong" in summarise(*leak, at(6, "reloaded"), answer(7))
    assert "leaks memory" in summarise(at(0, "reloaded"), *leak)


def test_more_workers_are_advised_only_for_a_queue_of_requests(summarise):
    overload = [answer(index / 50, 900, 880) for index in range(100, 400)]
    assert "3 requests were slow in the queue." in summarise(*overload)
    alone = summarise(answer(10, 900, 890), answer(20, 900, 890), *usual())
    assert "a slow health_fn" in alone and "Add workers" not in alone
    failure = {"code": "handler_error", "pid": 7, "total_ms": 1000, "stages_ms": {"input_fn": 1000}}
    stalls = [at(end, "request_failed", "error", **failure) for end in (10, 20)]
    text = summarise(*stalls, answer(10.01, 900, 890), answer(20.01, 900, 890), *usual())
    assert "2 in the queue, behind a slow request in input_fn" in text and "Add workers" not in text


def test_slow_first_calls_are_put_down_to_their_new_workers(summarise):
    events = [
        each for end in (10, 20) for each in (at(end, "worker_ready", pid=7), answer(end + 1, 700))
    ]
    assert "2 requests were slow in a new worker's first call." in summarise(*events, *usual())


def test_the_line_of_some_stalls_is_named_though_slower_ones_have_none(summarise):
    stalls = [
        answer(end, 200 + end, **{"where": "a.py:3 in f"} if end < 3 else {}) for end in range(9)
    ]
    assert "3 requests were slow at a.py:3 in f." in summarise(*stalls, *usual())
