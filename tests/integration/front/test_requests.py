"""Whatever a caller sends, it gets a clear answer and the log gets an event. No worker suffers."""

import http.client
import json
import os
import re
import resource
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.harness import STOKER, Reply, wait_for

MB = 2**20
HEAD = b"POST /invocations HTTP/1.1\r\nHost: a\r\n"


@pytest.fixture(scope="module")
def shared_server(serve_for_module):
    return serve_for_module(max_payload_mb=20, max_queue_mb=30, stall_s=2, overload="queue")


@pytest.fixture
def server(shared_server):
    pid = shared_server.worker_pid()
    yield shared_server
    assert shared_server.worker_pid() == pid


def read_reply(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return Reply(response.status, response.headers, response.read())


def assert_refused(server, reply, status, code, said):
    assert (reply.status, reply.error["code"]) == (status, code)
    assert said in reply.error["message"]
    assert server.event("request_failed", request_id=reply.error["request_id"])["code"] == code


def test_an_empty_body_is_named_as_the_cause(server):
    assert_refused(server, server.post(b"", "application/json"), 400, "bad_input", "was empty")


def test_a_value_error_from_input_fn_is_the_callers_fault_but_not_from_predict_fn(server):
    reply = server.post(b"{", "application/json")
    assert_refused(server, reply, 400, "bad_input", "line 1")
    assert "in input_fn" in server.event(request_id=reply.request_id)["traceback"]
    reply = server.invoke("fail", kind="ValueError")
    assert_refused(server, reply, 500, "handler_error", "predict_fn raised ValueError: it broke")


@pytest.mark.parametrize("kind", ["SystemExit", "KeyboardInterrupt", "StopIteration"])
def test_no_exception_ends_a_worker(server, kind):
    assert_refused(server, server.invoke("fail", kind=kind), 500, "handler_error", kind)


@pytest.mark.parametrize(
    "text", ["x" * 100_000, "\x00\ud800\U0001f525" * 3000], ids=["long", "odd"]
)
def test_an_error_fits_what_sagemaker_relays_and_has_no_traceback(server, text):
    reply = server.invoke("fail", text=text)
    assert len(reply.body) <= 2048
    assert "Traceback" not in reply.error["message"]
    assert "in fail" in server.event("request_failed", request_id=reply.request_id)["traceback"]


@pytest.mark.parametrize("size", [0, 1, 65_536, MB, 9 * MB + 1])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_arrives_whole(server, size, is_chunked):
    body = os.urandom(size)
    chunks = (body[start : start + 100_000] for start in range(0, size, 100_000))
    assert server.post(chunks if is_chunked else body).body == body


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_oversized_body_gets_a_413_and_not_a_reset(server, is_chunked):
    chunks = [bytes(MB)] * 25
    reply = server.post(iter(chunks) if is_chunked else b"".join(chunks))
    assert_refused(server, reply, 413, "payload_too_large", "max_payload_mb")


def test_a_huge_declared_size_is_refused_before_any_of_it_is_sent(server):
    with server.connect() as sock:
        sock.sendall(HEAD + b"Content-Length: 1000000000000\r\n\r\n")
        assert_refused(server, read_reply(sock), 413, "payload_too_large", "20 MB")


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (HEAD + b"Content-Length: 100\r\n\r\nabc", "declared 100 bytes"),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n10\r\nabc", "cut short"),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n", "cut short"),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\nzz\r\nabc", "wrongly chunked"),
        (HEAD + b"Content-Le", "within the request's headers"),
        (HEAD + b"Content-Length: -1\r\n\r\n", "Not a valid HTTP"),
        (HEAD + b"Content-Type: text/csv\r\nContent-Type: image/png\r\n\r\n", "Not a valid HTTP"),
        (HEAD + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", "Not a valid HTTP"),
        (b"GET /ping\xff HTTP/1.1\r\nHost: a\r\n\r\n", "Not a valid HTTP"),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", "Not a valid HTTP"),
    ],
)
def test_a_truncated_or_garbled_request_gets_a_400(server, sent, said):
    with server.connect() as sock:
        sock.sendall(sent)
        sock.shutdown(socket.SHUT_WR)
        assert_refused(server, read_reply(sock), 400, "bad_input", said)


