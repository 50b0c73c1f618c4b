"""The command as a shell, KServe and Vertex AI run it."""

import base64
import json
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.harness import STOKER, Call, Server, clean_environ, is_running, wait_for
from tests.torchserve_harness import FREE_PORTS, TorchServe, write_mar

ON_KSERVE = {"TS_SERVICE_ENVELOPE": "kserve", "PROTOCOL_VERSION": "v1"}
ON_LOOPBACK = {"STOKER_HOST": "127.0.0.1", "STOKER_PORT": "0"}


def test_tokens_guard_every_route_of_a_server_that_is_started_and_stopped(tmp_path):
    def command(*words):
        with (tmp_path / "log").open("a") as log:
            words = [*STOKER, "torchserve", *words]
            environ = clean_environ(TMPDIR=str(tmp_path), STOKER_DEVICE="cpu")
            return subprocess.run(words, cwd=tmp_path, env=environ, stdout=log).returncode

    def status(role, request, kind=None):
        key = kind and keys[kind]["key"]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return Call(ports[role], *request.split(), "{}", headers).reply().status

    write_mar(tmp_path / "store/shop.mar", "shop")
    (tmp_path / "config.properties").write_text(f"{FREE_PORTS}model_store=store")
    assert command("--start", "--ncs", "--models", "all") == 0
    try:
        pid = int((tmp_path / ".model_server.pid").read_text())
        (line,) = (each for each in (tmp_path / "log").open() if "Model server started" in each)
        urls = {name: json.loads(line)[name] for name in ("url", "management_url")}
        ports = dict(zip("im", (urlsplit(url).port for url in urls.values()), strict=True))
        keys = json.loads((key_file := tmp_path / "key_file.json").read_text())
        assert key_file.stat().st_mode & 0o777 == 0o600
        assert command("--start") == 1
        for request in (
            *("GET /ping", "GET /", "GET /health", "POST /", "POST /invocations", "GET /v2"),
            *("POST /predictions/shop", "POST /shop/predict", "POST /models/shop/invoke"),
            *("GET /v1/models", "POST /v1/models/shop:predict", "POST /v1/chat/completions"),
            *("POST /v2/models/shop/infer", "POST /endpoints/a/invocations", "GET /nowhere"),
        ):
            assert {status("i", request, kind) for kind in (None, "management", "API")} == {400}
        assert status("i", "GET /v2/health/live") == 200
        assert status("i", "POST /predictions/shop", "inference") == 200
        for request in ("GET /models", "GET /status", "GET /token?type=inference"):
            assert {status("m", request, kind) for kind in (None, "inference")} == {400}
        assert status("m", "GET /models", "management") == 200
        assert status("m", "DELETE /models/shop", "management") == 405
        for path in ("/token", "//token", "/%2Ftoken/"):
            assert status("m", f"GET {path}?type=inference", "management") == 400
        assert status("m", "GET /token?type=inference", "API") == 200
        assert status("i", "GET /ping", "inference") == 400
        keys = json.loads(key_file.read_text())
        assert status("i", "GET /ping", "inference") == 200
        assert keys["inference"]["key"] not in (tmp_path / "log").read_text()
    finally:
        assert command("--stop") == 0
    wait_for(lambda: not is_running(pid), "the server to go")
    assert not key_file.exists()


def test_kserves_port_opens_once_the_snapshots_model_is_ready(tmp_path):
    def is_listening():
        with suppress(ConnectionRefusedError), server.connect():
            return True

    (hold := tmp_path / "hold").touch()
    write_mar(tmp_path / "store/a.mar", "inner", held_by=hold)
    keys = {"defaultVersion": True, "marName": "a.mar", "minWorkers": 1, "batchSize": 5}
    snapshot = f"model_snapshot={json.dumps({'models': {'mnist': {'1.0': keys}}})}"
    environ = ON_KSERVE | ON_LOOPBACK | {"STOKER_GRPC_PORT": "0"}
    with TorchServe(tmp_path, "--dt", properties=snapshot, environ=environ) as server:
        assert server.manage("GET /models/mnist").json[0]["batchSize"] == 1
        assert not is_listening()
        hold.unlink()
        wait_for(is_listening, "KServe's port")
        assert server.get("/v1/models/mnist").json["ready"] is True
        assert server.get("/v2/models").json == {"models": ["mnist"]}
        for verb, key in (("predict", "predictions"), ("explain", "explanations")):
            reply = server.ask(
                "inference", f"POST /v1/models/mnist:{verb}", {"instances": [{}] * 2}
            )
            assert [each["name"] for each in reply.json[key]] == ["mnist", "mnist"]
        assert server.get("/v1/models/none").json["error"] == "Model not found: none"
        assert server.get("/models").status == 404


