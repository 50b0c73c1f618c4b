"""/metrics, the embedded metric format, and the page that lists all events and metrics."""

import json
import re

import pytest

from stoker._logs import as_json
from stoker.common._log_events import LogEvent
from stoker.common._status import GpuStatus, QueueStatus, Status, WorkerStatus
from stoker.metrics import _embedded, _prometheus, _tally
from stoker.metrics._tally import MAX_HANDLER_METRICS, Tally
from tests.harness import ROOT
from tests.metric_readers import published, samples

MB = 2**20
IDLE = Status()
ONLY_FOR_PROMETHEUS = {"active_requests", "model_latency", "worker_memory", "worker_gpu_memory"}


def tally_of(*events, status=IDLE, on_full=None):
    tally = Tally(lambda: status, on_full)
    for event in events:
        tally.observe(event)
    return tally


def request(handler_ms, status=200):
    return {
        "event": "request",
        "status": status,
        "queue_ms": 1,
        "total_ms": 1 + handler_ms,
        "worker": 1,
    }


def own(name, value, kind="gauge", unit="ms"):
    return {"event": "handler_metric", "name": name, "value": value, "unit": unit, "kind": kind}


def test_buckets_are_cumulative_and_in_seconds():
    found = samples(
        _prometheus.render_prometheus(tally_of(*map(request, (2.5, 3, 900, 1e9))).read())
    )
    buckets = {
        key[1]: n for key, n in found.items() if key[0].endswith("handler_time_seconds_bucket")
    }
    assert [buckets[le] for le in ("0.001", "0.0025", "0.005", "1", "5000", "+Inf")] == [
        0,
        1,
        2,
        3,
        3,
        4,
    ]


def test_cloudwatch_gets_the_percentiles_of_the_latest_interval_alone():
    tally = tally_of(*[request(60_000)] * 5000)
    earlier = tally.read()
    for handler_ms in range(1, 10_001):
        tally.observe(request(handler_ms))
    values = published(_embedded.cloudwatch_documents(tally.read(), earlier, "e", 2e9))
    assert values["requests", "e"] == [10_000]
    assert values["handler_time", "e"] == pytest.approx(list(range(100, 10_001, 100)), rel=0.15)


def test_a_bad_status_from_the_handler_is_an_error():
    found = samples(_prometheus.render_prometheus(tally_of(request(1, status=404)).read()))
    assert found["stoker_errors_total", "handler_status"] == 1


def test_gauges_follow_the_worst_worker_and_the_fullest_gpu():
    def worker(state, growth_mb):
        memory = {"growth_per_request_mb": growth_mb}
        return WorkerStatus(1, 1, state, 0, "cuda", (), 10, 1, memory)

    loading = WorkerStatus(1, None, "loading", 0, "cuda", (), 0, 1, None)
    sizes = [(100, 90), (1000, 500), (None, None)]
    status = Status(
        workers=(worker("idle", 0), worker("busy", 3), worker("spare", 0), loading),
        queue=QueueStatus(length=7),
        gpus=tuple(GpuStatus("", "", None, total, used, 0, None, 0) for total, used in sizes),
    )
    found = samples(_prometheus.render_prometheus(tally_of(status=status).read()))
    assert (found["stoker_ready_workers",], found["stoker_queue_length",]) == (2, 7)
    assert found["stoker_growth_per_request_bytes",] == 3 * MB
    assert found["stoker_gpu_memory_used_bytes",] == 90 * MB
    assert found["stoker_gpu_memory_free_bytes",] == 10 * MB


def test_each_model_has_its_latency_and_each_worker_its_memory():
    def worker(number, model, memory):
        return WorkerStatus(number, 1, "idle", 0, "cuda", (), 0, 1, memory, model=model)

    on_gpu = worker(1, "quick", {"host_mb": 2, "cuda_reserved_mb": 5})
    workers = (on_gpu, worker(1, 'sl"ow', {"host_mb": 3}), worker(2, "quick", None))
    events = [request(1) | {"model": "quick"}] * 2 + [request(899) | {"model": 'sl"ow'}]
    tally = tally_of(*events, status=Status(workers=workers))
    found = samples(_prometheus.render_prometheus(tally.read(), tally.details()))
    assert found["stoker_model_latency_seconds_bucket", "0.0025", "quick"] == 2
    assert found["stoker_model_latency_seconds_bucket", "0.5", 'sl"ow'] == 0
    assert found["stoker_model_latency_seconds_sum", 'sl"ow'] == 0.9
    assert {key: size / MB for key, size in found.items() if "_worker_" in key[0]} == {
        ("stoker_worker_memory_bytes", "quick", "1"): 2,
        ("stoker_worker_memory_bytes", 'sl"ow', "1"): 3,
        ("stoker_worker_gpu_memory_bytes", "quick", "1"): 5,
    }
    assert not {metric.name for metric in tally.read()} & ONLY_FOR_PROMETHEUS


def test_a_handlers_metrics_cannot_break_either_format():
    events = [own(name, 1) for name in ("time", "_aws", 'a"\n{b}', "", "é", "hits_total")]
    events += [own("hits", 2, "counter"), own("time", float("nan")), own("huge", 1e308)]
    events += [own(f"{number}{'x' * 1000}", 1) for number in range(1000)]
    warnings = []
    values = tally_of(*events, request(1), on_full=warnings.append).read()

    found = samples(_prometheus.render_prometheus(values))
    assert sum(key[0].startswith("stoker_custom") for key in found) == MAX_HANDLER_METRICS
    assert (found["stoker_custom_time",], found["stoker_custom_a_b",]) == (1, 1)
    assert len(warnings) == 1
    [document] = _embedded.cloudwatch_documents(values, {}, "e", 2e9)
    assert json.loads(as_json(document)) == document  # Not cut short.
    assert max(numbers[0] for numbers in published([document]).values()) < 2**360


def listed_in(name, column=1):
    page = (ROOT / "docs" / "reference" / f"{name}.md").read_text()
    section = page.partition("<!-- end -->")[0]
    cells = [row.split("|")[column] for row in section.splitlines() if re.match(r"[| ]+`", row)]
    return {re.search(r"`(\w+)", cell)[1] for cell in cells if cell.strip()}


def test_the_manual_lists_every_event_and_no_other():
    assert listed_in("log-events") == set(LogEvent)


def test_the_manual_lists_every_metric_and_no_other():
    every = [each for each in vars(_tally).values() if isinstance(each, _tally.Metric)]
    assert listed_in("metrics", column=2) == {metric.name for metric in every} - ONLY_FOR_PROMETHEUS
    assert listed_in("metrics") == set(map(_prometheus.name_of, every))
