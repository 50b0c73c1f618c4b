"""Deadlines, and each rung of the ladder that stops work which nobody is waiting for."""

import json
import socket

import pytest

from tests.harness import STOKER, is_running, make_model, wait_for


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    """It keeps its worker. Its start is slow, since that is how long a handler gets to stop."""
    model = make_model(tmp_path_factory.mktemp("model"), "puppet")
    (model / "warmup").mkdir()
    (model / "warmup" / "quick.json").write_text('{"do": "recall"}')
    (model / "warmup" / "slow.json").write_text('{"do": "sleep", "seconds": 2}')
    return serve_for_module(model, overload="queue", on_cancel="keep")


@pytest.fixture(scope="module")
def with_defaults(serve_for_module):
    server = serve_for_module()
    server.worker_pid()
    return server


@pytest.fixture
def impatient(with_defaults):
    with_defaults.invoke("sleep", seconds=0.6)  # Ends any doubling of the grace period.
    return with_defaults


def leave_once_it_exists(path, call):
    wait_for(path.exists)
    call.leave()


@pytest.mark.parametrize("work", ["spin", "sleep"])
def test_work_stops_when_its_caller_leaves_and_the_model_stays_loaded(server, work):
    pid = server.worker_pid()
    earlier = len(server.events("request_cancelled"))
    server.occupy(work).leave()
    assert server.worker_pid() == pid
    (event,) = wait_for(lambda: server.events("request_cancelled")[earlier:])
    assert "in predict_fn" in event["stack"]
    assert f"in {'sleep' if work == 'spin' else 'spin'}" not in event["stack"]


def test_a_queued_request_whose_caller_leaves_never_starts(server, tmp_path):
    running = server.occupy(until=tmp_path / "go")
    queued = server.begin(started=tmp_path / "started")
    server.wait_queue(1)
    queued.leave()
    server.wait_queue(0)
    (tmp_path / "go").touch()
    assert (running.reply().status, server.invoke().status) == (200, 200)
    assert not (tmp_path / "started").exists()


def test_an_overdue_request_gets_a_504_and_an_event_that_explains_it(server):
    pid = server.worker_pid()
    reply = server.invoke("spin", deadline_ms=1000)
    assert (reply.status, reply.error["code"]) == (504, "deadline_exceeded")
    assert reply.error["request_id"] == reply.request_id
    assert server.worker_pid() == pid

    event = server.event("request_failed", request_id=reply.request_id)
    assert "in spin" in event["stack"]
    assert event["where"].startswith("code/inference.py:")
    assert list(event["stages_ms"]) == ["input_fn", "predict_fn"]
    assert event["queue_ms"] + sum(event["stages_ms"].values()) <= event["total_ms"] + 1
    assert event["total_ms"] >= 1000
    assert event["memory"]["host_mb"] > 50


def test_the_deadline_runs_from_arrival_and_expiry_in_the_queue_costs_no_worker(server, tmp_path):
    pid = server.worker_pid()
    running = server.occupy(until=tmp_path / "go")
    queued = [server.begin(started=tmp_path / "started", deadline_ms=300) for _ in range(4)]
    for call in queued:
        assert "before a worker was free" in call.reply().error["message"]
    (tmp_path / "go").touch()
    assert running.reply().json["pid"] == server.worker_pid() == pid
    assert not (tmp_path / "started").exists()


def test_except_exception_does_not_swallow_it_and_finally_runs_undisturbed(server, tmp_path):
    pid = server.worker_pid()
    assert server.invoke("catch_exception", tidied=tmp_path / "t", deadline_ms=1000).status == 504
    assert server.worker_pid() == pid
    assert (tmp_path / "t").exists()


def test_an_error_raised_after_the_504_is_still_logged(server):
    reply = server.invoke("fail_when_interrupted", deadline_ms=1000)
    assert "nobody is waiting" in server.event("late_error", request_id=reply.request_id)["message"]


def test_a_shielded_block_finishes_and_nothing_after_it_starts(server, tmp_path):
    pid, paths = server.worker_pid(), {n: tmp_path / n for n in ("entered", "finished", "went_on")}
    leave_once_it_exists(paths["entered"], server.begin("shielded", **paths))
    assert server.worker_pid() == pid
    assert paths["finished"].exists()
    assert not paths["went_on"].exists()


