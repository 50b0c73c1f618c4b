"""SIGTERM, and the duties of PID 1."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.harness import STOKER, is_running, wait_for


def assert_stops_cleanly(server, family):
    assert server.wait_exit() == 0
    assert not any(map(is_running, family))


def test_accepted_requests_finish_while_ping_says_draining(serve, tmp_path):
    server = serve()
    server.invoke("start_children", pids=tmp_path / "pids")
    running, queued = server.occupy(until=tmp_path / "go"), server.begin()
    server.wait_queue(1)
    family = server.descendants()
    assert set(json.loads((tmp_path / "pids").read_text())) < set(family)

    server.process.terminate()
    server.wait_state("draining")
    assert server.ping() == 503
    assert server.invoke().error["code"] == "unavailable"
    (tmp_path / "go").touch()
    assert (running.reply().status, queued.reply().status) == (200, 200)
    assert_stops_cleanly(server, family)


def test_an_endless_call_gets_a_503_when_the_time_to_drain_is_up(serve):
    server = serve(drain_s=0.3)
    call, family = server.occupy("hold_gil"), server.descendants()
    server.process.terminate()
    reply = call.reply()
    assert (reply.status, reply.error["code"]) == (503, "unavailable")
    assert_stops_cleanly(server, family)
    assert server.events("request_failed", request_id=reply.request_id)


def test_sigterm_during_the_load_does_not_wait_for_it(serve, fragile):
    (fragile / "hold").touch()
    server = serve(fragile, wait=False)
    wait_for((fragile / "loads").exists)
    family = server.descendants()
    server.process.terminate()
    assert_stops_cleanly(server, family)


def test_sigterm_at_the_very_start_is_not_lost(serve):
    server = serve(wait=False, drain_s=3600)
    server.event("server_started")
    server.process.terminate()
    assert server.wait_exit() == 0


@pytest.mark.parametrize("with_front", [False, True])
def test_nothing_outlives_a_killed_server(serve, tmp_path, with_front):
    server = serve()
    if not with_front:  # It takes a process of ours to find those that left their group.
        server.invoke("start_children", pids=tmp_path / "pids")
    server.occupy("hold_gil")
    family, front = server.descendants(), server.status()["pid"]
    server.process.kill()
    if with_front:
        os.kill(front, signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, family)))


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(serve):
    unshare = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    if subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("cannot make a PID namespace")
    server = serve(command=(*unshare, *STOKER))
    (pid_1,) = psutil.Process(server.process.pid).children()
    before = set(server.descendants())
    server.invoke("evaluate", expression="[os.system('sleep 0.01 &') for _ in range(5)]")
    wait_for(lambda: set(server.descendants()) == before)
    pid_1.terminate()
    assert server.wait_exit() == 0


def test_replies_and_uploads_that_are_on_their_way_are_waited_for(serve):
    server, body = serve(stall_s=60), bytes(30 * 2**20)
    download = server.send(body).connection.getresponse()
    with server.connect() as upload:
        upload.sendall(b"POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nx")
        worker = server.worker_pid()
        server.process.terminate()
        wait_for(lambda: not is_running(worker))
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(1)
        upload.sendall(b"x")
        assert upload.recv(100).startswith(b"HTTP/1.1 503")
    assert download.read() == body
    assert server.wait_exit() == 0
