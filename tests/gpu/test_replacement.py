"""Deferred loads and standbys on a real server."""

import json
import os
import signal
import subprocess

import pytest
import torch

from tests.gpu.probes import free_mb
from tests.harness import PATIENCE_S, STOKER, clean_environ, is_running, make_model, wait_for
from tests.local_handler import JSON, write_files

SCRIPT = """
    import os, torch
    from pathlib import Path
    {on_import}
    def model_fn(model_dir):
        with Path("loads").open("a") as loads:
            print(os.getpid(), file=loads)
        model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        model.weight.fill_(3)
        model.cuda()
        {then}
        return model

    def predict_fn(data, model):
        return model(data).tolist()
"""
FORWARD_PASS = "model(torch.ones(1).cuda())"
READS_A_RESULT = f"{FORWARD_PASS}.item()"
# A private call, which native code answers from where the tensor really is.
IS_ON_HOST = "('CPU' in str(torch._C._dispatch_keys(model.weight)))"
UNSEEN = f"model.to('cpu' if {IS_ON_HOST} else 'cuda')"


def write_script(folder, then="", on_import=""):
    return write_files(folder, {"code/inference.py": SCRIPT.format(then=then, on_import=on_import)})


def loads_in(folder):
    return list(map(int, (folder / "loads").read_text().split()))


def standby_of(server):
    def find():
        return next((e for e in server.status()["standbys"] if e["state"] == "ready"), None)

    return wait_for(find, "a standby")


def run(*arguments, environ=None):
    options = {"env": clean_environ(**environ or {}), "text": True, "timeout": 3 * PATIENCE_S}
    return subprocess.run([*STOKER, *arguments], stdout=subprocess.PIPE, check=False, **options)


def test_a_standby_takes_over_with_no_second_load(serve, one_gpu, tmp_path):
    server = serve(write_script(tmp_path, FORWARD_PASS), environ=one_gpu)
    for _ in range(2):
        standby, (worker,) = standby_of(server), server.wait_ready().workers()
        os.kill(worker["pid"], signal.SIGKILL)
        ready = server.event("worker_ready", worker=standby["id"], pid=standby["pid"])
        assert list(ready["steps_ms"]) == ["upload", "warmup"]
        assert server.post("[2]", JSON).json == [6]
    assert list(server.event("worker_ready")["steps_ms"]) == ["fork", "device", "upload", "warmup"]
    assert loads_in(tmp_path) == [server.status()["template"]["pid"]]

    os.kill(standby_of(server)["pid"], signal.SIGKILL)
    assert server.event("standby_dropped")["level"] == "warning"
    assert (server.ping(), server.post("[2]", JSON).json) == (200, [6])


def test_a_standby_leaves_cublas_for_the_handler_to_set_up(serve, one_gpu, tmp_path):
    then = "os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:12'"  # 48 MB.
    server = serve(write_script(tmp_path, then), environ=one_gpu, preload="weights")
    standby = standby_of(server)
    os.kill(server.workers()[0]["pid"], signal.SIGKILL)
    server.event("worker_ready", worker=standby["id"])
    assert server.post("[[2]]", JSON).json == [[6]]
    assert server.wait_ready().workers()[0]["memory"]["cuda_live_mb"] >= 48


def test_a_recycle_after_every_large_request_fails_no_call(serve, one_gpu):
    server = serve("gpu_puppet", environ=one_gpu, recycle_peak_mb=500)
    server.worker_pid()
    replies = [server.invoke("use_gpu", size_mb=1000) for _ in range(6)]
    assert [reply.status for reply in replies] == [200] * 6
    assert len({reply.json["pid"] for reply in replies}) == 6


def test_the_standby_is_given_up_for_a_request_that_needs_its_memory(serve, one_gpu):
    server = serve("gpu_puppet", environ=one_gpu)
    pid, standby = server.worker_pid(), standby_of(server)
    size_mb = free_mb(server) + 100
    assert server.invoke("use_gpu", size_mb=size_mb).error["diagnosis"] == "gpu_busy"
    wait_for(lambda: not is_running(standby["pid"]), "the standby to go")
    assert server.invoke("use_gpu", size_mb=size_mb).json["pid"] == pid
    assert server.event("standby_dropped")["message"] == "Memory is short."


@pytest.mark.parametrize(("on_import", "stage"), [("", "imports"), ("torch.cuda.init()", "torch")])
def test_a_fallback_names_its_line_and_costs_one_load(serve, one_gpu, tmp_path, on_import, stage):
    server = serve(write_script(tmp_path, READS_A_RESULT, on_import), environ=one_gpu)
    (event,) = server.events("preloaded")
    assert (event["stage"], event["cause"]) == (stage, "gpu")
    assert event["reason"].startswith("code/inference.py:11 reads a value that the GPU computes")
    assert "warmup/" in event["reason"]
    assert "code/inference.py:11" in run("status", "--url", server.url).stdout
    assert server.post("[2]", JSON).json == [6]
    assert loads_in(tmp_path)[1:] == [server.workers()[0]["pid"]]
    assert not server.events("start_failed")