def test_an_import_is_left_to_finish(server, tmp_path):
    (tmp_path / "slow_module.py").write_text(
        "import pathlib, time, puppet, __main__\n"
        "pathlib.Path(__file__).with_name('entered').touch()\n"
        "puppet.await_cancellation(__main__.context)\n"
        "time.sleep(0.05)\n"
        "is_whole = True\n"
    )
    pid = server.worker_pid()
    leave_once_it_exists(tmp_path / "entered", server.begin("import_slowly", folder=tmp_path))
    after = server.invoke("evaluate", expression="sys.modules['slow_module'].is_whole")
    assert after.json == {"value": True, "pid": pid}


def test_logging_is_left_to_finish(server, tmp_path):
    pid, paths = server.worker_pid(), {name: tmp_path / name for name in ("entered", "finished")}
    leave_once_it_exists(paths["entered"], server.begin("log_slowly", **paths))
    assert server.worker_pid() == pid
    assert paths["finished"].exists()


def test_a_compilation_is_left_to_finish(serve, tmp_path):
    server, paths = (
        serve(on_cancel="keep"),
        {name: tmp_path / name for name in ("entered", "finished")},
    )
    server.invoke("evaluate", expression="torch.compile(abs, backend='eager')(-1)")
    leave_once_it_exists(paths["entered"], server.begin("compile_slowly", **paths))
    wait_for(paths["finished"].exists)
    assert server.invoke().status == 200


def test_an_event_loop_is_interrupted_at_the_cost_of_its_worker(impatient, tmp_path):
    pid, entered = impatient.worker_pid(), tmp_path / "in"
    leave_once_it_exists(entered, impatient.begin("await_for_ever", entered=entered))
    assert impatient.worker_pid() != pid
    assert impatient.event("worker_recycled", pid=pid)["reason"] == "on_cancel"


def test_a_handler_that_polls_keeps_its_worker(impatient):
    pid = impatient.worker_pid()
    impatient.occupy("await_cancellation").leave()
    assert impatient.worker_pid() == pid


def test_an_interrupted_worker_ends_as_a_script_does(impatient, tmp_path):
    hook = f"__import__('atexit').register(Path({str(tmp_path)!r}, 'hook').touch)"
    impatient.invoke("evaluate", expression=f"{hook} and None")
    # Just over one repeat of the signal, since the kill follows it by only half a second.
    impatient.occupy("catch_exception", tidied=tmp_path / "finally", tidying_s=0.06).leave()
    impatient.worker_pid()
    assert {path.name for path in tmp_path.iterdir()} == {"hook", "finally"}


def test_a_unique_temporary_file_is_no_reason_to_run_on(impatient):
    pid = impatient.worker_pid()
    impatient.occupy("give", expression="tempfile.NamedTemporaryFile(), time.sleep(3600)").leave()
    assert impatient.invoke(deadline_ms=30_000).json["pid"] != pid


def test_a_worker_that_has_used_a_shield_is_left_to_finish_but_not_for_another_threads(
    impatient, tmp_path
):
    pid = impatient.invoke("shield_nothing", in_a_thread=True).json["pid"]
    impatient.occupy().leave()
    assert impatient.invoke(deadline_ms=30_000).json["pid"] != pid

    impatient.invoke("sleep", seconds=0.6)
    pid = impatient.invoke("shield_nothing").json["pid"]
    impatient.occupy(until=tmp_path / "go").leave()
    wait_for(
        lambda: any(w["state"] == "interrupted" and w["state_s"] > 1.5 for w in impatient.workers())
    )
    (tmp_path / "go").touch()
    assert impatient.worker_pid() == pid
    impatient.invoke("exit_now")


def test_torchs_modes_are_put_back(server, tmp_path):
    pid = server.worker_pid()
    leave_once_it_exists(tmp_path / "in", server.begin("switch_modes", entered=tmp_path / "in"))
    modes = "torch.is_grad_enabled(), torch.is_autocast_enabled('cpu')"
    assert server.invoke("evaluate", expression=modes).json == {"value": [True, False], "pid": pid}


def test_a_thread_that_goes_on_working_costs_its_worker(impatient, tmp_path):
    pid = impatient.worker_pid()
    leave_once_it_exists(tmp_path / "in", impatient.begin("start_thread", entered=tmp_path / "in"))
    assert impatient.worker_pid() != pid


