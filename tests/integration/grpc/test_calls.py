"""gRPC's three services, on one real server with a store of models."""

import json
import os
import subprocess
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode

from tests.grpc_clients import (
    SERVICE,
    SERVICE_UNKNOWN,
    SERVING,
    Client,
    compile_protos,
    prediction_request,
)
from tests.harness import PATIENCE_S, ROOT, make_model, wait_for
from tests.local_handler import JSON, torchserve_files, write_files

ECHO = """
    import json, time
    def model_fn(model_dir): pass
    def predict_fn(tensors, model, context):
        if "add" in tensors:
            context.session["total"] = context.session.get("total", 0) + tensors["add"]
            return {"total": context.session["total"]}
        if "endless" in tensors:
            time.sleep(3600)
        if "parameters" in tensors:
            tensors["parameters"] = json.dumps(tensors["parameters"])
        return tensors
"""
HANDLER = """
    from ts.protocol.otf_message_handler import send_intermediate_predict_response as send
    from ts.utils.util import PredictionException
    def handle(rows, context):
        if rows is None:
            return None
        (row,) = rows
        if "refuse" in row:
            raise PredictionException("Refusé. " * 2000, int(row["refuse"]))
        for size in row.get("chunks", b"").split():
            send([b"x" * int(size)], context.request_ids, "", 200, context)
        if "header" in row:
            return [str(context.get_request_header(0, row["header"].decode()))]
        return [{name: value.hex() for name, value in row.items()}]
"""
MB = 2**20


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    write_files(store / "echo", {"inference.py": ECHO})
    write_files(store / "demo", torchserve_files(HANDLER))
    make_model(store / "puppet", "puppet")
    # A socket's path can be only 108 bytes long.
    environ = {"TMPDIR": str(tmp_path_factory.mktemp("long" * 30))}
    return serve_for_module(
        store, multi_model=True, grpc_port=0, max_payload_mb=10, deadline_s=600, environ=environ
    )


@pytest.fixture(scope="module")
def client(server):
    with Client(server.event("grpc_started")["address"]) as client:
        yield client


def order(do, **arguments):
    return prediction_request("puppet", {"data": json.dumps({"do": do, **arguments}).encode()})


AS_JSON = {"metadata": [("x-content-type", JSON)]}


