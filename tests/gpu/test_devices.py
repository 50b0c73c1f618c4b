"""Several GPUs, lost GPUs and broken drivers: faults that only simulated GPUs can be given."""

import json
import os
import signal

import psutil
import pytest
import torch

from tests.harness import make_model, wait_for

pytestmark = pytest.mark.cuda


def uuid(index):
    return f"GPU-{index}-simulated"


def monitor_of(server):
    children = psutil.Process(server.status()["pid"]).children()
    return next((each.pid for each in children if "stoker.monitor" in each.cmdline()), None)


def test_each_worker_has_its_own_gpu_through_kills_and_losses(serve, simulated_gpus, tmp_path):
    gpus = simulated_gpus(count=4)
    server = serve("gpu_puppet", environ=gpus.environ, standby="off")
    workers = server.workers()
    assert [worker["gpus"] for worker in workers] == [[uuid(index)] for index in range(4)]
    assert sorted(gpus.pids_that_called("cuInit")) == sorted(w["pid"] for w in workers)
    assert server.event("preloaded")["stage"] == "model"  # Though NVML starts a thread.
    wait_for(lambda: all(310 <= gpu["used_mb"] < 330 for gpu in server.status()["gpus"]))
    assert server.status()["gpus"][0]["utilization_percent"] == 7

    assert server.invoke("look_around").json["counts"] == [1, 1]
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


def test_each_mig_slice_is_a_gpu_but_shares_its_cards_fate(serve, simulated_gpus):
    gpus, slices = simulated_gpus(count=2, mig=""), ["MIG-0-simulated", "MIG-1-simulated"]
    server = serve("gpu_puppet", environ=gpus.environ, standby="off")
    assert [worker["gpus"] for worker in server.workers()] == [[each] for each in slices]
    assert [gpu["total_mb"] for gpu in server.status()["gpus"]] == [8000, 8000]
    reply = server.invoke("use_gpu", size_mb=9000)
    assert (reply.status, "NVML_SUCCESS" in reply.error["message"]) == (507, True)
    gpus.set("xid-0", 79)
    server.wait_state("dead")
    assert all(server.event("gpu_lost", gpu=each) for each in slices)


def test_the_users_own_choices_are_honoured(serve, simulated_gpus):
    chosen = {"CUDA_VISIBLE_DEVICES": "3,GPU-1", "PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}
    server = serve(
        "gpu_puppet", environ=simulated_gpus(count=4).environ | chosen, gpus_per_worker="all"
    )
    seen = server.invoke("look_around").json
    assert (len(server.workers()), seen["visible"]) == (1, [uuid(3), uuid(1)])
    assert (seen["allocator"], seen["counts"]) == (None, [2, 2])


class TestWithoutTraffic:
    @pytest.fixture(scope="class")
    @classmethod
    def setup(cls, serve_for_module, simulated_gpus):
        gpus = simulated_gpus()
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


def test_a_driver_that_is_too_old_stops_the_start_with_the_remedy(serve, simulated_gpus):
    environ = simulated_gpus(cuda_version=11040).environ
    server = serve("gpu_puppet", environ=environ, wait=False, preload="off")
    assert server.wait_exit() == 1
    message = server.event("start_failed")["message"]
    assert f"it runs CUDA 11.4, and torch is built for {torch.version.cuda}" in message
    assert "STOKER_DEVICE=cpu" in message


@pytest.mark.parametrize(("nvml_check", "stage"), [("1", "model"), ("0", "torch")])
def test_the_driver_is_initialised_in_no_template_that_is_forked(
    serve, simulated_gpus, nvml_check, stage
):
    gpus = simulated_gpus()
    server = serve(
        "gpu_puppet", environ=gpus.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": nvml_check}
    )
    assert server.event("preloaded")["stage"] == stage
    assert gpus.pids_that_called("cuInit").index(server.worker_pid()) == (nvml_check == "0")


def test_a_driver_without_virtual_memory_does_without_expandable_segments(serve, simulated_gpus):
    gpus = simulated_gpus(no_virtual_memory="")
    server = serve("gpu_puppet", environ=gpus.environ)
    assert server.invoke("use_gpu", size_mb=500).status == 200
    assert "expandable_segments:False" in server.event("handler_output", level="warning")["message"]


def test_memory_is_mapped_once_for_a_run_of_large_requests(serve, simulated_gpus, tmp_path):
    gpus = simulated_gpus()
    server = serve("gpu_puppet", environ=gpus.environ, standby="off")
    first = server.occupy("use_gpu", size_mb=1000, until=tmp_path / "go")
    calls = [server.begin("use_gpu", size_mb=1000) for _ in range(10)]
    server.wait_queue(10)
    (tmp_path / "go").touch()
    assert {call.reply().status for call in (first, *calls)} == {200}
    assert 2 * 49 <= len(gpus.pids_that_called("cuMemMap")) <= 2 * 55  # Pieces of 20 MB.


def test_no_memory_is_unmapped_under_a_second_gpus_kernels(serve, simulated_gpus):
    server = serve("gpu_puppet", environ=simulated_gpus(count=2).environ, gpus_per_worker=2)
    pid = server.worker_pid()
    assert server.invoke("use_second_gpu", size_mb=1000, seconds=1).status == 200
    assert server.invoke("use_gpu").json["pid"] == pid


@pytest.mark.parametrize(("model_mb", "overlaps"), [(1000, True), (5000, False)])
def test_a_replacement_starts_early_only_where_two_copies_fit(
    serve, simulated_gpus, tmp_path, model_mb, overlaps
):
    load = json.dumps({"seconds": 0.3, "size_mb": model_mb})
    (make_model(tmp_path, "gpu_puppet") / "load.json").write_text(load)
    server = serve(tmp_path, environ=simulated_gpus().environ, max_requests=10, preload="weights")
    pid = server.worker_pid()
    assert {server.worker_pid() for _ in range(7)} == {pid}
    server.event("worker_ready", worker=2)
    order = [
        e["event"] for e in server.events() if e["event"] in ("worker_ready", "worker_recycled")
    ]
    assert order[1] == ("worker_ready" if overlaps else "worker_recycled")
    assert not server.events("start_failed")