@pytest.mark.parametrize("then", ["sleep", "hold_gil", "exit_now"])
def test_nothing_that_a_handler_starts_outlives_its_worker(impatient, tmp_path, then):
    pid = impatient.worker_pid()
    call = impatient.begin("start_children", pids=tmp_path / "pids", then=then)
    leave_once_it_exists(tmp_path / "pids", call)
    assert impatient.worker_pid() != pid
    assert not any(map(is_running, json.loads((tmp_path / "pids").read_text())))


def test_daemons_are_found_where_rlimit_locks_cannot_be_set(serve, tmp_path):
    """As under gVisor."""
    server = serve(command=("prlimit", "--locks=100:100", *STOKER))
    server.invoke("start_children", pids=tmp_path / "pids", then="exit_now")
    server.worker_pid()
    assert not any(map(is_running, json.loads((tmp_path / "pids").read_text())))


def test_a_hang_in_native_code_is_logged_with_its_stack_and_killed(impatient):
    before = impatient.invoke().json
    reply = impatient.invoke("hold_gil", deadline_ms=1000)
    assert reply.status == 504
    assert "in hold_gil" in impatient.event("request_failed", request_id=reply.request_id)["where"]
    after = impatient.invoke().json
    assert not is_running(before["pid"])
    assert after["loaded_in"] == before["loaded_in"]
    assert "native code" in impatient.event("worker_killed", pid=before["pid"])["message"]


def test_a_handler_that_swallows_everything_is_killed_and_never_overlapped(impatient, tmp_path):
    for _ in range(2):
        impatient.worker_pid()
        assert impatient.invoke("swallow", trace=tmp_path / "trace", deadline_ms=1000).status == 504
    first, second = (int(line.split()[1]) for line in (tmp_path / "trace").read_text().splitlines())
    assert first != second
    assert not is_running(first)


def test_a_pipelined_request_is_not_taken_for_a_disconnect(server, tmp_path):
    def request(**order):
        body = json.dumps(order, default=str).encode()
        head = "POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
        return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body

    with server.connect() as sock:
        sock.sendall(request(do="wait", started=tmp_path / "in", until=tmp_path / "go"))
        wait_for((tmp_path / "in").exists)
        sock.sendall(request(do="sleep", started=tmp_path / "second") + request(do="identify"))
        server.ping()
        (tmp_path / "go").touch()
        assert sock.recv(100).startswith(b"HTTP/1.1 200")
        wait_for((tmp_path / "second").exists)
        sock.shutdown(socket.SHUT_WR)
        assert server.invoke().status == 200


def test_loading_has_a_limit_of_its_own_and_may_outlast_the_deadline(serve, fragile):
    (fragile / "slow").write_text("1.5")
    server = serve(fragile, preload="off", deadline_s=1)
    assert server.invoke("hold_gil").status == 504
    assert server.event("worker_ready", worker=2)["start_ms"] > 1500
    assert server.invoke().status == 200
    assert not server.events("start_failed")


def test_a_call_may_outlast_gunicorns_own_timeout(server):
    assert server.invoke("sleep", seconds=12).status == 200


def test_on_cancel_replace_starts_a_fresh_worker(serve):
    server = serve(on_cancel="replace")
    pid = server.worker_pid()
    server.occupy("sleep").leave()
    assert server.worker_pid() != pid


def test_on_cancel_finish_lets_work_run_to_the_servers_deadline_and_no_further(serve, tmp_path):
    server = serve(on_cancel="finish", deadline_s=4, deadline_from="start")
    server.occupy("spin", until=tmp_path / "go", finished=tmp_path / "finished").leave()
    server.event("request_cancelled")
    (tmp_path / "go").touch()
    wait_for((tmp_path / "finished").exists)

    server.occupy("spin", deadline_ms=2000).leave()
    assert server.invoke().status == 200


def test_a_caller_cannot_lengthen_its_deadline(server):
    reply = server.invoke("evaluate", expression="context.remaining_s", deadline_ms=10**9)
    assert 0 < reply.json["value"] < 58


def test_a_shield_holds_across_a_yield(server, tmp_path):
    pid, call = server.worker_pid(), server.begin("shielded_stream", finished=tmp_path / "finished")
    call.connection.getresponse().close()
    call.leave()
    assert server.worker_pid() == pid
    assert (tmp_path / "finished").exists()
