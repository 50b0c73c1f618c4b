"""Streams: chunk by chunk, no faster than they are read, and never a clean end after a failure."""

import http.client
import os
import signal

import pytest

from tests.harness import wait_for

MB = 2**20


@pytest.fixture(scope="module")
def server(serve_for_module):
    """Its deadline is too far off to do the work of a disconnect."""
    return serve_for_module(stall_s=3, deadline_s=3600, overload="queue")


def test_each_chunk_arrives_before_the_next_is_made(server, tmp_path):
    response = server.begin("stream", until=tmp_path / "go").connection.getresponse()
    assert response.headers["Transfer-Encoding"] == "chunked"
    assert response.readline().replace(b" ", b"") == b'{"index":0}\n'
    (tmp_path / "go").touch()
    assert len(response.read().splitlines()) == 2


def test_an_empty_stream_is_an_empty_reply(server):
    reply = server.invoke("stream", chunks=0)
    assert (reply.status, reply.body) == (200, b"")


def test_a_disconnect_stops_generation_and_keeps_the_worker(server, tmp_path):
    pid = server.worker_pid()
    call = server.begin("stream", chunks=10**9, closed=tmp_path / "closed")
    call.connection.getresponse().close()
    call.leave()
    wait_for((tmp_path / "closed").exists)
    assert server.worker_pid() == pid


def test_a_stream_runs_only_so_far_ahead_of_its_reader_and_a_stalled_one_is_dropped(
    server, tmp_path
):
    pid, paths = server.worker_pid(), {name: tmp_path / name for name in ("closed", "progress")}
    call = server.begin("stream", chunks=1000, size=MB, **paths)
    wait_for(paths["closed"].exists)
    assert int(paths["progress"].read_text() or 0) < 120
    assert "read nothing" in server.event("connection_dropped")["message"]
    assert server.worker_pid() == pid
    call.leave()


def test_a_long_stream_arrives_whole(server):
    assert len(server.invoke("stream", chunks=100, size=MB).body) == 100 * MB


def test_a_failure_before_the_first_chunk_is_an_ordinary_error(server):
    error = server.invoke("stream", fail_at=0).error
    assert error["code"] == "handler_error"
    assert error["message"] == "stream raised RuntimeError: the stream broke"  # Not output_fn.


def test_a_chunk_that_cannot_be_written_is_not_put_down_to_a_library(server):
    message = server.invoke("unwritable_stream").error["message"]
    assert message.startswith("output_fn raised TypeError")


@pytest.mark.parametrize("code", ["handler_error", "deadline_exceeded", "worker_died"])
def test_a_failure_in_mid_stream_is_never_a_clean_end(server, tmp_path, code):
    pid = server.worker_pid()
    order = {
        "handler_error": {"fail_at": 1},
        "deadline_exceeded": {"until": tmp_path / "never", "deadline_ms": 1000},
        "worker_died": {"until": tmp_path / "never"},
    }
    response = server.begin("stream", **order[code]).connection.getresponse()
    if code == "worker_died":
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(http.client.IncompleteRead) as broken:
        response.read()
    assert b"index" in broken.value.partial
    assert (
        server.event("request_failed", request_id=response.headers["X-Request-Id"])["code"] == code
    )


def test_under_http_1_0_a_failure_in_mid_stream_resets_the_connection(server):
    body = b'{"do": "stream", "fail_at": 1}'
    head = b"POST /invocations HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: %d"
    with server.connect() as sock, sock.makefile("rb") as reply:
        sock.sendall(head % len(body) + b"\r\n\r\n" + body)
        with pytest.raises(ConnectionResetError):
            reply.read()
