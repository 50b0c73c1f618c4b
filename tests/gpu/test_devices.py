"""Several GPUs, lost GPUs and broken drivers: faults that only stand-ins can be given."""

import json
import os
import signal

import psutil
import pytest
import torch

from stoker.common._errors import StartError
from stoker.common._settings import Settings
from stoker.host._host import visible_gpus
from stoker.pool.policy._placement import place_workers
from tests.harness import make_model, wait_for


def uuid(index):
    return f"GPU-{index}-stand-in"


def monitor_of(server):
    children = psutil.Process(server.status()["pid"]).children()
    return next((each.pid for each in children if "stoker.monitor" in each.cmdline()), None)


def test_each_worker_has_its_own_gpu_through_kills_and_losses(serve, stand_ins, tmp_path):
    gpus = stand_ins(count=4)
    server = serve("gpu_puppet", environ=gpus.environ)
    workers = server.workers()
    assert [worker["gpus"] for worker in workers] == [[uuid(index)] for index in range(4)]
    assert sorted(gpus.pids_that_initialised_cuda()) == sorted(w["pid"] for w in workers)
    wait_for(lambda: [gpu["used_mb"] for gpu in server.status()["gpus"]] == [310] * 4)
    assert server.status()["gpus"][0]["utilization_percent"] == 7

    server.worker_pid()
    os.kill(workers[2]["pid"], signal.SIGKILL)
    server.event("worker_ready", worker=5)
    assert server.workers()[-1]["gpus"] == [uuid(2)]

    gpus.set("xid-0", 45)
    assert not server.event("gpu_xid", xid=45)["fatal"]
    doomed = server.occupy()
    gpus.set("xid-0", 79)
    assert doomed.reply().error["code"] == "gpu_error"
    gpus.set("lost-1")
    server.event("gpu_lost", gpu=uuid(1))
    wait_for(lambda: len(server.workers()) == 2)
    assert server.ping() == 200
    assert server.invoke("look_around").json["visible"] == [uuid(3)]

    gpus.set("lost-2")
    gpus.set("xid-3", 48)
    assert "is lost" in server.wait_state("dead")["reason"]
    assert (server.ping(), server.invoke().status) == (503, 503)

    os.kill(server.status()["pid"], signal.SIGKILL)  # An Xid is told only once.
    assert server.wait_exit() == 1
    assert "Every GPU is lost" in server.event("start_failed")["message"]


