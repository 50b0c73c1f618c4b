"""The Open Inference Protocol and Vertex AI's routes, on one real server."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import boto3
import pytest

from tests.harness import PATIENCE_S, wait_for
from tests.local_handler import JSON, write_files

SCRIPT = """
    import time
    def model_fn(model_dir): pass
    def batch_predict_fn(items, model):
        time.sleep(3600 if items[0]["x"][0][0] < 0 else 0.01)
        return [{"double": item["x"] * 2, "text": item.get("text")} for item in items]
"""
INFER = "/v2/models/model/infer"
X = {"name": "x", "shape": [1, 1], "datatype": "INT8"}
GOOD = json.dumps({"inputs": [X | {"data": [3]}]}).encode()
VERTEX = "/v1/endpoints/1/deployedModels/2"


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("doubler", False), {"inference.py": SCRIPT})
    environ = {"AIP_HEALTH_ROUTE": VERTEX, "AIP_PREDICT_ROUTE": f"{VERTEX}:predict"}
    return serve_for_module(folder, environ=environ, max_payload_mb=1)


@pytest.mark.skipif("TRITON_PYTHON" not in os.environ, reason="`make test` installs tritonclient")
def test_tritons_own_client(server):
    command = [os.environ["TRITON_PYTHON"], Path(__file__).with_name("triton_client.py")]
    address = f"127.0.0.1:{server.port}"
    assert subprocess.check_output([*command, address], timeout=PATIENCE_S) == b"done\n"
    wait_for(lambda: any("batch_size" in event for event in server.events("request")), "a batch")


def test_the_model_answers_to_its_own_name_too(server):
    reply = server.post(
        json.dumps({"inputs": [X | {"data": [3]}]}), path="/v2/models/doubler/infer"
    )
    assert reply.json == {"model_name": "doubler", "outputs": [X | {"name": "double", "data": [6]}]}
    assert "no model other" in server.post("{}", path="/v2/models/other/infer").json["error"]


@pytest.mark.parametrize("body", ["", "{}", '{"inputs": []}'])
def test_a_request_with_no_inputs_is_refused_without_a_worker(server, body):
    reply = server.post(body, JSON, path=INFER)
    assert (reply.status, "no inputs" in reply.json["error"]) == (400, True)
    assert "worker" not in server.event("request_failed", request_id=reply.request_id)


@pytest.mark.parametrize(
    ("body", "status"),
    [(gzip.compress(bytes(2**24)), 413), (gzip.compress(GOOD)[:-4], 400)],
    ids=["large", "cut"],
)
def test_a_compressed_body_keeps_to_the_limits(server, body, status):
    assert server.post(body, path=INFER, headers={"Content-Encoding": "gzip"}).status == status


def test_decompression_stops_at_the_deadline(serve, tmp_path):
    server = serve(write_files(tmp_path, {"inference.py": SCRIPT}), max_payload_mb=0)
    headers = {"Content-Encoding": "gzip", "X-Amzn-SageMaker-Custom-Attributes": "deadline_ms=1"}
    reply = server.post(gzip.compress(bytes(30 * 2**20)), path=INFER, headers=headers)
    assert (reply.status, reply.json["code"]) == (504, "deadline_exceeded")
    assert server.event("request_failed", request_id=reply.request_id)["request_bytes"] < 30 * 2**20


def test_sagemakers_type_for_triton_carries_the_size_both_ways(server):
    tensor = X | {"parameters": {"binary_data_size": 1}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    kind = "application/vnd.sagemaker-triton.binary+json;json-header-size="
    reply = boto3.client("sagemaker-runtime", endpoint_url=server.url).invoke_endpoint(
        EndpointName="e", ContentType=f"{kind}{len(head)}", Body=head + b"\x04"
    )
    assert reply["Body"].read()[int(reply["ContentType"].removeprefix(kind)) :] == b"\x08"


def test_vertex_ai_gets_a_prediction_for_each_instance(server):
    assert server.get(VERTEX).status == server.get("/health").status == 200
    body = json.dumps({"instances": [{"x": [[1]]}, {"x": [[2]], "text": "a"}]})
    assert server.post(body, JSON, path=f"{VERTEX}:predict").json == {
        "predictions": [{"double": [[1], [1]], "text": None}, {"double": [[2], [2]], "text": "a"}]
    }
