"""/ping tells the truth: while starting, while busy, and whichever of our processes dies."""

import os
import signal

import pytest

from tests.harness import is_running, wait_for


def pings_until_exit(server):
    statuses = set()
    while server.process.poll() is None:
        try:
            statuses.add(server.ping())
        except OSError:
            break
    return statuses


def test_a_model_that_fails_to_load_is_never_healthy_and_exits_with_its_traceback(serve):
    server = serve("raises_in_load", wait=False)
    assert pings_until_exit(server) == {503}
    assert server.wait_exit() == 1
    (failure,) = server.events("start_failed")
    assert failure["message"] == "RuntimeError: the weights are for another model"
    assert 'inference.py", line 2, in model_fn' in failure["traceback"]


def test_truncated_weights_stop_the_start_with_the_load_error(serve, fragile):
    weights = fragile / "weights.pt"
    weights.write_bytes(weights.read_bytes()[: weights.stat().st_size // 2])
    server = serve(fragile, wait=False, preload="off")
    assert server.wait_exit() == 1
    assert "torch.load(" in server.event("start_failed")["traceback"]


def test_a_load_that_is_killed_names_the_signal(serve, fragile):
    (fragile / "die").touch()
    server = serve(fragile, wait=False)
    assert server.wait_exit() == 1
    assert server.event("start_failed")["signal"] == "SIGKILL"


@pytest.mark.parametrize("limit_s", [0.01, 1])
def test_an_overdue_load_is_ended_and_logged_however_little_of_it_has_run(serve, tmp_path, limit_s):
    script = tmp_path / "inference.py"
    script.write_text("import time\ndef model_fn(model_dir):\n    time.sleep(3600)\n")
    server = serve(tmp_path, wait=False, load_timeout_s=limit_s)
    assert server.wait_exit() == 1
    assert "load_timeout_s" in server.event("start_failed")["message"]


def test_ping_fails_until_the_model_has_loaded_and_warmed_up(serve, fragile):
    (fragile / "hold").touch()
    (fragile / "warmup").mkdir()
    (fragile / "warmup" / "a.json").write_text('{"do": "fill_cache", "size_mb": 1}')
    server = serve(fragile, wait=False)
    wait_for((fragile / "loads").exists)
    assert (server.ping(), server.status()["state"]) == (503, "starting")
    assert server.invoke().error["code"] == "unavailable"

    (fragile / "hold").unlink()
    wait_for(lambda: server.ping() == 200)
    assert server.invoke("evaluate", expression="len(kept)").json["value"] == 1
    assert server.post(b"", path="/ping").status == 200


def test_a_warm_up_sample_that_fails_stops_the_start(serve, fragile):
    (fragile / "warmup").mkdir()
    (fragile / "warmup" / "a.json").write_text('{"do": "fail"}')
    server = serve(fragile, wait=False, preload="off")
    assert server.wait_exit() == 1
    assert "warmup/a.json failed: RuntimeError" in server.event("start_failed")["message"]


def test_workers_that_cannot_reload_fail_the_queue_and_ping_until_they_can(serve, fragile):
    server = serve(fragile, preload="imports", workers=2)
    running = [server.occupy(), server.occupy()]
    queued = [server.begin() for _ in range(50)]
    server.wait_queue(50)
    (fragile / "weights.pt").rename(fragile / "away")
    for worker in server.workers():
        os.kill(worker["pid"], signal.SIGKILL)

    assert {call.reply().error["code"] for call in running} == {"worker_died"}
    assert {call.reply().error["code"] for call in queued} == {"unavailable"}
    assert (server.ping(), server.invoke().status) == (503, 503)
    assert server.status()["state"] == "dead"
    assert "weights.pt" in server.status()["reason"]

    (fragile / "away").rename(fragile / "weights.pt")
    server.wait_state("serving")
    assert (server.ping(), server.invoke().status) == (200, 200)


def test_a_server_that_stays_dead_exits(serve, fragile):
    server = serve(fragile, preload="off", exit_after_s=0.2)
    (fragile / "weights.pt").unlink()
    server.invoke("exit_now")
    assert server.wait_exit() == 1
    assert server.events("health_changed", state="dead")


def test_a_failing_health_fn_gets_a_fresh_worker_and_then_a_failing_ping(serve, fragile):
    server = serve(fragile, health_interval_s=0.05, health_timeout_s=2)
    first = server.worker_pid()
    (fragile / "stuck_check").touch()
    assert "in health_fn" in server.event("worker_killed", pid=first)["where"]

    second = server.worker_pid()
    (fragile / "sick").touch()
    assert server.event("worker_recycled", pid=second)["reason"] == "health_check_failed"
    assert "health_fn returned False" in server.wait_state("dead")["reason"]
    assert server.ping() == 503


def test_a_worker_that_outgrows_the_container_fails_only_its_own_request(memory_limit, serve):
    server = serve(command=memory_limit(600))
    reply = server.invoke("grow_to_the_limit")
    assert (reply.status, reply.error["code"]) == (507, "out_of_memory")
    server.worker_pid()
    # At full speed, the kernel comes first if the front is held up for a few milliseconds.
    error = server.invoke("leak", size_mb=1000).error
    assert error["code"] == ("worker_died" if "OOM killer" in error["message"] else "out_of_memory")
    error = server.invoke("kill_self").error
    assert (error["code"], "OOM" in error["message"]) == ("worker_died", False)
    assert server.invoke().status == 200


def test_ping_answers_while_every_worker_holds_the_gil_and_the_queue_is_full(serve):
    server = serve(workers=2, max_queue=5)
    calls = [server.occupy("hold_gil") for _ in range(2)] + [server.begin() for _ in range(5)]
    server.wait_queue(5)
    refused = server.invoke()
    assert (refused.status, refused.error["code"]) == (503, "overloaded")
    assert "max_queue" in refused.error["message"]
    assert {server.ping() for _ in range(20)} == {200}
    assert server.status()["state"] == "serving"
    for call in calls:
        call.leave()


class TestLosingAProcess:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, serve_for_module):
        server = serve_for_module()
        server.worker_pid()
        return server

    @pytest.mark.parametrize(
        ("order", "said"),
        [
            ({"do": "exit_now"}, "exited with status 0"),
            ({"do": "kill_self"}, "killed by SIGKILL"),
            ({"do": "kill_self", "name": "SIGTERM"}, "killed by SIGTERM"),
            ({"do": "segfault"}, "killed by SIGSEGV"),
        ],
    )
    def test_a_crash_fails_its_own_request_and_no_other(self, server, order, said):
        before = server.invoke().json
        reply = server.invoke(**order)
        assert (reply.status, reply.error["code"]) == (500, "worker_died")
        assert said in reply.error["message"]
        assert said in server.event("worker_died", request_id=reply.request_id)["message"]
        after = server.invoke().json
        assert after["pid"] != before["pid"]
        assert after["loaded_in"] == before["loaded_in"]

    def test_a_native_crash_is_logged_with_its_line(self, server):
        event = server.event("request_failed", request_id=server.invoke("segfault").request_id)
        assert event["where"].endswith("in segfault")

    def test_sigbus_hints_at_shared_memory(self, server):
        reply = server.invoke("kill_self", name="SIGBUS")
        assert "/dev/shm" in server.event("request_failed", request_id=reply.request_id)["hint"]

    def test_one_bad_caller_cannot_make_the_server_dead(self, server):
        for _ in range(8):
            assert server.invoke("exit_now").error["code"] == "worker_died"
            assert server.ping() == 200
        assert not server.events("health_changed", state="dead")

    def test_a_request_sent_to_a_worker_that_never_saw_it_waits_for_the_next(self, server):
        pid = server.worker_pid()
        server.wait_ready()
        os.kill(pid, signal.SIGSTOP)
        call = server.begin()
        wait_for(lambda: server.workers()[0]["state"] != "idle")
        os.kill(pid, signal.SIGKILL)
        assert call.reply().status == 200

    def test_a_frozen_worker_is_replaced(self, server):
        pid = server.worker_pid()
        os.kill(pid, signal.SIGSTOP)
        assert server.invoke(deadline_ms=100).status == 504
        assert server.worker_pid() != pid

    def test_losing_the_template_fails_no_request(self, server, tmp_path):
        template = server.status()["template"]["pid"]
        call = server.occupy(until=tmp_path / "go")
        os.kill(template, signal.SIGKILL)
        server.event("template_died")
        (tmp_path / "go").touch()
        assert call.reply().status == 200
        assert "SIGKILL" in server.invoke("kill_self").error["message"]
        assert server.invoke().json["loaded_in"] not in (template, None)

    def test_a_frozen_template_is_replaced(self, server):
        template = server.status()["template"]["pid"]
        os.kill(template, signal.SIGSTOP)
        assert server.invoke("exit_now").error["code"] == "worker_died"
        assert server.invoke().json["loaded_in"] != template
        assert not is_running(template)
        said = "did not respond for 10 s, so it was killed"
        wait_for(lambda: any(said in each["message"] for each in server.events("start_failed")))

    @pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
    def test_losing_the_front_leaves_no_orphan_and_service_resumes(self, server, signum):
        earlier_id = server.invoke().request_id
        server.occupy("hold_gil")
        family = server.descendants()
        os.kill(server.status()["pid"], signum)
        wait_for(lambda: not any(map(is_running, family)))
        reply = server.invoke()
        assert reply.status == 200
        # Each front counts its requests from 1, so only this part keeps their ids apart.
        assert reply.request_id.partition("-")[0] != earlier_id.partition("-")[0]