@pytest.fixture
def bucket(tmp_path):
    """Stands in for Google Cloud Storage. Yields the variables that lead its client here."""
    objects = {"m/model.mar": write_mar(tmp_path / "a.mar", "shop").read_bytes(), "m2/b.mar": b"?"}

    class Storage(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = {"items": [{"name": name, "size": len(objects[name])} for name in objects]}
            name = unquote(urlsplit(self.path).path).partition("/o/")[2]
            body = objects[name] if name else json.dumps(listing).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Storage) as storage:
        threading.Thread(target=storage.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{storage.server_port}"
        no_metadata = {"GCE_METADATA_HOST": address, "GCE_METADATA_IP": address}
        yield {"STORAGE_EMULATOR_HOST": f"http://{address}", "NO_GCE_CHECK": "true", **no_metadata}
        storage.shutdown()


def test_vertex_ais_model_is_fetched_and_its_instances_are_rows(tmp_path, bucket):
    route = "/v1/endpoints/1/deployedModels/2"
    environ = bucket | ON_LOOPBACK | {"AIP_STORAGE_URI": "gs://bucket/m", "AIP_HTTP_PORT": "0"}
    environ |= {"AIP_HEALTH_ROUTE": route, "AIP_PREDICT_ROUTE": f"{route}:predict"}
    with TorchServe(tmp_path, "--dt", environ=environ) as server:
        wait_for(lambda: server.get(route).status == 200, "the health route")
        instances = [{"data": "text"}, {"data": {"b64": base64.b64encode(b"\0").decode()}}, [1]]
        reply = server.ask("inference", f"POST {route}:predict", {"instances": instances})
        rows = [{"data": "text"}, {"data": b"\0"}, {"body": [1]}]
        assert [each["row"] for each in reply.json["predictions"]] == list(map(repr, rows))


def test_a_server_is_live_while_it_downloads():
    with socket.create_server(("127.0.0.1", 0)) as s3:
        environ = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3.getsockname()[1]}"}
        with Server("s3://models/model.tar.gz", environ=environ) as server:
            statuses = [server.get(f"/v2/health/{probe}").status for probe in ("live", "ready")]
            assert statuses == [200, 503]


def test_a_slow_download_holds_up_neither_another_model_nor_the_stop(tmp_path):
    write_mar(tmp_path / "store/shop.mar", "shop")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/far.mar"
        flags = "--dt", "--models", "shop.mar", url
        with TorchServe(tmp_path, *flags, properties=f"allowed_urls={url}") as server:
            waiting = server.send("{}", path="/predictions/far")
            assert server.predict("shop/1.0").json["name"] == "shop"
            assert (server.ping(), server.get("/v2/health/ready").status) == (200, 503)
            server.process.terminate()
            assert (waiting.reply().status, server.wait_exit()) == (503, 0)


def test_the_server_ends_if_it_can_serve_nothing(tmp_path):
    with TorchServe(tmp_path, "--dt", "--models", "none.mar", "caf\udce9.mar") as server:
        assert server.wait_exit() == 1
        assert not server.events("front_crashed")
        assert "Model not found at: none.mar" in server.event("start_failed")["message"]


def test_a_port_that_is_taken_stops_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = f"metrics_address=http://127.0.0.1:{taken.getsockname()[1]}"
        with TorchServe(tmp_path, properties=line) as server:
            assert server.wait_exit() == 1
            assert "See metrics_address" in server.event("start_failed")["message"]
