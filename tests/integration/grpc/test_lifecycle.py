"""The gRPC process: its start, its death, the drain, and what it says of health and keys."""

import json
import os
import queue
import signal
import socket
import time

import psutil
from grpc import StatusCode

from tests.grpc_clients import NOT_SERVING, SERVING, Client, prediction_request
from tests.harness import PATIENCE_S, is_running, wait_for
from tests.integration.grpc.test_calls import AS_JSON, failure
from tests.torchserve_harness import TorchServe, write_mar

ECHO = {"data": b"hello"}
SUMS = """
totals = {}

def handle(rows, context):
    if rows is None:
        return None
    name = context.get_sequence_id(0)
    context.set_response_header(0, context.header_key_sequence_id, name)
    totals[name] = totals.get(name, 0) + int(rows[0]["data"])
    return [str(totals[name])]
"""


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

        signalled_at = time.monotonic()
        server.process.terminate()
        server.wait_state("draining")  # Only once gRPC has had time to pass on what it accepted.
        assert time.monotonic() - signalled_at > 0.2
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
        for metadata in (None, wrong):
            assert codes_of_every_call(client, metadata) == [StatusCode.UNAUTHENTICATED] * 8


def test_torchserves_tokens_sequences_and_errors(tmp_path):
    write_mar(tmp_path / "store" / "model.mar", "model", "1.0", "sequenceBatching: true", SUMS)
    held = socket.socket()  # So that no other test is given the port.
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    management = held.getsockname()[1]
    properties = f"grpc_management_port={management}"
    with (
        held,
        TorchServe(tmp_path, "--models=model.mar", properties=properties) as server,
        Client(server.event("grpc_started")["address"]) as client,
        Client(f"127.0.0.1:{management}") as manager,
    ):
        wait_for(lambda: client.check("inference.GRPCInferenceService") == SERVING, "readiness")
        keys = json.loads((tmp_path / "key_file.json").read_text())
        key, wrong = (
            [("authorization", f"Bearer {keys[kind]['key']}")]
            for kind in ("inference", "management")
        )
        for metadata in (None, wrong):
            denied = [StatusCode.PERMISSION_DENIED] * 3 + [StatusCode.UNAUTHENTICATED] * 5
            assert codes_of_every_call(client, metadata) == denied
            assert failure(client.check, metadata=metadata)[0] == StatusCode.PERMISSION_DENIED
        assert client.check(metadata=key) == SERVING
        assert failure(manager.predict, "model", ECHO, metadata=key)[0] == StatusCode.UNIMPLEMENTED

        start = prediction_request("model", {"data": b"1", "ts_request_sequence_start": b"true"})
        (first,) = client.sequence(iter([start]), metadata=key)
        turns = [(first.sequence_id, b"2"), ("mine", b"5"), (first.sequence_id, b"4")]
        requests = (prediction_request("model", {"data": n}, sequence_id=s) for s, n in turns)
        replies = client.sequence(requests, metadata=key)
        assert [each.prediction for each in replies] == [b"3", b"5", b"7"]

        code, message = failure(client.predict, "model", {"data": b"a secret"}, metadata=key)
        assert (code, message.partition(" (")[0]) == (StatusCode.UNAVAILABLE, "Prediction failed")


def codes_of_every_call(client, metadata):
    request = prediction_request("model", ECHO, sequence_id="s1")
    calls = [
        client.unary.future(request, metadata=metadata),
        client.stream(request, metadata=metadata),
        client.sequence(iter([request]), metadata=metadata),
    ]
    service, named = "/inference.GRPCInferenceService", b"\n\x05model"
    for name in ("ModelReady", "ModelMetadata", "ModelInfer", "ServerMetadata"):
        calls.append(client.channel.unary_unary(f"{service}/{name}").future(named, None, metadata))
    stream = client.channel.stream_stream(f"{service}/ModelStreamInfer")
    return [call.code() for call in (*calls, stream(iter([named]), None, metadata))]
