"""Each dialect on a real server: payloads, headers, routes, and the promises of the core."""

import json
import re
import shutil
import zipfile

import pytest
import torch

from tests.harness import HANDLERS, PHOTO, Call, make_model, wait_for
from tests.local_handler import (
    CSV,
    JSON,
    JSON_LINES,
    multipart,
    torchscript,
    torchserve_files,
    write_files,
)

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
# No request is refused for how long the ones before it took.
LIMITS = {"max_growth_mb": 60, "overload": "queue"}

HUGGING_FACE_SCRIPT = """
    import puppet
    from puppet import model_fn

    def predict_fn(data, model, context):
        return puppet.predict_fn(data, model, context) or puppet.identify(context)
"""
TORCHSERVE_HANDLER = """
    import puppet
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def initialize(self, context):
            puppet.model_fn(context.system_properties["model_dir"])

        def preprocess(self, data):
            return data

        def inference(self, rows):
            return [self.answer(row, len(rows)) for row in rows]

        def postprocess(self, outputs):
            return outputs

        def describe_handle(self):
            return {"owner": "me"}

        def explain_handle(self, rows, data):
            return ["because"]

        def answer(self, row, batch_size):
            order, context = row.get("body"), self.context
            if not isinstance(order, dict):
                return {"row": repr(row), "batch_size": batch_size}
            if order["do"] == "chunks":
                for text in order["texts"]:
                    ids = context.request_ids
                    send_intermediate_predict_response([text], ids, "", 200, context)
                    puppet.wait(context, order["until"])
                return "end"
            return puppet.predict_fn(order, None, context) or puppet.identify(context)
"""
CONFIG = "batchSize: 4\nmaxBatchDelay: 0\nresponseTimeout: 50\nclientTimeoutInMills: 40000\n"


def make_mar(path, files):
    folder = write_files(path.with_suffix(""), files)
    shutil.copy(HANDLERS / "puppet.py", folder)
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    return path


@pytest.fixture(scope="module")
def pytorch(serve_for_module, either_device):
    return serve_for_module(
        **LIMITS, environ=either_device() | {"SAGEMAKER_MAX_PAYLOAD_IN_MB": "20"}
    )


@pytest.fixture(scope="module")
def huggingface(serve_for_module, either_device, tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("model"), "puppet")
    write_files(folder, {"code/inference.py": HUGGING_FACE_SCRIPT})
    return serve_for_module(folder, **LIMITS, dialect="huggingface", environ=either_device())


