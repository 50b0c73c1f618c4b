"""A helper may hold a cancelled request's answer. Nobody else may ever get it."""

import json

import pytest

from tests.harness import is_running, make_model, wait_for
from tests.helper_service import helper_service


@pytest.fixture(scope="module")
def service():
    with helper_service() as environ:
        yield environ


@pytest.fixture
def serve_helped(serve, service, tmp_path):
    def start(kind, *, is_lazy=False, start_s=0, **settings):
        model = make_model(tmp_path / "model", "helped")
        if start_s:  # That is also how long a call may run on.
            (model / "warmup").mkdir()
            (model / "warmup" / "a.json").write_text(f'{{"token": "a", "work_s": {start_s}}}')
        environ = service | {"HELPER": kind, "HELPER_IS_LAZY": "1" * is_lazy}
        # Straight to the stage that it would fall back to, which saves an import of torch.
        return serve(model, environ=environ, **{"preload": "imports"} | settings)

    yield start
    (tmp_path / "go").touch()


def abandon(server, tmp_path, **order):
    call = server.begin(token="abandoned", started=tmp_path / "in", until=tmp_path / "go", **order)
    wait_for((tmp_path / "in").exists)
    call.leave()


@pytest.mark.parametrize(
    ("kind", "is_lazy", "reason"),
    [
        ("thread_pool", True, "on_cancel"),
        ("forked_child", True, "on_cancel"),
        ("lock_without_finally", False, "on_cancel"),
        ("queues_that_poll", False, "unsafe_to_keep"),
    ],
)
def test_a_call_that_does_not_end_costs_its_worker(serve_helped, tmp_path, kind, is_lazy, reason):
    server = serve_helped(kind, is_lazy=is_lazy)
    pid = server.invoke(token="first").json["pid"]
    abandon(server, tmp_path)
    assert server.event("worker_recycled", pid=pid)["reason"] == reason
    (tmp_path / "go").touch()
    assert [server.invoke(token=token).json["token"] for token in "abc"] == list("abc")


def test_a_handler_that_times_out_by_itself_costs_a_worker_with_helpers(serve_helped, tmp_path):
    server = serve_helped("queues_with_a_timeout", overload="queue")
    assert server.invoke(token="late", until=tmp_path / "go", deadline_ms=300).status >= 500
    (tmp_path / "go").touch()
    assert [server.invoke(token=token).json["token"] for token in "ab"] == list("ab")


def test_a_call_that_ends_within_a_starts_time_costs_no_worker(serve_helped, tmp_path):
    server = serve_helped("child_on_a_pipe", start_s=3)
    pid = server.invoke(token="first").json["pid"]
    abandon(server, tmp_path)
    server.event("request_cancelled")
    assert server.workers()[0]["state"] == "interrupted"
    (tmp_path / "go").touch()
    assert server.invoke(token="next").json == {"token": "next", "pid": pid}


@pytest.mark.parametrize(
    ("kind", "said"),
    [("queues", "the thread"), ("child_on_a_pipe", "the child"), ("socket_to_a_service", "socket")],
)
def test_a_stream_that_is_closed_early_costs_a_worker_with_helpers(serve_helped, kind, said):
    server = serve_helped(kind)
    call = server.begin(token="abandoned", streams=True)
    call.connection.getresponse().close()
    call.leave()
    assert server.invoke(token="next").json["token"] == "next"
    assert said in server.event("worker_recycled", reason="unsafe_to_keep")["message"]


def test_on_cancel_keep_interrupts_a_handler_with_helpers_and_keeps_it(serve, tmp_path):
    server = serve(on_cancel="keep")
    pid = server.worker_pid()
    call = server.begin("poll_in_a_pool", entered=tmp_path / "in", stopped=tmp_path / "stopped")
    wait_for((tmp_path / "in").exists)
    call.leave()
    assert server.worker_pid() == pid
    # The task first looks once the worker has gone on to other requests.
    server.invoke("evaluate", expression="MAY_LOOK.set()")
    wait_for((tmp_path / "stopped").exists)
    asked = server.invoke("ask_the_pool").json
    assert asked == {"cancelled": False, "pid": pid}


def test_a_thread_of_a_cancelled_request_still_sees_that_during_the_next(serve, tmp_path):
    server = serve(on_cancel="keep")
    call = server.begin("poll_in_a_thread", entered=tmp_path / "in", stopped=tmp_path / "stopped")
    wait_for((tmp_path / "in").exists)
    call.leave()
    server.worker_pid()
    assert not server.invoke("evaluate", expression="MAY_LOOK.set() or context.cancelled").json[
        "value"
    ]
    wait_for((tmp_path / "stopped").exists)


def test_an_orphan_of_an_interrupted_call_ends_with_its_worker(serve, tmp_path):
    server, pid_file = serve(), tmp_path / "pid"
    command = f"(setsid sleep 3600 & echo $! > {pid_file}.new; mv {pid_file}.new {pid_file}) &"
    call = server.begin("evaluate", expression=f"os.system({command!r}), time.sleep(3600)")
    wait_for(pid_file.exists)
    call.leave()
    wait_for(lambda: not is_running(int(pid_file.read_text())))


MICRO_BATCHING = """
import time
from pathlib import Path
from ts.handler_utils.micro_batching import MicroBatching
from ts.torch_handler.base_handler import BaseHandler

class Handler(BaseHandler):
    def initialize(self, context):
        self.handle = self.handle_batch = MicroBatching(self)

    def preprocess(self, rows):
        return [bytes(row["body"]).decode() for row in rows]

    def inference(self, texts):
        if texts[0].startswith("/"):
            Path(texts[0], "in").touch()
            while not Path(texts[0], "go").exists():
                time.sleep(0.002)
        return texts

    def postprocess(self, texts):
        return texts

handler = Handler()

def handle(rows, context):
    return handler.initialize(context) if rows is None else handler.handle(rows, context)
"""


def test_torchserves_micro_batching_never_crosses_answers(serve, tmp_path):
    model = tmp_path / "model"
    (model / "MAR-INF").mkdir(parents=True)
    (model / "MAR-INF" / "MANIFEST.json").write_text(json.dumps({"model": {"handler": "h.py"}}))
    (model / "h.py").write_text(MICRO_BATCHING)
    server = serve(model, preload="imports")
    assert server.post(b"first").body == b"first"
    call = server.send(str(tmp_path))
    wait_for((tmp_path / "in").exists)
    call.leave()
    server.event("worker_recycled", reason="on_cancel")
    (tmp_path / "go").touch()
    assert [server.post(name).body for name in (b"bob", b"carol")] == [b"bob", b"carol"]
