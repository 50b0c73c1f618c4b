"""A store of models: the host's contract, a laptop that plays the host, and harm that stays put."""

import json
import os
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest

from stoker.common import StartError
from stoker.model import open_store
from stoker.system import Cgroup
from tests.harness import STOKER, Call, is_running, make_model, wait_for
from tests.local_handler import JSON, torchserve_files, write_files, zip_of

NAMED = """
    import utils
    def model_fn(model_dir): pass
    def predict_fn(data, model, context): return [utils.NAME, context.model_name]
"""
HEAVY = """
    def model_fn(model_dir): return b"1" * ({} << 20)
    def predict_fn(data, model): return len(model) >> 20
"""
SHARED = """
    def model_fn(model_dir): return open(model_dir + "/weights.txt").read()
    def predict_fn(data, model): return ["shared", model]
"""
GATED = """
    import pathlib, time
    def model_fn(model_dir):
        pathlib.Path(model_dir, "loading").touch()
        while not pathlib.Path(model_dir, "go").exists(): time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for name in ("a", "b", "team/c"):
        write_files(store / name, {"code/inference.py": NAMED, "code/utils.py": f"NAME = {name!r}"})
    with tarfile.open(store / "packed.tar.gz", "w:gz") as archive:
        archive.add(store / "a", ".")
    handler = "def handle(data, context): return data and [['old']]"
    (store / "old.mar").write_bytes(zip_of(torchserve_files(handler)))
    write_files(store, {"broken/inference.py": "raise ValueError('no weights')"})
    write_files(store, {"gated/inference.py": GATED})
    make_model(store / "puppet", "puppet")
    write_files(store, {"code/inference.py": SHARED, "bare/weights.txt": "7"})
    return store


@pytest.fixture(scope="module")
def running(serve_for_module, store):
    return serve_for_module(store, environ={"SAGEMAKER_MULTI_MODEL": "true"})


@pytest.fixture
def server(running):
    yield running
    for model in running.status()["models"]:
        running.unload(model["name"])


def call(server, name, **headers):
    return server.post("{}", JSON, path=f"/models/{name}/invoke", headers=headers)


def test_the_stores_script_serves_only_the_models_that_have_none(server, store):
    assert [server.load(name, store / name).status for name in ("bare", "a")] == [200, 200]
    assert [call(server, name).json for name in ("bare", "a")] == [["shared", "7"], ["a", "a"]]


def test_a_stores_misnamed_script_stops_the_start(tmp_path):
    write_files(tmp_path, {"code/serve.py": SHARED})
    with pytest.raises(StartError, match="code has a handler that no model would use"):
        open_store(str(tmp_path), tmp_path)


def test_an_unknown_route_is_told_one_that_a_store_has(server):
    assert "POST to /models/NAME/invoke" in server.get("/nowhere").error["message"]


def test_a_models_whole_life(server, store):
    assert (server.ping(), server.get("/models").json) == (200, {"models": []})
    missing = call(server, "x1"), server.get("/models/x1"), server.unload("x1")
    assert [reply.status for reply in missing] == [404] * 3
    before = set(server.descendants())

    assert '"x1" Version: 1.0 registered' in server.load("x1", store / "a").json["status"]
    assert [server.get(f"/models/x1/{version}").status for version in (1.0, 2.0)] == [200, 404]
    assert server.load("x1", store / "b").status == 409
    described = {"modelName": "x1", "modelUrl": str(store / "a")}
    assert (server.get("/models/x1").json, server.get("/models").json["models"]) == (
        described,
        [described],
    )
    reply = call(server, "x1", **{"X-Amzn-SageMaker-Target-Model": "a.tar.gz"})
    assert reply.json == ["a", "x1"]
    event = server.event("request", request_id=reply.request_id)
    assert (event["model"], event["target_model"]) == ("x1", "a.tar.gz")
    assert b'stoker_model_requests_total{model="x1"} 1' in server.get("/metrics").body

    assert server.unload("x1").status == 200
    assert not any(map(is_running, set(server.descendants()) - before))
    assert call(server, "x1").status == 404


def test_models_keep_their_own_modules_and_dialects_and_are_listed_in_pages(server, store):
    names = ["a", "b", "old.mar", "packed.tar.gz", "team/c"]
    with ThreadPoolExecutor(len(names)) as threads:
        assert {reply.status for reply in threads.map(server.load, names)} == {200}
    assert [call(server, name).json[0] for name in names] == ["a", "b", "old", "a", "team/c"]
    first = server.get("/models?limit=3").json
    server.unload("a")
    second = server.get(f"/models?limit=3&next_page_token={first['nextPageToken']}").json
    assert [each["modelName"] for each in first["models"] + second["models"]] == names
    assert "nextPageToken" not in second
    shown = subprocess.check_output([*STOKER, "status", "--url", server.url], text=True)
    assert "team/c" in shown and "torchserve" in shown


def test_nothing_outside_the_store_is_loaded(server, store, tmp_path):
    write_files(tmp_path, {"inference.py": NAMED})
    (store / "link").symlink_to(tmp_path)
    (store / "holder").mkdir()
    (store / "holder" / "code").symlink_to(tmp_path)
    outside = [
        tmp_path,
        store / "a" / ".." / os.path.relpath(tmp_path, store),
        store,
        "link",
        "holder",
    ]
    assert {server.load("x", url).status for url in [*outside, "s3://bucket/m", "a\0"]} == {400}
    assert server.load("x", "absent").status == 404
    assert server.post("[", JSON, path="/models").status == 400


def test_a_single_model_server_has_no_route_that_loads_code(serve):
    server = serve()
    assert (server.load("x", server.model).status, server.unload("model").status) == (404, 405)


def test_a_load_that_fails_or_hangs_holds_up_no_other(server, store):
    order = json.dumps({"model_name": "gated", "url": "gated"})
    first, second = (server.send(order, JSON, path="/models") for _ in range(2))
    wait_for((store / "gated" / "loading").exists)
    failed = server.load("broken")
    assert (failed.status, "no weights" in failed.error["message"]) == (500, True)
    assert (server.load("a").status, call(server, "gated").status, server.ping()) == (200, 404, 200)
    (store / "gated" / "go").touch()
    assert sorted([first.reply().status, second.reply().status]) == [200, 409]


def test_one_models_crash_or_hang_and_the_root_templates_death_harm_no_other(server):
    server.load("puppet"), server.load("a")
    (pid,) = (worker["pid"] for worker in server.workers() if worker["model"] == "a")
    assert server.invoke("segfault", model="puppet").error["code"] == "worker_died"
    assert server.invoke("hold_gil", model="puppet", deadline_ms=300).status == 504
    os.kill(server.status()["template"]["pid"], signal.SIGKILL)
    server.event("template_died")
    assert (server.ping(), server.load("b").status) == (200, 200)
    assert [call(server, name).status for name in "ab"] == [200, 200]
    assert server.invoke(model="puppet").status == 200
    assert is_running(pid)


def test_an_unload_lets_a_running_call_finish(server, tmp_path):
    server.load("puppet")
    running = server.occupy(model="puppet", until=tmp_path / "go")
    unloading = Call(server.port, "DELETE", "/models/puppet")
    wait_for(lambda: server.get("/models/puppet").status == 404)
    (tmp_path / "go").touch()
    pid = running.reply().json["pid"]
    assert (unloading.reply().status, is_running(pid)) == (200, False)


def test_boto3_and_the_command_name_a_target_model(server, tmp_path):
    runtime = boto3.client("sagemaker-runtime", endpoint_url=server.url)

    def invoke(**target):
        reply = runtime.invoke_endpoint(EndpointName="e", ContentType=JSON, Body="{}", **target)
        return json.load(reply["Body"])[0]

    targets = "b.tar.gz", "packed.tar.gz", "team/c"
    assert [invoke(TargetModel=name) for name in targets] == ["b", "a", "team/c"]
    assert server.post("{}", JSON, path="/predictions/old").json == ["old"]
    for target in ({}, {"TargetModel": "absent.tar.gz"}, {"TargetModel": "../x"}):
        with pytest.raises(runtime.exceptions.ValidationError):
            invoke(**target)
    with pytest.raises(runtime.exceptions.ModelError, match="no weights"):
        invoke(TargetModel="broken")
    (tmp_path / "a.json").write_text("{}")
    command = [*STOKER, "invoke", tmp_path / "a.json", "--url", server.url, "--target-model=a"]
    assert json.loads(subprocess.check_output(command)) == ["a", "a"]


def test_a_model_that_does_not_fit_gets_a_507_or_the_least_recently_used_ones_room(
    memory_limit, serve, tmp_path
):
    write_files(tmp_path, {f"{name}/inference.py": HEAVY.format(200) for name in "abc"})
    write_files(tmp_path, {"huge/inference.py": HEAVY.format(2000), "vast/model.pt": ""})
    os.truncate(tmp_path / "vast" / "model.pt", 2**31)
    server = serve(tmp_path, multi_model=True, command=memory_limit(1500))
    # Room for two. A sum of PSS would vary with the page cache, and with who else has torch loaded.
    free_bytes = Cgroup(membership=Path(f"/proc/{server.process.pid}/cgroup")).free_bytes()
    write_files(tmp_path, {"filler/inference.py": HEAVY.format((free_bytes >> 20) - 550)})
    assert server.load("filler").status == 200

    def predict(name):
        return server.post("{}", JSON, path=f"/predictions/{name}")

    assert [predict(name).json for name in "abac"] == [200] * 4
    assert [event["model"] for event in server.events("model_unloaded", reason="evicted")] == ["b"]
    assert (server.load("huge").status, server.load("vast").status) == (507, 507)
    assert not server.events("preloaded", model="vast")
    assert [predict(name).status for name in ("a", "c", "filler")] == [200] * 3
    assert not server.events("worker_died") + server.events("template_died")

    server.unload("filler")
    write_files(tmp_path, {"absurd/inference.py": "import torch; torch.empty(1 << 46)"})
    assert (predict("absurd").status, predict("vast").status) == (507, 507)
    assert predict("a.tar.gz").json == 200
    assert len(server.events("model_unloaded", reason="evicted")) == 1
    assert len(server.events("model_loaded")) == 4


@pytest.mark.cuda
def test_models_spread_over_the_gpus_and_are_not_blamed_for_each_others_memory(
    serve, simulated_gpus, tmp_path
):
    for name in "abc":
        make_model(tmp_path / name, "gpu_puppet")
    environ = simulated_gpus(count=2).environ
    server = serve(tmp_path, multi_model=True, environ=environ, max_growth_mb=100)
    for name in "abc":
        assert (server.load(name).status, server.invoke(model="a").status) == (200, 200)
    gpus = {worker["model"]: worker["gpus"] for worker in server.workers()}
    assert gpus["a"] == gpus["c"] != gpus["b"]
    for _ in range(3):
        server.invoke("leak_gpu", model="c", size_mb=80)
        assert server.invoke(model="a").status == 200
    server.event("worker_recycled", model="c")
    assert not server.events("worker_recycled", model="a")
