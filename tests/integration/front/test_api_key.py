import json
import socket
import subprocess

import pytest

from stoker.arbiter import startup_responder
from stoker.common import StartError, resolve
from tests.harness import PATIENCE_S, STOKER, Call, clean_environ

KEY = "sk-8d1f0c/Key+="
SHOWS_WHAT_IT_SEES = """
import os

def model_fn(model_dir):
    return None

def transform_fn(model, body, content_type, accept, context):
    return {"headers": context.get_all_request_header(0), "environ": dict(os.environ)}
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    model = tmp_path_factory.mktemp("keyed") / "model"
    model.mkdir()
    (model / "inference.py").write_text(SHOWS_WHAT_IT_SEES)
    environ = {"STOKER_API_KEY": f"{KEY}\n", "AIP_HEALTH_ROUTE": "/x", "AIP_PREDICT_ROUTE": "/x"}
    server = serve_for_module(model, environ=environ, wait=False)
    server.event("health_changed", state="serving")
    yield server
    assert KEY not in server.log


def call(server, route, authorization=None):
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": authorization} if authorization else {}
    return Call(server.port, *route.split(), "{}", headers).reply()


@pytest.mark.parametrize(
    "route",
    [
        *("POST /invocations", "POST /", "POST /x", "GET /predictions/model", "GET /models/model"),
        *("GET /status", "GET /metrics", "GET /v2", "POST /v2/models/model/infer"),
        *("POST /endpoints/a/invocations", "OPTIONS /invocations", "GET /nowhere"),
    ],
)
def test_every_route_needs_the_key(server, route):
    for wrong in (None, "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", "é é"):
        reply = call(server, route, wrong)
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert KEY[:-1].encode() not in reply.body
    reply = call(server, route, f"bearer {KEY}")
    assert reply.status != 401 and KEY.encode() not in reply.body


@pytest.mark.parametrize(
    "route", ["GET /ping", "POST /ping", "HEAD /health", "GET /", "GET /x", "GET /v2/health/ready"]
)
def test_health_checks_need_none(server, route):
    assert call(server, route).status == 200


def test_the_handler_does_not_see_the_key(server):
    reply = call(server, "POST /invocations", f"Bearer {KEY}")
    assert reply.json["headers"] and reply.json["environ"] and KEY.encode() not in reply.body


def test_a_caller_is_refused_before_its_body_is_read(server):
    with server.connect() as sock:
        sock.sendall(b"POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 401"


@pytest.mark.parametrize(("has_key", "status"), [(False, 200), (True, 503)])
def test_the_status_is_not_given_away_while_the_model_is_fetched(has_key, status):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        startup_responder(listener, has_key=has_key),
    ):
        assert Call(listener.getsockname()[1], "GET", "/status").reply().status == status


def test_the_commands_send_the_key(server):
    def run(*words, **environ):
        command, environ = [*STOKER, *words, "--url", server.url], clean_environ(**environ)
        options = {"capture_output": True, "text": True, "timeout": PATIENCE_S}
        return subprocess.run(command, input="{}", env=environ, **options)

    assert "401 unauthorized" in run("status").stderr
    assert json.loads(run("status", "--json", STOKER_API_KEY=KEY).stdout)["state"] == "serving"
    assert "headers" in json.loads(run("invoke", "-", "--api-key", KEY).stdout)


@pytest.mark.parametrize("key", ["", " ", "two secrets", "secret\nmore", "secrét"])
def test_a_key_that_cannot_be_sent_stops_the_start_unquoted(key):
    with pytest.raises(StartError, match="api_key") as refusal:
        resolve({}, {"STOKER_API_KEY": key})
    assert "secr" not in str(refusal.value)