@pytest.fixture(scope="module")
def torchserve(serve_for_module, either_device, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "demo.mar"
    mar = make_mar(path, torchserve_files(TORCHSERVE_HANDLER, CONFIG))
    return serve_for_module(mar, **LIMITS, environ=either_device())


@pytest.fixture(scope="module")
def no_script(serve_for_module, either_device, tmp_path_factory):
    files = {"model.pt": torchscript(torch.nn.ReLU())}
    folder = write_files(tmp_path_factory.mktemp("model"), files)
    return serve_for_module(
        folder, max_batch_size=4, max_batch_delay_ms=200, environ=either_device()
    )


@pytest.fixture(params=["pytorch", "huggingface", "torchserve"])
def server(request, either_device):
    return request.getfixturevalue(request.param)


def together(*calls):
    return [call.reply() for call in calls]


# The core's promises, in each dialect.


def test_the_dialect_is_logged_and_the_model_is_loaded_before_the_fork(server, request):
    dialect = request.node.callspec.params["server"]
    assert server.event("preloaded")["dialect"] == server.status()["model"]["dialect"] == dialect
    identity = server.invoke().json
    assert identity["loaded_in"] == server.status()["template"]["pid"] != identity["pid"]


def test_work_stops_when_its_caller_leaves(server):
    pid = server.worker_pid()
    server.occupy("spin").leave()
    server.event("request_cancelled", message="The caller disconnected.")
    assert server.worker_pid() != pid
    assert server.event("worker_recycled", pid=pid)["reason"] == "on_cancel"


def test_work_stops_at_its_deadline(server):
    pid = server.worker_pid()
    server.wait_ready()  # A worker cleans up after its first call, which could take all the time.
    reply = server.invoke("spin", deadline_ms=300)
    assert (reply.status, reply.error["code"]) == (504, "deadline_exceeded")
    assert server.worker_pid() != pid


def test_a_leaking_worker_is_recycled_without_a_failed_call(server):
    pid = server.worker_pid()
    replies = [server.invoke("leak", size_mb=25) for _ in range(6)]
    assert [reply.status for reply in replies] == [200] * 6
    wait_for(lambda: server.worker_pid() != pid, "a new worker")


def test_running_out_of_memory_is_recognised(server):
    assert server.invoke("run_out_of_memory").status == 507


# Payloads and headers.


def test_each_caller_sees_its_own_custom_attributes(pytorch):
    expression = f"context.get_request_header(0, '{ATTRIBUTES}')"
    body = json.dumps({"do": "evaluate", "expression": expression})
    replies = together(*(pytorch.send(body, JSON, headers={ATTRIBUTES: str(n)}) for n in range(8)))
    assert [reply.json["value"] for reply in replies] == list("01234567")


def test_the_payload_limit_follows_sagemakers_variable(pytorch):
    nine = bytes(9 * 2**20)
    assert pytorch.post(nine, "image/jpeg").body == nine
    assert pytorch.post(iter([nine[:5], nine[5:]]), "image/jpeg").body == nine
    refusal = pytorch.post(bytes(25 * 2**20), "image/jpeg")
    assert refusal.status == 413
    assert "SAGEMAKER_MAX_PAYLOAD_IN_MB" in refusal.error["message"]


def test_csv_that_is_not_text_never_reaches_input_fn(pytorch):
    assert pytorch.post(PHOTO.read_bytes(), "image/jpeg").status == 200
    assert pytorch.post(PHOTO.read_bytes(), CSV).error["code"] == "bad_input"


@pytest.mark.parametrize(
    ("accept", "status", "content_type"),
    [
        (None, 200, JSON),
        ("*/*", 200, JSON),
        ("text/html, text/csv;q=0.9, */*;q=0.1", 200, CSV),
        ("video/mp4", 406, JSON),
    ],
)
def test_a_charset_and_any_possible_accept_are_understood(no_script, accept, status, content_type):
    reply = no_script.post("[1]", f"{JSON}; charset=UTF-8", headers=accept and {"Accept": accept})
    assert (reply.status, reply.headers["Content-Type"]) == (status, content_type)


def test_each_member_of_a_batch_gets_its_own_answer_type_and_error(no_script):
    replies = together(
        no_script.send("[[1, -1]]", JSON),
        no_script.send("2,-2", CSV, headers={"Accept": CSV}),
        no_script.send("[[3,", JSON),
        no_script.send("[4, -4]", JSON_LINES),
    )
    assert [reply.status for reply in replies] == [200, 200, 400, 200]
    assert [
        (each.body, each.headers["Content-Type"]) for each in replies if each.status == 200
    ] == [
        (b"[[1.0, 0.0]]", JSON),
        (b"2.0,0.0\n", CSV),
        (b"[4.0, 0.0]\n", JSON_LINES),
    ]
    assert no_script.workers()[0]["batch_size"] == 4


def test_a_hundred_json_lines_come_back_in_order(no_script):
    lines = [f"[{n}.0]" for n in range(100)]
    assert no_script.post("\n".join(lines), JSON_LINES).body.decode().splitlines() == lines
    lines[41] = "[oops]"
    assert no_script.post("\n".join(lines), JSON_LINES).error["message"].startswith("Line 42")


# TorchServe.


@pytest.mark.parametrize(
    "path", ["/predictions/demo", "/predictions/demo/2.0", "/predictions/model"]
)
def test_predictions_are_served_under_the_models_name(torchserve, path):
    reply = Call(torchserve.port, "PUT", path, b"x").reply()
    assert reply.json["row"] == "{'body': bytearray(b'x')}"


@pytest.mark.parametrize("path", ["/predictions/other", "/predictions/demo/9", "/models/other"])
def test_another_model_is_not_found(torchserve, path):
    reply = torchserve.get(path)
    assert (reply.status, reply.error["code"]) == (404, "not_found")
    assert "demo/2.0" in reply.error["message"]


def test_form_fields_and_query_parameters_reach_the_handler(torchserve):
    reply = torchserve.post(*multipart(data=b"1"), path="/invocations?top=5")
    assert reply.json["row"] == "{'top': bytearray(b'5'), 'data': bytearray(b'1')}"


def test_kserves_routes_reach_the_handler(torchserve):
    assert torchserve.get("/v1/models/demo").json["ready"] is True
    assert "instances" in torchserve.post("instances", path="/v1/models/demo:predict").json["row"]
    for path in ("/v1/models/demo:explain", "/v2/models/demo/explain"):
        assert torchserve.post("x", path=path).body == b"because"
    assert "demo/2.0" in torchserve.post("x", path="/v1/models/other:predict").error


def test_kserves_instances_reach_a_model_that_knows_nothing_of_them(no_script):
    reply = no_script.post('{"instances": [[1, -1]]}', JSON, path="/v1/models/model:predict")
    assert reply.json == {"predictions": [[1.0, 0.0]]}


def test_explanations_and_descriptions_reach_the_handler(torchserve):
    assert torchserve.post("x", path="/explanations/demo").body == b"because"
    (model,) = torchserve.get("/models/demo?customized=true").json
    assert model["customizedMetadata"] == {"owner": "me"}


def test_the_handlers_metrics_are_published(torchserve):
    assert torchserve.invoke("evaluate", expression="context.metrics.add_counter('Rows', 3)").json
    wait_for(lambda: re.search(rb"(?im)^\w*rows\w* 3", torchserve.get("/metrics").body), "Rows")


def test_the_description_tells_what_is_in_force(torchserve, tmp_path):
    pid = torchserve.worker_pid()
    running = torchserve.occupy(until=tmp_path / "go")
    waiting = torchserve.begin()
    torchserve.wait_queue(1)
    (model,) = torchserve.get("/models/demo").json
    (tmp_path / "go").touch()
    together(running, waiting)
    assert (model["modelVersion"], model["batchSize"], model["responseTimeout"]) == ("2.0", 4, 40)
    assert model["jobQueueStatus"] == {"remainingCapacity": 255, "pendingRequests": 1}
    assert [(worker["pid"], worker["status"]) for worker in model["workers"]] == [(pid, "READY")]


def test_one_failure_in_a_torchserve_batch_fails_no_other_request(torchserve, tmp_path):
    running = torchserve.occupy(until=tmp_path / "go")
    calls = []
    for order in (b"a", b"b", b"c", b'{"do": "fail"}'):
        calls.append(torchserve.send(order, JSON))
        torchserve.wait_queue(len(calls))
    (tmp_path / "go").touch()
    _, *good, bad = together(running, *calls)
    assert [reply.json["batch_size"] for reply in good] == [2, 2, 1]
    assert (bad.status, bad.error["message"]) == (500, "handle raised RuntimeError: it broke")


def test_intermediate_responses_stream(torchserve, tmp_path):
    call = torchserve.begin("chunks", texts=["a", "b"], until=tmp_path / "go")
    response = call.connection.getresponse()
    assert response.read(1) == b"a"
    (tmp_path / "go").touch()
    assert response.read() == b"bend"
    call.leave()