def failure(function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    return caught.value.code(), caught.value.details()


def test_the_descriptors_were_compiled_from_the_proto_files():
    folder = ROOT / "container" / "stoker" / "grpc" / "protos"
    compiled = compile_protos(folder, *sorted(each.name for each in folder.glob("*.proto")))
    assert compiled == compiled.FromString((folder / "descriptors.binpb").read_bytes())


@pytest.mark.skipif("TRITON_PYTHON" not in os.environ, reason="`make test` installs tritonclient")
def test_tritons_own_client(server):
    command = [os.environ["TRITON_PYTHON"], Path(__file__).with_name("triton_client.py")]
    address = server.event("grpc_started")["address"]
    assert subprocess.check_output([*command, address], timeout=PATIENCE_S) == b"done\n"


@pytest.mark.parametrize(
    "inputs",
    [
        {"data": b"\0\xff\r\n"},
        {"data": b""},
        {},
        {'a"; é\r\n': b"\r", "": b"\r\n--", "body": b"\n"},
        {"data": bytes(range(256)) * 20_000, "k": b"3"},
    ],
    ids=["one", "empty", "none", "odd names", "large"],
)
def test_a_torchserve_handler_gets_each_input_under_its_name(client, inputs):
    answer = json.loads(client.predict("demo", inputs))
    assert answer == {name: value.hex() for name, value in inputs.items()}


def test_a_script_gets_a_lone_input_as_its_body(client):
    assert client.predict("puppet", {"data": b"\0\xff"}) == b"\0\xff"
    assert client.unary(order("say", text="hi"), **AS_JSON).prediction == b'{"text": "hi"}'


def test_each_chunk_is_one_message_whatever_its_size(client):
    sizes = [1, MB - 1, MB, 2, 2 * MB, MB + 1]
    inputs = {"chunks": " ".join(map(str, sizes)).encode(), "header": b"none"}
    replies = client.stream(prediction_request("demo", inputs))
    assert [each.prediction for each in replies] == [*(b"x" * size for size in sizes), b"None"]
    assert client.predict("demo", inputs) == b"x" * sum(sizes) + b"None"


def test_a_stream_that_breaks_says_why(client):
    replies = client.stream(order("stream", fail_at=1), **AS_JSON)
    assert json.loads(next(replies).prediction) == {"index": 0}
    code, message = failure(next, replies)
    assert (code, "the stream broke" in message) == (StatusCode.INTERNAL, True)


def test_a_sequence_is_answered_in_order_and_outlives_an_error(client):
    requests = [
        prediction_request("demo", {"header": b"ts_request_sequence_id"}, sequence_id="s1"),
        prediction_request("demo", {"refuse": b"409"}, sequence_id="s1"),
        prediction_request("demo", {"data": b"no id"}),
        prediction_request(
            "demo",
            {"header": b"ts_request_sequence_end", "ts_request_sequence_end": b"True"},
            sequence_id="s1",
        ),
    ]
    replies = [(each.prediction, each.status.code) for each in client.sequence(iter(requests))]
    assert replies == [(b"s1", 0), (b"", 10), (b"", 3), (b"true", 0)]


@pytest.mark.parametrize(
    ("model", "inputs", "fields", "code", "words"),
    [
        ("", {}, {}, "INVALID_ARGUMENT", "names no model"),
        ("other é?", {}, {}, "NOT_FOUND", "other é?"),
        ("demo/2.0", {}, {}, "NOT_FOUND", "no model"),
        ("demo", {}, {"model_version": "3"}, "NOT_FOUND", "only the version 2.0"),
        ("demo", {}, {"sequence_id": "a\r\nb: c"}, "INVALID_ARGUMENT", "control character"),
        ("demo", {"refuse": b"422"}, {}, "FAILED_PRECONDITION", "Refusé."),
        ("demo", {"data": bytes(10 * MB + 1)}, {}, "RESOURCE_EXHAUSTED", "max_payload_mb"),
        ("demo", {"data": bytes(11 * MB)}, {}, "RESOURCE_EXHAUSTED", "larger than max"),
    ],
)
def test_an_error_names_its_cause_and_harms_no_later_call(
    client, model, inputs, fields, code, words
):
    given, message = failure(client.predict, model, inputs, **fields)
    assert (given.name, words in message) == (code, True), message
    assert client.predict("demo", {}, model_version="2.0") == b"{}"


def test_what_is_not_served_is_refused_by_name(client):
    management = "/org.pytorch.serve.grpc.management.ManagementAPIsService/ListModels"
    assert failure(client.call, management) == (
        StatusCode.UNIMPLEMENTED,
        "Stoker has no gRPC management. For ListModels, use the HTTP API.",
    )
    assert failure(client.call, f"{SERVICE}/Predictions", b"\xff")[0] == StatusCode.INVALID_ARGUMENT


def test_health_knows_its_services(client):
    assert client.check() == client.check("inference.GRPCInferenceService") == SERVING
    assert json.loads(client.ping()) == {"status": "Healthy"}
    assert failure(client.check, "other")[0] == StatusCode.NOT_FOUND
    assert next(client.watch("other")) == SERVICE_UNKNOWN
    assert client.call("/grpc.health.v1.Health/List").count(SERVING) == 3


def test_the_handler_has_its_callers_deadline(client):
    reply = client.unary(order("evaluate", expression="context.remaining_s"), 100, **AS_JSON)
    assert 10 < json.loads(reply.prediction)["value"] < 102  # gRPC rounds a timeout up.


@pytest.mark.parametrize("way", ["timeout", "leaving", "leaving a stream"])
def test_work_stops_when_nobody_waits_for_it(client, tmp_path, way):
    """The model has one worker, so the last call is answered only if the hour's sleep has ended."""
    started = tmp_path / "started"
    client.unary(order("identify"), PATIENCE_S, **AS_JSON)
    if way == "timeout":
        timeout_s = 0.25
        while not started.exists():  # On a busy machine, it may pass before the work begins.
            code, _ = failure(
                client.unary, order("sleep", started=str(started)), timeout_s, **AS_JSON
            )
            assert code == StatusCode.DEADLINE_EXCEEDED
            timeout_s *= 2
    elif way == "leaving":
        call = client.unary.future(order("sleep", started=str(started)), **AS_JSON)
        wait_for(started.exists)
        call.cancel()
    else:
        replies = client.stream(order("stream", until=str(started)), **AS_JSON)
        next(replies)
        replies.cancel()
    assert client.unary(order("recall"), PATIENCE_S, **AS_JSON).prediction == b'{"answer": 42}'


def test_only_the_servers_user_can_reach_the_fronts_socket(server):
    socket = Path(f"/proc/{server.event('grpc_started')['pid']}/cwd/grpc.sock").resolve()
    assert socket.is_socket()
    assert [path.stat().st_mode & 0o077 for path in (socket, socket.parent.parent)] == [0, 0]