def test_stalled_requests_get_a_408_and_hold_nobody_up(server):
    stalls = [
        HEAD + b"Content-Le",
        HEAD + b"Content-Length: 100\r\n\r\nabc",
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n10\r\nabc",
    ]
    with ExitStack() as stack:
        socks = [stack.enter_context(server.connect()) for _ in range(300)]
        for index, sock in enumerate(socks):
            sock.sendall(stalls[index % 3])
        assert (server.ping(), server.invoke().status) == (200, 200)
        for sock in socks:
            assert_refused(server, read_reply(sock), 408, "request_timeout", "stalled")


def test_the_deadline_covers_the_upload(server):
    with server.connect() as sock:
        attributes = b"X-Amzn-SageMaker-Custom-Attributes: a=b, deadline_ms=50; c\r\n"
        sock.sendall(HEAD + attributes + b"Content-Length: 100\r\n\r\nabc")
        assert_refused(server, read_reply(sock), 504, "deadline_exceeded", "declared 100 bytes")


@pytest.mark.parametrize("value", ["soon", 0, -5, "nan"])
def test_a_senseless_deadline_ms_is_refused(server, value):
    assert_refused(server, server.invoke(deadline_ms=str(value)), 400, "bad_input", "deadline_ms")


def test_the_queue_is_bounded_in_bytes(server, tmp_path):
    running, queued = server.occupy(until=tmp_path / "go"), server.send(bytes(19 * MB))
    server.wait_queue(1)
    assert_refused(server, server.post(bytes(19 * MB)), 503, "overloaded", "max_queue_mb")
    (tmp_path / "go").touch()
    assert (running.reply().status, queued.reply().status) == (200, 200)
    assert server.post(bytes(19 * MB)).status == 200


def test_a_caller_that_does_not_read_its_reply_holds_no_worker(server):
    seen = len(server.events("connection_dropped"))
    call = server.send(bytes(19 * MB))
    assert server.invoke().status == 200
    wait_for(lambda: len(server.events("connection_dropped")) > seen)
    call.leave()


def test_each_of_many_callers_gets_its_own_answer(server):
    def call(number):
        expression = f"[{number}, context.custom_attributes, context.request_id]"
        body = json.dumps({"do": "evaluate", "expression": expression})
        headers = {"X-Amzn-SageMaker-Custom-Attributes": f"caller={number}"}
        reply = server.post(body, "application/json", headers=headers)
        return reply.json["value"] == [number, f"caller={number}", reply.request_id]

    with ThreadPoolExecutor(64) as pool:
        assert all(pool.map(call, range(500)))


def test_a_connection_is_kept_alive_after_an_error(server):
    with server.connect() as sock:
        sock.sendall(b"POST /nowhere HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc")
        assert_refused(server, read_reply(sock), 404, "not_found", "/invocations")
        sock.sendall(b"GET /invocations HTTP/1.1\r\nHost: a\r\n\r\n")
        assert_refused(server, read_reply(sock), 405, "method_not_allowed", "POST")


def test_a_handler_cannot_split_or_misframe_a_reply(server):
    def with_header(name, value):
        expression = f"context.set_response_header(0, {name!r}, {value!r})"
        return server.invoke("evaluate", expression=expression)

    assert_refused(server, with_header("X-A", "a\r\nX-B: b"), 500, "handler_error", "X-A")
    assert with_header("Content-Length", "1").json["value"] is None
    assert with_header("X-A", "a").headers["X-A"] == "a"


@pytest.mark.parametrize("name", ["Date", "x-request-id"])
@pytest.mark.parametrize("path", ["/invocations", "/predictions/model"])
def test_a_header_of_the_servers_is_sent_once_whatever_the_handler_sets(server, name, path):
    order = {"do": "evaluate", "expression": f"context.set_response_header(0, {name!r}, 'mine')"}
    (value,) = server.post(json.dumps(order), "application/json", path=path).headers.get_all(name)
    assert value != "mine"


def test_the_deadline_covers_a_head_that_trickles_in(serve):
    server = serve(deadline_s=0.3, stall_s=3600)
    with server.connect() as sock:
        sock.sendall(HEAD + b"X-Slow: a")
        assert_refused(server, read_reply(sock), 504, "deadline_exceeded", "headers")


def test_a_failure_after_a_batch_on_a_cpu_is_no_gpu_error(serve):
    server = serve()
    server.worker_pid()
    server.invoke("evaluate", expression="setattr(gc, 'collect', None), len(filled(300))")
    event = server.event("worker_recycled")
    assert (event["reason"], "TypeError" in event["traceback"]) == ("cleanup_failed", True)


def test_a_handler_runs_in_an_ordinary_process(server):
    assert server.invoke("behave_like_a_script").json == {
        "received": ["alarm", 3, "asyncio"],
        "is_main_thread": True,
        "has_gevent": False,
    }


