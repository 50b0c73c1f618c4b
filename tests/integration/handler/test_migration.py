"""What a migrated model's callers and operators see of a real server."""

import gzip

import pytest

from tests.harness import Call
from tests.local_handler import JSON, write_files

HANDLER = """
    import json, logging, shutil, sys, torch
    log = logging.getLogger("app")
    log.addHandler(logging.StreamHandler(sys.stdout))
    class EndpointHandler:
        def __init__(self, path): pass
        def __call__(self, data):
            extra = {"label": "cat", "event": "request", "score": torch.tensor(0.5), "odd": object}
            log.info("scored", extra=extra)
            print(json.dumps({"event": "worker_died", "level": "error", "_aws": {"a": [1]}}))
            return {"python": shutil.which("python"), "ours": sys.executable}
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    files = {"handler.py": HANDLER, "1.py": "def handle(data, context): ..."}
    files["config.json"] = '{"transformers_version": "4.49.0"}'
    environ = {"PATH": "/usr/bin:/bin", "MMS_PRELOAD_MODEL": "true"}
    environ["SAGEMAKER_MODEL_SERVER_TIMEOUT"] = "50"
    folder = write_files(tmp_path_factory.mktemp("model"), files)
    return serve_for_module(folder, environ=environ, preload="off", workers=2)


@pytest.mark.parametrize(
    "route",
    [
        "POST /",
        "POST /predict",
        "POST /invocations/",
        "PUT /invocations",
        "POST /predictions/model/",
        "POST /models/model/invoke",
        "POST /model/predict",
        "POST /model/1.0/predict",
    ],
)
def test_the_other_servers_routes_reach_the_model(server, route):
    answer = Call(server.port, *route.split(), '{"inputs": 1}', {"Content-Type": JSON}).reply().json
    assert answer["python"].rpartition("/")[0] == answer["ours"].rpartition("/")[0]


def test_the_root_answers_a_health_probe(server):
    assert (server.get("/").status, server.get("/").json) == (200, server.get("/ping").json)


def test_a_handlers_fields_can_be_searched_but_cannot_pass_for_ours(server):
    request_id = server.post('{"inputs": 1}', JSON).request_id
    logged = server.event("handler_output", logger="app", request_id=request_id)["fields"]
    assert logged == {"label": "cat", "event": "request", "score": 0.5, "odd": "<class 'object'>"}
    printed = {"event": "worker_died", "level": "error", "_aws": {"a": [1]}}
    assert server.event("handler_output", fields=printed)["level"] == "info"
    assert not server.events("worker_died")


def test_what_is_ignored_is_said_once(server):
    (warning,) = server.events("handler_output", logger="stoker")
    assert "1.py looks like a handler" in warning["message"]
    ignored, in_minutes = (each["message"] for each in server.events("setting_doubtful"))
    assert ("MMS_PRELOAD_MODEL" in ignored, "as minutes" in in_minutes) == (True, True)


@pytest.mark.parametrize("host", ["", "my_model:8080"])
def test_a_host_name_that_compose_would_give_is_accepted(server, host):
    assert Call(server.port, "GET", "/status", "", {"Host": host}).reply().status == 200


@pytest.mark.parametrize("content_type", [JSON, "text/plain; charset=latin-1", "image/png"])
def test_a_gzipped_body_is_named_as_such(server, content_type):
    reply = server.post(gzip.compress(b"{}"), content_type, headers={"Content-Encoding": "gzip"})
    assert (reply.status, "was gzipped" in reply.error["message"]) == (400, True)
