"""Starting, replacing and sharing workers on one GPU, simulated or real."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.probes import free_mb
from tests.harness import make_model, wait_for


@pytest.mark.parametrize("call", ["current_device", "get_arch_list"])
def test_a_handler_that_touches_cuda_on_import_works_unchanged(serve, one_gpu, tmp_path, call):
    (make_model(tmp_path, "gpu_puppet") / "on_import").write_text(f"torch.cuda.{call}()")
    server = serve(tmp_path, environ=one_gpu, preload="weights")
    (event,) = server.events("preloaded")
    assert event["stage"] == "torch"
    assert event["reason"].startswith("importing the handler initialised CUDA")
    assert server.invoke("use_gpu").status == 200
    assert not server.events("start_failed")


def test_the_old_worker_has_gone_before_the_new_one_loads(serve, one_gpu, tmp_path):
    (make_model(tmp_path, "gpu_puppet") / "exclusive").touch()
    server = serve(tmp_path, environ=one_gpu, max_requests=1)
    pids = {server.invoke("start_children", pids=tmp_path / "pids").json["pid"] for _ in range(3)}
    assert len(pids) == 3
    assert not server.events("start_failed")


def test_a_spare_takes_over_from_a_killed_worker(serve, one_gpu):
    server = serve("gpu_puppet", environ=one_gpu, spare_workers=1)
    pids = {worker["state"]: worker["pid"] for worker in server.workers()}
    assert server.worker_pid() == pids["idle"]
    server.invoke("kill_self")
    assert server.invoke("use_gpu").json["pid"] == pids["spare"]


def test_a_leak_outside_torch_is_counted_while_the_replacement_loads(serve, one_gpu, tmp_path):
    load = json.dumps({"seconds": 3, "size_mb": 10})
    (make_model(tmp_path, "gpu_puppet") / "load.json").write_text(load)
    server = serve(tmp_path, environ=one_gpu, preload="weights")
    size_mb = free_mb(server) // 16
    statuses = [server.invoke("leak_outside_torch", size_mb=size_mb).status for _ in range(30)]
    assert statuses == [200] * 30
    assert server.events("worker_recycled", reason="gpu_growth")


class TestTwoWorkersOnOneGpu:
    @pytest.fixture
    def server(self, serve, one_gpu):
        return serve("gpu_puppet", environ=one_gpu, workers=2)

    def call_both(self, server, orders):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda order: server.invoke(**order), orders))

    def test_neither_is_recycled_for_the_others_jobs(self, server):
        room_mb, dice = free_mb(server), random.Random(1)
        orders = [
            {"do": "use_gpu", "size_mb": room_mb * dice.uniform(0.03, 0.4), "seconds": 0.03}
            for _ in range(80)
        ]
        replies = self.call_both(server, orders)
        assert {reply.status for reply in replies} == {200}
        assert len({reply.json["pid"] for reply in replies}) == 2
        assert not server.events("worker_recycled")

    def test_a_leak_outside_torch_is_found_though_both_are_always_busy(self, server):
        order = {"do": "leak_outside_torch", "size_mb": free_mb(server) // 40}
        assert {reply.status for reply in self.call_both(server, [order] * 60)} == {200}
        assert server.events("worker_recycled", reason="gpu_growth")

    def test_a_request_that_its_neighbour_crowds_out_is_told_to_retry(self, server, tmp_path):
        size_mb = free_mb(server) * 0.6
        holder = server.begin("use_gpu", size_mb=size_mb, until=tmp_path / "go")
        wait_for((tmp_path / "go.held").exists)
        assert server.invoke("use_gpu", size_mb=size_mb).error["diagnosis"] == "gpu_busy"
        (tmp_path / "go").touch()
        assert holder.reply().status == 200
        assert server.wait_ready().invoke("use_gpu", size_mb=size_mb).status == 200
        assert not server.events("worker_recycled")

    def test_memory_that_was_kept_outside_torch_in_one_step_is_cured(self, server):
        room_mb = free_mb(server)
        server.wait_ready().invoke("leak_outside_torch", size_mb=room_mb * 0.5)
        assert server.wait_ready().invoke("use_gpu", size_mb=room_mb * 0.7).status == 507
        assert server.event("worker_recycled")["reason"] == "out_of_memory"
        wait_for(lambda: len(server.events("worker_ready")) == 3, "the replacement")
        assert server.invoke("use_gpu", size_mb=room_mb * 0.7).status == 200


def test_a_first_request_that_runs_out_of_memory_keeps_its_worker(serve, one_gpu):
    server = serve("gpu_puppet", environ=one_gpu | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"})  # 32 MB.
    (worker,) = server.workers()
    assert server.invoke("multiply_and_overfill").status == 507
    assert server.worker_pid() == worker["pid"]
    assert server.wait_ready().workers()[0]["memory"]["cuda_live_mb"] >= 42


def test_a_request_that_fragments_its_own_memory_keeps_its_worker(serve, one_gpu):
    server = serve("gpu_puppet", environ=one_gpu | {"PYTORCH_CUDA_ALLOC_CONF": ""})
    pid, piece_mb = server.worker_pid(), free_mb(server) // 40 * 2
    reply = server.invoke("fragment", piece_mb=piece_mb, size_mb=4 * piece_mb)
    assert reply.error["diagnosis"] == "request_too_large"
    assert server.worker_pid() == pid
    assert (
        server.invoke("fragment", piece_mb=piece_mb, size_mb=4 * piece_mb, keeps=True).status == 507
    )
    assert server.worker_pid() != pid


def test_the_cache_of_pinned_memory_is_not_a_leak(serve, one_gpu):
    server = serve("gpu_puppet", environ=one_gpu, max_growth_mb=100)
    pid = server.worker_pid()
    assert {server.invoke("pin", size_mb=size).json["pid"] for size in (30, 60, 120, 500)} == {pid}
    assert server.worker_pid() == pid