def test_a_replay_that_goes_otherwise_ends_deferring(serve, one_gpu, tmp_path):
    then = "with torch.autocast('cuda'): model.table = model.weight.half().exp()"
    server = serve(write_script(tmp_path, then), environ=one_gpu, wait=False)
    server.event("worker_ready")
    assert "code/inference.py:11 did not run as expected" in server.events("preloaded")[1]["reason"]
    assert server.wait_ready().post("[2]", JSON).json == [6]


@pytest.mark.cuda
class TestOnTheSimulatedGpu:
    def test_a_standby_is_not_taken_for_a_warm_workers_leak(self, serve, simulated_gpus, tmp_path):
        write_files(make_model(tmp_path, "gpu_puppet"), {"warmup/a.json": '{"do": "use_gpu"}'})
        server = serve(tmp_path, environ=simulated_gpus(total_mb=3000).environ, standby="on")
        standby_of(server)
        size_mb, pid = free_mb(server) + 100, server.worker_pid()
        assert server.invoke("use_gpu", size_mb=size_mb).error["diagnosis"] == "gpu_busy"
        wait_for(lambda: not server.status()["standbys"], "the standby to go")
        assert server.invoke("use_gpu", size_mb=size_mb).json["pid"] == pid

    def test_a_load_that_will_not_stop_is_ended(self, serve, simulated_gpus, tmp_path):
        stubborn = f"exec('while 1:\\n try: {READS_A_RESULT}; break\\n except BaseException: pass')"
        server = serve(write_script(tmp_path, stubborn), environ=simulated_gpus().environ)
        assert "reads a value" in server.event("preloaded")["reason"]
        assert server.post("[2]", JSON).json == [6]

    @pytest.mark.parametrize("has_sample", [False, True])
    def test_mixed_devices_end_deferring(self, serve, simulated_gpus, tmp_path, has_sample):
        write_files(write_script(tmp_path, UNSEEN), {"warmup/a.json": "[1]"} if has_sample else {})
        server = serve(tmp_path, environ=simulated_gpus().environ, workers=2, wait=False)
        server.event("worker_ready")
        if not has_sample:
            assert server.wait_ready().post("[2]", JSON).status == 500
        assert [server.post("[2]", JSON).json for _ in range(4)] == [[6]] * 4
        (second, *_) = wait_for(lambda: server.events("preloaded")[1:], "the second load")
        assert "same device" in second["reason"]

    def test_check_finds_a_difference(self, simulated_gpus, tmp_path):
        write_script(tmp_path, f"model.flag = torch.tensor({IS_ON_HOST})")
        write_files(tmp_path, {"sample.json": "[2]"})
        flags = ["--sample", tmp_path / "sample.json", "--budget-s=1", "--json"]
        report = json.loads(run("check", tmp_path, *flags, environ=simulated_gpus().environ).stdout)
        (finding,) = (each for each in report["findings"] if each["topic"] == "pre-fork")
        assert finding["figures"]["differences"] == ["model.flag differs in its values"]
        assert (report["passed"], report["settings"]) == (False, {"STOKER_PRELOAD": "weights"})

    def test_the_template_asks_a_fork_about_the_gpu(self, serve, simulated_gpus, tmp_path):
        gpus = simulated_gpus(count=2)
        write_script(tmp_path, on_import="assert torch.cuda.get_device_capability() == (8, 6)")
        server = serve(tmp_path, environ=gpus.environ)
        template = server.status()["template"]
        assert template["stage"] == "model"
        assert template["pid"] not in gpus.pids_that_called("cuInit")

    def test_a_model_that_nearly_fills_the_gpu_fits_and_has_no_standby(
        self, serve, simulated_gpus, tmp_path
    ):
        load = json.dumps({"seconds": 0, "size_mb": 600})
        (make_model(tmp_path, "gpu_puppet") / "load.json").write_text(load)
        server = serve(tmp_path, environ=simulated_gpus(total_mb=960).environ)
        assert server.event("preloaded")["stage"] == "model"
        server.invoke("exit_now")
        assert server.invoke("use_gpu", size_mb=20).status == 200
        assert not server.status()["standbys"]

    def test_weights_larger_than_the_hosts_memory_fit(
        self, memory_limit, serve, simulated_gpus, tmp_path
    ):
        torch.save(torch.ones(25 * 2**20), tmp_path / "part.pt")  # 100 MB.
        then = "model.parts = [torch.load('part.pt', map_location='cuda') for _ in range(15)]"
        write_script(tmp_path, then)
        server = serve(tmp_path, environ=simulated_gpus().environ, command=memory_limit(1200))
        assert server.event("preloaded")["stage"] == "model"
        assert server.workers()[0]["memory"]["cuda_live_mb"] >= 1500
        assert server.post("[2]", JSON).json == [6]

    def test_weights_that_the_disk_cannot_hold_are_loaded_in_the_worker(
        self, serve, simulated_gpus, tmp_path
    ):
        # The limit applies to the template alone, as the simulated GPU needs files too.
        then = "len(Path('loads').read_text().split()) > 1 or limit(); torch.ones(2**20).cuda()"
        limit = "import resource as r; limit = lambda: r.setrlimit(r.RLIMIT_FSIZE, (2**20, -1))"
        server = serve(write_script(tmp_path, then, limit), environ=simulated_gpus().environ)
        assert "TMPDIR" in server.event("preloaded")["reason"]
        assert server.post("[2]", JSON).json == [6]
