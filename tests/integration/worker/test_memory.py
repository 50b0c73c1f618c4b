"""Host memory: cleanup, recycling and running out of it."""

import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.harness import wait_for
from tests.simulation import MB


@pytest.fixture(scope="module")
def server(serve_for_module):
    server = serve_for_module(max_growth_mb=100, recycle_peak_mb=600)
    server.worker_pid()
    return server


def resting_memory(server):
    return server.wait_ready().workers()[0]["memory"]


@pytest.mark.parametrize("leak", ["leak", "leak_shared"])
def test_a_leak_is_recycled_at_max_growth_mb_with_its_rate(server, leak):
    server.invoke("exit_now")
    pid = server.worker_pid()
    assert [server.invoke(leak, size_mb=30).json["pid"] == pid for _ in range(5)] == [
        1,
        1,
        1,
        1,
        0,
    ]
    event = server.event("worker_recycled", pid=pid)
    assert (event["reason"], event["limit_mb"]) == ("host_growth", 100)
    assert event["growth_per_request_mb"] == pytest.approx(30, abs=1)


@pytest.mark.parametrize("size_mb", [150, 400], ids=["over max_growth_mb", "over cleanup_peak_mb"])
def test_garbage_is_cleaned_up_and_not_taken_for_a_leak(server, size_mb):
    server.invoke("exit_now")
    pid = server.worker_pid()
    server.invoke("spike", size_mb=size_mb)
    assert resting_memory(server)["host_growth_mb"] < 30
    assert server.worker_pid() == pid


def test_a_peak_that_has_already_passed_is_measured_and_can_ask_for_a_fresh_worker(server):
    pid = server.worker_pid()
    assert server.invoke("evaluate", expression="len(filled(700))").json["pid"] == pid
    assert server.worker_pid() != pid
    event = server.event("worker_recycled", pid=pid)
    assert event["reason"] == "recycle_peak_mb"
    assert event["memory"]["host_peak_mb"] - event["memory"]["host_mb"] == pytest.approx(
        700, abs=20
    )


def test_out_of_memory_is_a_507_and_frees_what_the_traceback_held(server):
    pid = server.worker_pid()
    reply = server.invoke("run_out_of_memory")
    assert (reply.status, reply.error["code"]) == (507, "out_of_memory")
    event = server.event("request_failed", request_id=reply.request_id)
    assert (event["diagnosis"], event["ran_out_on"]) == ("request_too_large", "host")
    after = server.invoke("evaluate", expression="watched[-1]() is None")
    assert after.json == {"value": True, "pid": pid}


def test_memory_that_does_not_come_back_after_running_out_costs_the_worker(server):
    pid = server.worker_pid()
    assert server.invoke("run_out_of_memory", keep_mb=60).status == 507
    assert server.worker_pid() != pid
    assert "did not come back" in server.event("worker_recycled", pid=pid)["message"]


def test_with_no_settings_a_leak_is_recycled_before_the_cgroup_runs_out(memory_limit, serve):
    server = serve(command=memory_limit(900), workers=2)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: server.invoke("leak", size_mb=40), range(60)))
    assert {reply.status for reply in replies} == {200}
    assert server.events("worker_recycled", reason="host_growth")
    assert not server.events("worker_died")


def test_recycling_resets_no_connection_and_fails_no_ping(serve):
    server = serve(max_requests=3, workers=2)

    def keep_calling(_):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            pids = []
            for _ in range(6):
                body, headers = '{"do": "identify"}', {"Content-Type": "application/json"}
                connection.request("POST", "/invocations", body, headers)
                pids.append(json.load(connection.getresponse())["pid"])
                assert server.ping() == 200
            return pids

    with ThreadPoolExecutor(8) as pool:
        pids = [pid for each in pool.map(keep_calling, range(8)) for pid in each]
    assert max(map(pids.count, pids)) == 3


def test_recycling_under_steady_traffic_leaves_no_memory_or_descriptors_behind(serve):
    server, body = serve(max_requests=40), bytes(5 * MB)

    def footprint_after(calls):
        server.upload_and_abandon_some(body, calls)
        server.wait_ready()
        status = server.status()
        ours = [server.process.pid, status["pid"], status["template"]["pid"]]
        return [psutil.Process(pid).memory_info().rss / MB for pid in ours], ours

    before_mb, pids = footprint_after(40)
    descriptors = [psutil.Process(pid).num_fds() for pid in pids]
    after_mb, _ = footprint_after(120)
    assert all(after < before + 40 for before, after in zip(before_mb, after_mb, strict=True))
    counts = lambda: [psutil.Process(pid).num_fds() for pid in pids]  # noqa: E731
    wait_for(lambda: all(now <= then for now, then in zip(counts(), descriptors, strict=True)))


def test_the_log_gives_each_requests_peak_and_a_leaks_true_rate(serve):
    server = serve(max_growth_mb=250)
    for expression in ("len(b'x' * 80 * 2**20)", "(b'x' * 80 * 2**20)[:2**20].decode()"):
        reply = server.invoke("evaluate", expression=expression)
        assert 75 < server.event("request", request_id=reply.request_id)["peak_mb"] < 100

    server = serve(max_growth_mb=250)
    for _ in range(3):
        server.invoke("leak", size_mb=100)
    wait_for(lambda: server.workers()[0]["requests"] == 3, "the last report")
    growth_bytes = re.search(rb"(?m)^stoker_growth\w+ (.*)", server.get("/metrics").body)[1]
    assert float(growth_bytes) / 2**20 == pytest.approx(100, abs=3)
    server.invoke("evaluate", expression="(_ for _ in ()).throw(MemoryError)")
    assert server.event("worker_recycled")["growth_per_request_mb"] == pytest.approx(100, abs=3)
