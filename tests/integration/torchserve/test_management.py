"""One server with the model API, which each test leaves as it found it."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.conftest import _check_against_its_declaration
from tests.harness import Call, is_running, wait_for
from tests.torchserve_harness import TorchServe, write_mar


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """Serves a folder, redirects /allowed/to/PATH to /PATH, and lists what it was asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            web.asked.append(self.path)
            if not self.path.startswith("/allowed/to/"):
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/allowed/to"))
            return self.end_headers()

    folder = tmp_path_factory.mktemp("web")
    for place in ("allowed", "other"):
        write_mar(folder / place / "far.mar", "far")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as web:
        web.asked, web.folder, web.url = [], folder, f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield web
        web.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, web):
    folder = tmp_path_factory.mktemp("torchserve")
    (hold := folder / "hold").touch()
    write_mar(folder / "store/shop.mar", "shop", held_by=hold, broken_by=folder / "break")
    for version in ("1.0", "2.0"):
        write_mar(folder / f"store/swap-{version}.mar", "swap", version)
    write_mar(folder / "store/broken.mar", "broken", broken_by="/")
    (folder / "store/junk.mar").write_text("not an archive")
    (folder / "store/link.mar").symlink_to(web.folder / "other/far.mar")
    properties = f"allowed_urls={web.url}/allowed/.*\ncors_allowed_origin=*\nvmargs=-Xmx1g"
    flags = "--disable-token", "--enable-model-api", "--models", "shop.mar"
    with TorchServe(folder, *flags, properties=properties) as server:
        wait_for(lambda: server.manage("GET /models/shop").status == 200, "the registration")
        early = server.send("{}", path="/predictions/shop")
        paths = "/ping", "/v2/health/live", "/v2/health/ready", "/v1/models/shop"
        server.while_loading = [server.get(path).status for path in paths]
        hold.unlink()
        server.early_reply = early.reply()
        yield server.wait_ready()
    for event in server.events():
        _check_against_its_declaration(event)


def test_a_slow_load_is_live_but_not_ready_and_calls_wait_for_it(server):
    assert server.while_loading == [200, 200, 503, 503]
    assert server.early_reply.json["name"] == "shop"
    assert server.get("/ping").json == {"status": "Healthy"}
    assert server.get("/v1/models/shop").json["ready"] is True
    assert "vmargs" in server.event("config_ignored")["message"]


def test_a_version_is_swapped_and_scaled_under_load_with_no_failed_call(server):
    def keep_calling():
        while not is_done.is_set():
            reply = server.predict("swap")
            answers.append(reply.json["version"] if reply.status == 200 else reply.body)

    def change(request):
        assert server.manage(request).status == 200
        count = len(answers)
        wait_for(lambda: len(answers) > count + 10, "more answers")

    assert server.manage("POST /models?url=swap-1.0.mar").status == 200
    old_pid, answers, is_done = server.predict("swap").json["pid"], [], threading.Event()
    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(keep_calling) for _ in range(4)]
        try:
            change("POST /models?url=swap-2.0.mar&initial_workers=1")
            assert set(answers) == {"1.0"}
            change("PUT /models/swap/2.0/set-default")
            assert server.manage("DELETE /models/swap/2.0").status == 403
            change("DELETE /models/swap/1.0")
            change("PUT /models/swap?min_worker=2&synchronous=true")
        finally:
            is_done.set()
    assert [caller.result() for caller in callers]
    assert (set(answers), answers[-1], is_running(old_pid)) == ({"1.0", "2.0"}, "2.0", False)
    (described,) = server.manage("GET /models/swap/all").json
    assert [worker["status"] for worker in described["workers"]] == ["READY", "READY"]
    assert server.manage("PUT /models/swap?min_worker=0&synchronous=true").status == 200
    assert (server.predict("swap").status, server.ping()) == (503, 200)
    assert server.manage("DELETE /models/swap").status == 200
    assert server.predict("swap").json["type"] == "ModelNotFoundException"


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ("", 400, "url is required"),
        ("url=shop.mar", 409, "already registered"),
        ("url=none.mar", 404, "not found at"),
        ("url=junk.mar", 400, "is not a .tar.gz"),
        ("url=broken.mar", 500, "it is broken"),
        ("url=swap-1.0.mar&batch_size=many", 400, "batch_size must be a whole number"),
        ("url=swap-1.0.mar&batch_size=0", 400, "batch_size is '0'"),
        ("url=swap-1.0.mar&model_name=a/b", 400, "a URL's path"),
    ],
)
def test_a_bad_registration_says_why_and_leaves_nothing(server, query, status, words):
    reply = server.manage(f"POST /models?{query}")
    assert (reply.status, reply.json["code"]) == (status, status)
    assert words in reply.json["message"]
    assert [each["modelName"] for each in server.manage("GET /models").json["models"]] == ["shop"]
    assert server.ping() == 200


def test_only_allowed_urls_are_fetched_even_after_a_redirect(server, web):
    def register(url):
        return server.manage("POST /models", {"url": url, "initial_workers": 0})

    far = web.folder / "other/far.mar"
    urls = [f"{web.url}/{path}/far.mar" for path in ("other", "allowed/../other", "allowed/%2e%2e")]
    for url in (*urls, str(far), f"file://{far}", "link.mar"):
        assert register(url).status == 404
    assert web.asked == []
    assert "allowed_urls" in register(f"{web.url}/allowed/to/other/far.mar").json["message"]
    assert web.asked == ["/allowed/to/other/far.mar"]
    assert register(f"{web.url}/allowed/to/allowed/far.mar?signature=hush").status == 200
    assert server.manage("DELETE /models/far").status == 200
    assert "hush" not in server.log


