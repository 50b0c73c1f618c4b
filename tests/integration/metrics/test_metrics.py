"""What a real server publishes at /metrics and in its log."""

from tests.harness import wait_for
from tests.metric_readers import published, samples


def test_both_formats_tell_what_a_real_server_did(serve, tmp_path):
    server = serve(metrics_interval_s=0.2, endpoint_name="seg")
    assert server.invoke("sleep", seconds=0.05).status == 200
    assert server.invoke("fail").status == 500
    call = server.begin("spin", started=tmp_path / "started")
    wait_for((tmp_path / "started").exists)
    call.leave()
    server.event("request_cancelled")
    assert server.invoke("exit_now").status == 500
    record = "__import__('stoker.ipc._wire').ipc._wire.Metric('Cache Hits', 3, 'count', True)"
    write = f"__import__('stoker.ipc._records').ipc._records.write_record({record})"
    assert server.invoke("evaluate", expression=write).status == 200
    server.wait_ready()
    wait_for(lambda: b"Cache_Hits" in server.get("/metrics").body)

    reply = server.get("/metrics")
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    found = samples(reply.body)
    expected = {
        ("stoker_requests_total",): 5,
        ("stoker_errors_total", "handler_error"): 1,
        ("stoker_errors_total", "worker_died"): 1,
        ("stoker_cancellations_total",): 1,
        ("stoker_recycles_total", "died"): 1,
        ("stoker_ready_workers",): 1,
        ("stoker_queue_time_seconds_count",): 5,
        ("stoker_handler_time_seconds_count",): 5,
        ("stoker_custom_Cache_Hits_total",): 3,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert found["stoker_handler_time_seconds_sum",] >= 0.05

    so_far = len(server.events("metrics"))
    wait_for(lambda: len(server.events("metrics")) > so_far + 10, "some quiet intervals")
    values = published(server.events("metrics"))
    totals = {key: sum(numbers) for key, numbers in values.items()}
    assert (totals["requests", "seg"], totals["errors", "seg"]) == (5, 2)
    assert totals["errors", "seg", "worker_died"] == totals["recycles", "seg", "died"] == 1
    assert (totals["cancellations", "seg"], totals["custom_Cache_Hits", "seg"]) == (1, 3)
    assert len(values["handler_time", "seg"]) == 5
    assert values["ready_workers", "seg"][-1] == 1


def test_gauges_follow_the_load_and_the_last_interval_is_published_at_the_stop(serve, tmp_path):
    server = serve(metrics_interval_s=3600)
    calls = [server.occupy(until=tmp_path / "go"), server.begin(), server.begin()]
    server.wait_queue(2)
    assert samples(server.get("/metrics").body)["stoker_active_requests",] == 3
    (tmp_path / "go").touch()
    assert [call.reply().status for call in calls] == [200] * 3
    found = samples(server.get("/metrics").body)
    assert found["stoker_active_requests",] == 0
    assert found["stoker_worker_memory_bytes", str(server.workers()[0]["id"])] > 2**20
    server.process.terminate()
    server.wait_exit()
    assert published(server.events("metrics"))["requests", "unnamed"] == [3]
