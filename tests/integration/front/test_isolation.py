"""Neither one caller nor one model of a store can hurt another."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import Call, is_running, make_model, wait_for
from tests.local_handler import JSON, write_files

MB = 2**20
LABELS = """
    import pathlib, tempfile
    def labels(): return pathlib.Path(tempfile.gettempdir(), "labels")
    def model_fn(model_dir, context): labels().write_text(context.model_name)
    def predict_fn(data, model): return [labels().read_text()]
"""
GATED = """
    import pathlib, time
    def model_fn(model_dir):
        while not pathlib.Path(model_dir, "go").exists(): time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for name in ("a", "b"):
        make_model(store / name, "puppet")
    scripts = {"birds": LABELS, "trees": LABELS, "gated": GATED}
    scripts["absurd"] = "import numpy; numpy.ones((10**7, 10**7))"
    return write_files(store, {f"{name}/inference.py": text for name, text in scripts.items()})


@pytest.fixture(scope="module")
def server(serve_for_module, store):
    server = serve_for_module(store, multi_model=True, max_queue_mb=200)
    assert [predict(server, name).status for name in "ab"] == [200, 200]
    return server


def predict(server, name, headers=None):
    return server.post('{"do": "identify"}', JSON, path=f"/predictions/{name}", headers=headers)


def test_a_flood_of_uploads_for_one_model_leaves_room_for_another_and_for_small_calls(
    server, tmp_path
):
    running = server.occupy(model="a", until=tmp_path / "go")
    flood = []
    for count in (1, 2, 3):
        flood.append(server.send(bytes(30 * MB), path="/models/a/invoke"))
        server.wait_queue(count)  # What has been sent may still be in the socket's buffers.
    surplus = [server.send(bytes(30 * MB), path="/models/a/invoke") for _ in range(4)]
    small = server.begin(model="a")
    assert len(server.post(bytes(30 * MB), path="/models/b/invoke").body) == 30 * MB
    assert [call.reply().status for call in surplus] == [503] * 4
    (tmp_path / "go").touch()
    assert (running.reply().status, small.reply().status) == (200, 200)
    assert [call.reply().status for call in flood] == [200] * 3


def test_a_slow_reader_of_a_long_stream_holds_no_worker(server):
    slow = server.begin("stream", model="a", chunks=24, size=MB).connection.getresponse()
    assert server.invoke(model="a").status == 200
    assert len(slow.read()) == 24 * MB


def test_a_million_tiny_chunks_arrive_whole(server):
    with server.connect() as sock:
        head = b"POST /models/a/invoke HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n"
        sock.sendall(head + b"Connection: close\r\n\r\n" + b"1\r\nx\r\n" * MB + b"0\r\n\r\n")
        assert sock.makefile("rb").read().partition(b"\r\n\r\n")[2] == b"x" * MB


def test_a_caller_that_expects_100_continue_gets_it(server):
    with server.connect() as sock:
        head = b"POST /models/a/invoke HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n"
        sock.sendall(head + b"Expect: 100-continue\r\n\r\n")
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(b"x")
        assert sock.recv(100).startswith(b"HTTP/1.1 200")


def test_a_stream_that_was_read_to_its_last_chunk_is_logged_as_a_success(server, tmp_path):
    call = server.begin("stream", model="a", chunks=1, until=tmp_path / "go")
    response = call.connection.getresponse()
    response.readline()
    call.connection.sock.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: any(worker["state"] == "interrupted" for worker in server.workers()))
    (tmp_path / "go").touch()
    event = server.event(request_id=response.headers["X-Request-Id"])
    assert (event["event"], event["status"]) == ("request", 200)
    call.leave()


def test_a_stream_that_ends_because_its_caller_left_is_no_success(server):
    call = server.begin("stream_until_cancelled", model="a")
    (response := call.connection.getresponse()).readline()
    call.connection.sock.shutdown(socket.SHUT_RDWR)
    assert server.event(request_id=response.headers["X-Request-Id"])["event"] == "request_cancelled"
    call.leave()


def test_each_model_has_a_temporary_folder_of_its_own(server):
    names = ["birds", "trees", "birds"]
    assert [predict(server, name).json[0] for name in names] == names


def test_a_load_that_could_never_fit_evicts_nothing(server):
    assert predict(server, "absurd").status == 507
    assert not server.events("model_unloaded", reason="evicted")


def test_a_callers_own_deadline_holds_while_a_model_loads(server, store):
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "deadline_ms=200"}
    sent_at = time.monotonic()
    assert predict(server, "gated", headers).error["code"] == "model_loading"
    assert time.monotonic() - sent_at < 50  # The server's own deadline is 58 s.
    (store / "gated" / "go").touch()


def test_an_unload_waits_for_a_stream_that_outlasts_the_deadline(serve, store):
    """The stream spends that time waiting for its reader, when no chunk can be overdue."""
    server = serve(store, multi_model=True, deadline_s=1, max_queue_mb=4, stall_s=3600)
    server.load("a")
    stream = server.begin("stream", model="a", chunks=40, size=MB).connection.getresponse()
    unloading = Call(server.port, "DELETE", "/models/a")
    wait_for(lambda: server.get("/models/a").status == 404, "the unload to begin")
    time.sleep(1.8)
    assert [worker["state"] for worker in server.workers()] == ["busy"]
    assert (stream.read() == b"x" * 40 * MB, unloading.reply().status) == (True, 200)


def test_a_store_whose_front_was_restarted_goes_on_answering(server):
    os.kill(front := server.status()["pid"], signal.SIGKILL)
    wait_for(lambda: not is_running(front))
    assert (server.ping(), predict(server, "a").status) == (200, 200)


def test_nothing_that_outgrows_the_container_harms_a_neighbour(
    memory_limit, serve, store, tmp_path
):
    server = serve(store, multi_model=True, command=memory_limit(900))
    server.load("a"), server.load("b")
    neighbour = server.occupy(model="b", until=tmp_path / "go")

    reply = server.invoke("give", model="a", expression="(bytes(1000 * MB), 'a/b')")
    assert (reply.status, "free memory" in reply.error["message"]) == (507, True)
    reply = server.invoke("grow_to_the_limit", model="a")
    assert (reply.status, "was stopped" in reply.error["message"]) == (507, True)
    with ThreadPoolExecutor(30) as callers:
        upload = lambda _: server.post(bytes(30 * MB), path="/models/b/invoke").status  # noqa: E731
        uploads = [callers.submit(upload, each) for each in range(30)]
        wait_for(lambda: sum(each.done() for each in uploads) >= 25)
        (tmp_path / "go").touch()
    assert {each.result() for each in uploads} == {200, 503}
    assert json.loads(neighbour.reply().body)["pid"] == server.invoke(model="b").json["pid"]