def test_the_front_loads_neither_torch_nor_numpy(server):
    with open(f"/proc/{server.status()['pid']}/maps") as maps:  # noqa: PTH123
        assert not [line for line in maps if "libtorch" in line or "numpy" in line]


def test_more_connections_than_the_server_can_hold_do_not_shut_out_ping(serve, tmp_path):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    server = serve(popen={"preexec_fn": limit_descriptors}, stall_s=3600, overload="queue")
    running = server.occupy(until=tmp_path / "go")
    with ExitStack() as stack:
        for index in range(400):
            sock = stack.enter_context(server.connect())
            sock.sendall(HEAD + b"Content-Length: 9\r\n\r\n" if index % 2 else b"")
        assert server.ping() == 200
        server.event("connection_dropped")

        body = HEAD + b"Content-Length: 1\r\n\r\nx"
        for _ in range(400):
            stack.enter_context(server.connect()).sendall(body)
        assert server.ping() == 200
    (tmp_path / "go").touch()
    assert running.reply().status == 200


@pytest.mark.parametrize("natively", [False, True])
def test_a_fork_of_the_handlers_own_does_not_become_a_second_worker(server, natively):
    assert server.invoke("fork_and_exit", natively=natively).json == {"status": 7}


@pytest.mark.parametrize("extra", [{}, {"Connection": "close", "SCRIPT_NAME": "/x"}])
def test_odd_headers_reach_the_handler_and_change_nothing(server, extra):
    def call(expression):
        body = json.dumps({"do": "evaluate", "expression": expression})
        return server.post(body, "application/json", headers={"x_y": "\xe9", **extra})

    reply = call("context.get_request_header(0, 'x_y')")
    assert (reply.json["value"], reply.headers["Content-Type"]) == ("\xe9", "application/json")
    assert reply.headers["Date"].endswith("GMT")
    empty = call("context.set_response_status(204)")
    assert (empty.status, empty.body, empty.headers["Content-Length"]) == (204, b"", None)


def test_two_lengths_are_refused(server):
    with server.connect() as sock:
        sock.sendall(HEAD + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab")
        assert_refused(server, read_reply(sock), 400, "bad_input", "Not a valid HTTP")


def test_a_slow_but_steady_reader_gets_its_whole_reply(server):
    response, received = server.send(bytes(12 * MB)).connection.getresponse(), 0
    for _ in range(30):  # For longer than stall_s, and too slowly to make the socket writable.
        received += len(response.read(20_000))
        time.sleep(0.1)
    assert received + len(response.read()) == 12 * MB


def test_a_large_body_needs_no_dev_shm(serve):
    without_shm = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o ro none /dev/shm && exec "$@"',
        "-",
    )
    if subprocess.run([*without_shm, "true"], check=False).returncode:
        pytest.skip("cannot make a mount namespace")
    body = bytes(100 * MB)
    assert serve(command=(*without_shm, *STOKER), max_payload_mb=0).post(body).body == body


def test_flasks_own_redirect_has_a_length(server):
    reply = server.get("/models//model")
    assert (reply.status, int(reply.headers["Content-Length"])) == (308, len(reply.body))


def test_odd_but_lawful_framing_keeps_the_connection_in_step(server):
    body = b'{"do": "identify"}'
    with server.connect() as sock, sock.makefile("rb") as replies:
        sock.sendall(b"HEAD /predictions/none/9 HTTP/1.1\r\n\r\n\r\n" + HEAD)
        sock.sendall(b"Content-Length: %b%d\r\n\r\n%b\r\n" % (b"0" * 5000, len(body), body))
        sock.sendall(HEAD + b"Expect: 100-continue\r\nContent-Length: 1000000000\r\n\r\n")
        said = replies.read()
    assert re.findall(rb"HTTP/1.1 (\d+)", said) == [b"404", b"200", b"413"]
    assert b"not_found" not in said


def test_head_and_http_1_0_keep_the_connection_in_step(server):
    with server.connect() as sock, sock.makefile("rb") as replies:
        sock.sendall(
            b"HEAD /ping HTTP/1.0\r\nConnection: keep-alive\r\n\r\nGET /ping HTTP/1.0\r\n\r\n"
        )
        first, second, body = replies.read().split(b"\r\n\r\n")
    assert b"Connection: keep-alive" in first
    assert b"Connection: close" in second
    assert all(b"Content-Length: %d" % len(body) in head for head in (first, second))