@pytest.mark.parametrize(
    "request_", ["GET /models", "POST /models?url=swap-1.0.mar", "GET /models/shop", "GET /status"]
)
def test_management_is_not_on_another_port(server, request_):
    for role in ("inference", "metrics"):
        assert server.ask(role, request_).json["type"] == "ResourceNotFoundException"


def test_errors_are_torchserves_and_what_is_left_out_is_named(server):
    failed = server.predict("shop", {"do": "raise"})
    said = {"code": 503, "type": "InternalServerException", "message": "Prediction failed"}
    assert (failed.status, failed.json) == (503, said)
    assert "KeyError" in server.event("request_failed", request_id=failed.request_id)["message"]
    assert "workflows" in server.manage("GET /workflows").json["message"]
    assert "workflows" in server.post("", path="/wfpredict/a").json["message"]
    assert "OpenAPI" in server.ask("inference", "OPTIONS /").json["message"]


@pytest.mark.parametrize("rest", ["", "rank", "v1/chat/completions"])
def test_the_path_after_the_version_reaches_the_handler(server, rest):
    assert server.predict(f"shop/1/{rest}").json["rest"] == rest


@pytest.mark.parametrize("version", ["2.0", "all"])
def test_the_default_does_not_answer_for_another_version(server, version):
    assert server.predict(f"shop/{version}").json["type"] == "ModelVersionNotFoundException"


def test_a_browser_may_call(server):
    asking = {"Access-Control-Request-Method": "POST"}
    replies = Call(server.port, "OPTIONS", "/predictions/shop", None, asking).reply()
    replies = [replies, server.predict("shop"), server.predict("none")]
    assert [reply.status for reply in replies] == [200, 200, 404]
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {"*"}


def test_metrics_have_torchserves_names_and_stokers(server):
    for _ in range(3):
        assert server.predict("shop/1.0").status == 200
    text = server.ask("metrics", "GET /metrics").body.decode()
    labels = f'{{model_name="shop",model_version="1.0",hostname="{os.uname().nodename}",}}'
    assert f"ts_inference_requests_total{labels} 3.0\n" in text
    assert f"ts_queue_latency_microseconds{labels} " in text
    assert "stoker_requests_total " in text and "stoker_active_requests " in text
    only = server.ask("metrics", "GET /metrics?name[]=Requests2XX").body.decode()
    assert len(only.splitlines()) == 2


def test_a_load_that_is_called_off_is_no_failure(server):
    def count_loads():
        return len(server.events("handler_output", message="loading"))

    count = len(server.events("model_unloaded"))
    assert server.manage("PUT /models/shop?min_worker=0&synchronous=true").status == 200
    wait_for(lambda: server.events("model_unloaded")[count:], "the log to catch up")
    (server.folder / "hold").touch()
    before = count_loads()
    server.manage("PUT /models/shop?min_worker=1")
    wait_for(lambda: count_loads() > before, "the load")
    with socket.create_connection(("127.0.0.1", server.port_of("management"))) as connection:
        scale = b"PUT /models/shop?min_worker=%d HTTP/1.1\r\nHost: a\r\n\r\n"
        connection.sendall(scale % 0 + scale % 1)  # The second comes before the load has stopped.
        wait_for(lambda: count_loads() > before + 1, "the next load")
    status = server.ping()
    (server.folder / "hold").unlink()
    assert (status, server.wait_ready().predict("shop").status) == (200, 200)


def test_ping_fails_while_workers_are_dead(server):
    status = server.status()
    (server.folder / "break").touch()
    (worker,) = status["workers"]
    os.kill(worker_parent := psutil.Process(worker["pid"]).ppid(), signal.SIGKILL)
    wait_for(lambda: not is_running(worker_parent), "the template to go")
    os.kill(worker["pid"], signal.SIGKILL)
    wait_for(lambda: server.ping() == 500, "/ping to fail")
    assert server.get("/v2/health/live").status == 503
    (server.folder / "break").unlink()
    server.wait_ready()


def test_what_is_registered_outlives_the_front_and_its_own_archive(server):
    for version in ("1.0", "2.0"):
        archive = write_mar(server.folder / "store/latest.mar", "swap", version)
        assert server.manage("POST /models?url=latest.mar&initial_workers=0").status == 200
    archive.unlink()
    server.manage("PUT /models/swap/2.0?min_worker=1")
    server.manage("PUT /models/swap/2.0/set-default")
    os.kill(front := server.status()["pid"], signal.SIGKILL)
    wait_for(lambda: not is_running(front), "the front to go")
    assert server.predict("swap").json["version"] == "2.0"
    assert [each["minWorkers"] for each in server.manage("GET /models/swap/all").json] == [0, 1]
    server.wait_ready()
    for version in ("1.0", "2.0"):
        assert server.manage(f"DELETE /models/swap/{version}").status == 200
    assert len(list(server.folder.glob("stoker-*/archives/*"))) == 1
