"""The gRPC process: its start, its death, the drain, and what it says of health and keys."""

import json
import os
import queue
import signal
import socket

import psutil
from grpc import StatusCode

from tests.grpc_clients import NOT_SERVING, SERVING, Client, prediction_request
from tests.harness import PATIENCE_S, is_running, wait_for
from tests.integration.grpc.test_calls import AS_JSON, failure

ECHO = {"data": b"hello"}


def test_health_follows_ping_from_the_load_to_dead_workers_and_back(serve, fragile):
    (fragile / "hold").touch()
    server = serve(fragile, wait=False, grpc_port=0, preload="off", health_interval_s=0.1)
    with Client(server.event("grpc_started")["address"]) as client:
        verdicts = client.watch()
        assert (next(verdicts), client.check(), server.ping()) == (NOT_SERVING, NOT_SERVING, 503)
        (fragile / "hold").unlink()
        assert (next(verdicts), client.check(), server.ping()) == (SERVING, SERVING, 200)

        (fragile / "die").touch()
        os.kill(server.worker_pid(), signal.SIGKILL)
        assert (next(verdicts), client.check(), server.ping()) == (NOT_SERVING, NOT_SERVING, 503)
        assert json.loads(client.ping()) == {"status": "Unhealthy"}
        for method in ("ServerLive", "ServerReady"):
            assert client.call(f"/inference.GRPCInferenceService/{method}") == b""  # False.
        assert failure(client.predict, "model", ECHO)[0] == StatusCode.UNAVAILABLE

        (fragile / "die").unlink()
        assert next(verdicts) == SERVING
        assert client.predict("model", ECHO) == b"hello"


def test_the_process_comes_back_on_its_port_and_is_drained_with_the_server(serve, tmp_path):
    server = serve(grpc_port=0, drain_s=600, deadline_s=600)
    first = server.event("grpc_started")

    def kill(pid):
        count = len(server.events("grpc_started"))
        os.kill(pid, signal.SIGKILL)
        (last,) = wait_for(lambda: server.events("grpc_started")[count:], "a new gRPC process")
        assert last["address"] == first["address"]
        return last["pid"]

    second = kill(first["pid"])
    assert len(server.events("grpc_died")) == 1
    third = kill(psutil.Process(second).ppid())  # The front.
    assert not is_running(second)
    server.wait_state("serving")

    started, finish, requests = tmp_path / "started", tmp_path / "finish", queue.Queue()
    order = {"do": "wait", "started": str(started), "until": str(finish)}
    with Client(first["address"]) as client:
        verdicts, idle = client.watch(), client.sequence(iter(requests.get, None), PATIENCE_S)
        requests.put(prediction_request("model", ECHO, sequence_id="s1"))
        assert (next(verdicts), next(idle).prediction) == (SERVING, b"hello")
        request = prediction_request("model", {"data": json.dumps(order).encode()})
        running = client.unary.future(request, **AS_JSON)
        wait_for(started.exists)

        server.process.terminate()
        assert next(verdicts) == NOT_SERVING
        for stream in (verdicts, idle):
            assert failure(next, stream) == (StatusCode.UNAVAILABLE, "The server is shutting down.")
        requests.put(None)
        finish.touch()
        assert "pid" in json.loads(running.result(PATIENCE_S).prediction)
        assert server.wait_exit() == 0  # While its caller is still connected.
    assert not is_running(third)
    assert not server.events("server_log", logger="grpc")


def test_a_port_in_use_stops_the_start(serve):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        server = serve(wait=False, grpc_port=taken.getsockname()[1])
        assert server.wait_exit() == 1
    assert "Address already in use" in server.event("start_failed")["message"]


def test_the_api_key_covers_every_call_but_the_health_checks(serve):
    server = serve(wait=False, grpc_port=0, api_key="secret")
    server.event("health_changed", state="serving")
    with Client(server.event("grpc_started")["address"]) as client:
        assert client.check() == SERVING
        key, wrong = ([("authorization", f"Bearer {each}")] for each in ("secret", "other"))
        assert client.predict("model", ECHO, metadata=key) == b"hello"
        request = prediction_request("model", ECHO, sequence_id="s1")
        for metadata in (None, wrong):
            calls = [
                client.unary.future(request, metadata=metadata),
                client.stream(request, metadata=metadata),
                client.sequence(iter([request]), metadata=metadata),
            ]
            for name in ("ModelReady", "ModelMetadata", "ModelInfer", "ServerMetadata"):
                method = client.channel.unary_unary(f"/inference.GRPCInferenceService/{name}")
                calls.append(method.future(b"\n\x05model", metadata=metadata))
            assert {call.code() for call in calls} == {StatusCode.UNAUTHENTICATED}
