"""Requests that run side by side in one worker: as tasks, and on threads."""

import os
import time
from itertools import count

import pytest

from tests.harness import HANDLERS, is_running, wait_for
from tests.local_handler import torchserve_files, write_files


@pytest.fixture(scope="module")
def tasks(serve_for_module):
    return serve_for_module("waiter", max_growth_mb=100)


@pytest.fixture(scope="module")
def threads(serve_for_module):
    settings = {"max_growth_mb": 100, "max_concurrency": 32}
    return serve_for_module("waiter", environ={"WAITER": "threads"}, **settings)


@pytest.fixture(params=["tasks", "threads"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def line_of(text):
    lines = (HANDLERS / "waiter.py").read_text().splitlines()
    return f"code/inference.py:{next(n for n, line in enumerate(lines, 1) if text in line)} "


def test_32_wait_at_once_and_each_has_its_own_context_and_log_lines(either, gate):
    calls = [either.occupy(until=gate, name=f"caller {n}") for n in range(32)]
    one_more = either.begin()
    either.wait_queue(1)
    assert either.workers()[0]["concurrency"] == 32
    gate.touch()
    replies = [call.reply() for call in calls]
    assert len({reply.json["pid"] for reply in [*replies, one_more.reply()]}) == 1
    for number, reply in enumerate(replies):
        assert (reply.json["name"], reply.json["request_id"]) == (
            f"caller {number}",
            reply.request_id,
        )
        assert "predict_fn" in either.event("request", request_id=reply.request_id)["stages_ms"]
        printed = either.event("handler_output", request_id=reply.request_id)
        assert printed["message"] == f"printed for caller {number}"


def test_a_stored_context_is_each_requests_own(either, gate):
    calls = [either.occupy(until=gate, name=name, is_stored=True) for name in "abc"]
    gate.touch()
    assert [call.reply().json["name"] for call in calls] == ["a", "b", "c"]


def test_a_task_that_uses_another_requests_context_fails_and_reads_nothing(tasks, tmp_path, gate):
    first = tasks.occupy("group", until=tmp_path / "first", name="a", is_stored=True)
    second = tasks.occupy(until=gate, name="b")
    (tmp_path / "first").touch()
    assert "has used the context of another" in first.reply().error["message"]
    gate.touch()
    assert second.reply().json["name"] == "b"


@pytest.mark.parametrize("do", ["exchange", "hand_over", "share"])
def test_a_leaver_spoils_nothing_that_requests_share(tasks, do, gate):
    cancellations = len(tasks.events("request_cancelled"))
    tasks.occupy(do, until=gate, name="alice", key=str(gate)).leave()
    wait_for(lambda: len(tasks.events("request_cancelled")) > cancellations)
    bob = tasks.begin(do, name="bob", key=str(gate))
    gate.touch()
    assert bob.reply().json["name"] == "bob"


def test_one_requests_autocast_does_not_reach_another(either, gate):
    inside = either.occupy("autocast", until=gate)
    other = either.invoke().json
    assert (other["dtype"], other["autocast_dtype"]) == ("torch.float32", "torch.bfloat16")
    gate.touch()
    assert inside.reply().json["dtype"] == "torch.float16"


def test_an_error_is_only_its_own_callers(either, gate):
    other = either.occupy(until=gate)
    assert either.invoke("refuse").status == 400
    assert "predict_fn raised RuntimeError" in either.invoke("raise").error["message"]
    gate.touch()
    assert other.reply().json["pid"] == either.worker_pid()


def test_threads_have_the_modes_of_the_load(threads):
    assert not threads.invoke().json["has_graph"]


def test_a_modes_decorator_covers_an_async_function_and_no_other(tasks, gate):
    decorated = tasks.occupy("decorated", until=gate)
    assert tasks.invoke().json["has_graph"]
    gate.touch()
    assert not decorated.reply().json["has_graph"]


@pytest.mark.parametrize(
    ("kind", "do"), [("tasks", "wait"), ("tasks", "stream"), ("threads", "poll")]
)
def test_a_caller_that_leaves_stops_only_its_own_request(request, kind, do, gate, tmp_path):
    server = request.getfixturevalue(kind)
    other = server.occupy(until=gate)
    server.occupy(do, until=gate if kind == "tasks" else tmp_path, ended=tmp_path / "ended").leave()
    wait_for((tmp_path / "ended").exists)
    gate.touch()
    assert other.reply().json["pid"] == server.worker_pid()


def test_an_async_generator_streams(tasks, gate):
    response = tasks.occupy("stream", until=gate).connection.getresponse()
    assert response.read(6) == b"first "
    gate.touch()
    assert response.read() == b"last"


@pytest.mark.parametrize("do", ["shield", "write"])
def test_a_task_is_not_cancelled_in_a_shield_or_in_mid_file(tasks, do, gate, tmp_path):
    files = {name: tmp_path / name for name in ("ended", "finished", "file")}
    cancellations = len(tasks.events("request_cancelled"))
    tasks.occupy(do, until=gate, **files).leave()
    wait_for(lambda: len(tasks.events("request_cancelled")) > cancellations)
    pid = tasks.worker_pid()
    assert not files["ended"].exists()
    gate.touch()
    wait_for(files["ended"].exists)
    assert files["finished"].exists() if do == "shield" else files["file"].read_text() == "whole"
    os.kill(pid, 9)  # It would protect the next tests' work too.
    tasks.event("worker_died", pid=pid)


def test_a_deadline_names_the_line_that_its_own_request_was_at(either, request, gate):
    other = either.occupy("autocast", until=gate)
    reply = either.invoke("wait", until=gate, deadline_ms=1000)
    assert reply.status == 504
    event = either.event("request_failed", request_id=reply.request_id)
    is_async = request.node.callspec.id == "tasks"
    assert event["where"].startswith(line_of("# waits" if is_async else "# blocks"))
    gate.touch()
    assert other.reply().status == 200


@pytest.mark.parametrize(("kind", "do"), [("tasks", "thread"), ("threads", "wait")])
def test_a_thread_that_runs_on_costs_its_worker_but_no_other_request(
    request, kind, do, gate, tmp_path
):
    server = request.getfixturevalue(kind)
    pid = wait_for(lambda: (w := server.workers()) and len(w) == 1 and server.worker_pid())
    other = server.occupy(until=gate)
    server.occupy(do, until=tmp_path / "never", ended=tmp_path / "ended").leave()
    wait_for(lambda: server.worker_pid() != pid, "a replacement, while the other still runs")
    assert not (tmp_path / "ended").exists()
    gate.touch()
    assert other.reply().json["pid"] == pid
    assert server.event("worker_recycled", pid=pid)["reason"] == "on_cancel"
    wait_for(lambda: not is_running(pid))


def test_a_task_that_blocks_the_loop_is_named_and_interrupted(tasks, tmp_path):
    pid = tasks.worker_pid()
    reply = tasks.invoke("block", until=tmp_path / "never", deadline_ms=1000)
    event = tasks.event("request_failed", request_id=reply.request_id)
    assert event["where"].startswith(line_of("# blocks"))
    wait_for(lambda: not is_running(pid))
    assert tasks.worker_pid() != pid


def test_a_crash_fails_what_was_running_and_runs_none_of_it_again(either, gate):
    other = either.occupy(until=gate)
    assert either.invoke("crash").error["code"] == "worker_died"
    assert other.reply().error["code"] == "worker_died"
    assert either.invoke().status == 200


def test_a_worker_that_is_never_idle_is_still_recycled_for_a_leak(either, tmp_path):
    pid = either.worker_pid()
    gates = (tmp_path / str(number) for number in count())
    gate = next(gates)
    held = either.occupy(until=gate)
    for _ in range(30):
        earlier, earlier_gate, gate = held, gate, next(gates)
        held = either.begin("wait", until=gate, leak_mb=10)
        earlier_gate.touch()
        assert earlier.reply().status == 200
    gate.touch()
    assert held.reply().json["pid"] != pid
    assert either.event("worker_recycled", pid=pid)["reason"] == "host_growth"


def test_the_handlers_own_tasks_run_between_requests(tasks):
    before = tasks.invoke("tick").json["ticks"]
    calls = count(1)
    # Each request gives the task a turn or two by itself.
    wait_for(lambda: time.sleep(0.2) or tasks.invoke().json["ticks"] > before + 10 * next(calls))


def test_torchserves_async_communication(serve, tmp_path):
    handler = """
        import asyncio
        from ts.handler_utils.utils import send_intermediate_predict_response as send

        class Handler:
            async def initialize(self, context):
                await asyncio.sleep(0)
                self.both = asyncio.Barrier(2)
                self.loop = asyncio.get_running_loop()  # As an aiohttp session does.

            async def handle(self, data, context):
                assert self.loop is asyncio.get_running_loop()
                context.word = data[0]["body"].decode()
                await self.both.wait()
                send([context.word], context.request_ids, "", 200, context)
                await self.both.wait()
                return [context.word.upper()]
    """
    config = "asyncCommunication: true\nbatchSize: 8"
    server = serve(write_files(tmp_path, torchserve_files(handler, config)))
    calls = [server.send(word, "application/octet-stream") for word in (b"a", b"b")]
    assert [call.reply().body for call in calls] == [b"aA", b"bB"]


def test_a_sample_and_a_batch_each_run_in_one_task(serve, tmp_path):
    script = """
        import asyncio

        async def model_fn(model_dir):
            return {"background": asyncio.create_task(asyncio.sleep(3600))}

        async def words():
            task = asyncio.current_task()
            yield "one "
            assert asyncio.current_task() is task
            yield "task"

        async def batch_predict_fn(items, model):
            return [words() for _ in items]
    """
    server = serve(write_files(tmp_path, {"code/inference.py": script, "warmup/a.json": "[1]"}))
    assert server.post("[1]", "application/json").body == b"one task"