def test_the_users_own_choices_are_honoured(serve, stand_ins):
    chosen = {"CUDA_VISIBLE_DEVICES": "3,GPU-1", "PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}
    server = serve("gpu_puppet", environ=stand_ins(count=4).environ | chosen, gpus_per_worker="all")
    seen = server.invoke("look_around").json
    assert (len(server.workers()), seen["visible"]) == (1, [uuid(3), uuid(1)])
    assert seen["allocator"] is None


class TestWithoutTraffic:
    @pytest.fixture(scope="class")
    @classmethod
    def setup(cls, serve_for_module, stand_ins):
        gpus = stand_ins()
        options = {"health_interval_s": 0.1, "health_timeout_s": 2}
        return gpus, serve_for_module("gpu_puppet", environ=gpus.environ, **options)

    @pytest.mark.parametrize(
        ("fault", "event"), [("poisoned", "worker_recycled"), ("wedged", "worker_killed")]
    )
    def test_a_broken_gpu_is_found(self, setup, fault, event):
        gpus, server = setup
        pid = server.worker_pid()
        gpus.set(f"{fault}-{pid}")
        server.event(event, pid=pid)
        assert server.worker_pid() != pid

    def test_a_dead_monitor_is_replaced_and_a_hung_one_delays_nothing(self, setup):
        gpus, server = setup
        first = monitor_of(server)
        os.kill(first, signal.SIGKILL)
        server.event("nvml_unavailable")
        wait_for(lambda: monitor_of(server) not in (first, None))
        gpus.set("nvml_hangs")
        wait_for(lambda: server.status()["gpus"][0]["age_s"] > 2)
        assert server.invoke("exit_now").status == 500
        assert (server.invoke("use_gpu").status, server.ping()) == (200, 200)


def test_a_driver_that_is_too_old_stops_the_start_with_the_remedy(serve, stand_ins):
    environ = stand_ins(cuda_version=11040).environ
    server = serve("gpu_puppet", environ=environ, wait=False, preload="off")
    assert server.wait_exit() == 1
    message = server.event("start_failed")["message"]
    assert "it runs CUDA 11.4, and torch is built for 12.8" in message
    assert "STOKER_DEVICE=cpu" in message


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
def test_a_cpu_build_of_torch_beside_a_gpu_takes_device_cpu(serve, stand_ins):
    environ = stand_ins().driver_environ
    server = serve(environ=environ, wait=False)
    assert server.wait_exit() == 1
    assert "is a CPU build" in server.event("start_failed")["message"]
    assert serve(environ=environ, device="cpu").workers()[0]["device"] == "cpu"


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
@pytest.mark.parametrize(("nvml_check", "stage"), [(None, "imports"), ("0", "torch")])
def test_a_cuda_build_of_torch_initialises_the_driver_in_no_template_that_is_forked(
    serve, stand_ins, tmp_path, nvml_check, stage
):
    (tmp_path / "inference.py").write_text(
        "import torch\ntorch.cuda.is_available()\ndef model_fn(model_dir): pass\n"
    )
    gpus = stand_ins()
    overruled = {"PYTORCH_NVML_BASED_CUDA_CHECK": nvml_check} if nvml_check else {}
    server = serve(tmp_path, environ=gpus.driver_environ | overruled, wait=False)
    assert server.event("preloaded")["stage"] == stage
    # The stand-in is too slight for real CUDA, so a worker gets no further than cuInit.
    worker = server.event("start_failed")["pid"]
    assert gpus.pids_that_initialised_cuda().index(worker) == (1 if nvml_check else 0)


def test_device_cuda_without_a_gpu_stops_the_start(serve):
    server = serve(environ={"CUDA_VISIBLE_DEVICES": ""}, device="cuda", wait=False)
    assert server.wait_exit() == 1
    assert "no usable GPU" in server.event("start_failed")["message"]


@pytest.mark.parametrize(("model_mb", "overlaps"), [(1000, True), (5000, False)])
def test_a_replacement_starts_early_only_where_two_copies_fit(
    serve, stand_ins, tmp_path, model_mb, overlaps
):
    load = json.dumps({"seconds": 0.3, "size_mb": model_mb})
    (make_model(tmp_path, "gpu_puppet") / "load.json").write_text(load)
    server = serve(tmp_path, environ=stand_ins().environ, max_requests=10)
    pid = server.worker_pid()
    assert {server.worker_pid() for _ in range(7)} == {pid}
    server.event("worker_ready", worker=2)
    order = [
        e["event"] for e in server.events() if e["event"] in ("worker_ready", "worker_recycled")
    ]
    assert order[1] == ("worker_ready" if overlaps else "worker_recycled")
    assert not server.events("start_failed")


INVENTORY = ["GPU-aa", "GPU-ab", "GPU-c"]


@pytest.mark.parametrize(
    ("variable", "visible"),
    [
        (None, INVENTORY),
        ("", []),
        ("-1", []),
        ("2, 0", ["GPU-c", "GPU-aa"]),
        ("0,7,1", ["GPU-aa"]),
        ("GPU-ab,GPU-a", ["GPU-ab"]),
        ("0,0", []),
        ("MIG-x", ["MIG-x"]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(variable, visible):
    assert visible_gpus(INVENTORY, variable) == visible


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"workers": 4, "spare_workers": 1}, [("a", 2, 1), ("b", 1, 0), ("c", 1, 0)]),
        ({"workers": 1}, [("a", 1, 0)]),
        ({"gpus_per_worker": 2}, [("ab", 1, 0)]),
        ({"device": "cpu"}, [("", 1, 0)]),
    ],
)
def test_workers_are_dealt_out_over_the_gpus(settings, expected):
    placements = place_workers(Settings(**settings), "abc")
    assert [("".join(each.gpus), each.workers, each.spares) for each in placements] == expected


def test_more_gpus_per_worker_than_there_are_is_refused():
    with pytest.raises(StartError, match="only 3 GPUs"):
        place_workers(Settings(gpus_per_worker=4), "abc")
