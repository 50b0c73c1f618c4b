"""The promises that involve the GPU. Each runs on the simulated GPU and on a real one."""

import json

import pytest

from tests.gpu.probes import free_mb
from tests.harness import is_running, make_model, wait_for


@pytest.fixture(scope="module")
def shared_server(serve_for_module, one_gpu, tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("model"), "gpu_puppet")
    (model / "load.json").write_text(json.dumps({"seconds": 0, "size_mb": 10}))
    return serve_for_module(model, environ=one_gpu, standby="off")  # So that free memory is steady.


@pytest.fixture
def server(shared_server):
    """With a fresh worker, whose baseline has been taken."""
    shared_server.worker_pid()
    shared_server.invoke("exit_now")
    assert shared_server.invoke("use_gpu").status == 200
    return shared_server


def gpu(server):
    (worker,) = server.wait_ready().workers()
    return next(each for each in server.status()["gpus"] if each["uuid"] in worker["gpus"])


def test_model_fn_runs_before_the_fork_and_sees_its_gpu(server):
    template, seen = server.status()["template"], server.invoke("look_around").json
    assert (template["stage"], seen["preloaded_in"]) == ("model", template["pid"])
    assert seen["loaded_in"] == template["pid"] != seen["pid"]
    assert (seen["has_gpu"], seen["device"], seen["gpu_id"]) == (True, "cuda", 0)
    assert seen["visible"] == [gpu(server)["uuid"]]
    assert seen["allocator"] == "expandable_segments:True"


def test_a_large_request_is_cleaned_up_after_and_its_worker_kept(server):
    pid = server.worker_pid()
    server.invoke("use_gpu", size_mb=2000)
    memory = server.wait_ready().workers()[0]["memory"]
    assert memory["cuda_reserved_mb"] < 100
    assert server.worker_pid() == pid


def test_cudnn_is_out_of_memory_only_if_the_allocator_was(server):
    replies = [server.invoke("find_no_engine", size_mb=size_mb) for size_mb in (2**20, 1)]
    assert [reply.status for reply in replies] == [507, 500]


def test_a_matmul_and_a_convolution_agree_with_the_cpu(server):
    errors = server.invoke("compute").json
    assert errors == dict.fromkeys(("matmul", "conv2d"), pytest.approx(0, abs=5e-3))  # TF32.


def test_a_cache_is_kept_for_the_next_large_request_until_an_idle_moment(server, tmp_path):
    server.invoke("use_gpu", size_mb=2000)  # A record.
    first = server.occupy("use_gpu", size_mb=1900, until=tmp_path / "go")
    second = server.begin("evaluate", expression="torch.cuda.memory_reserved() / MB")
    server.wait_queue(1)
    (tmp_path / "go").touch()
    assert (first.reply().status, second.reply().json["value"] >= 1900) == (200, True)
    wait_for(lambda: server.workers()[0]["memory"]["cuda_reserved_mb"] < 100, "the idle cleanup")


def test_a_small_request_keeps_its_cache(server):
    server.invoke("use_gpu", size_mb=150)
    assert server.wait_ready().workers()[0]["memory"]["cuda_reserved_mb"] >= 150


@pytest.mark.parametrize("leak", ["leak_gpu", "leak_outside_torch"])
def test_a_leak_is_recycled_with_no_settings_and_no_failed_call(server, leak):
    pid, size_mb = server.worker_pid(), free_mb(server) // 12
    assert [server.invoke(leak, size_mb=size_mb).status for _ in range(15)] == [200] * 15
    event = server.event("worker_recycled", pid=pid)
    assert event["reason"] == "gpu_growth"
    assert event["growth_per_request_mb"] == pytest.approx(size_mb, rel=0.35)
    assert (event["outside_torch_mb"] > size_mb) == (leak == "leak_outside_torch")


def test_a_cache_that_fills_most_of_the_gpu_once_is_left_alone(server):
    pid = server.worker_pid()
    server.invoke("leak_gpu", size_mb=free_mb(server) * 0.85)
    assert {server.invoke("use_gpu", size_mb=50).json["pid"] for _ in range(20)} == {pid}


def test_out_of_memory_is_a_507_and_frees_what_the_traceback_held(server):
    pid, room_mb = server.worker_pid(), free_mb(server)
    reply = server.invoke("overfill", hold_mb=room_mb * 0.6, size_mb=room_mb * 0.6)
    assert (reply.status, reply.error["code"]) == (507, "out_of_memory")
    event = server.event("request_failed", request_id=reply.request_id)
    assert (event["diagnosis"], event["ran_out_on"]) == ("request_too_large", "gpu")
    assert reply.error["diagnosis"] == "request_too_large"
    assert "Shrink" in reply.error["hint"]
    assert event["allocator"]["num_ooms"] == 1
    assert event["allocator"]["live_mb"] > room_mb * 0.59
    assert server.invoke("evaluate", expression="watched[-1]() is None").json["value"]
    assert server.invoke("use_gpu", size_mb=room_mb * 0.8).json["pid"] == pid


def test_a_request_that_no_worker_could_fit_is_not_called_a_leak(server):
    pid, room_mb = server.worker_pid(), free_mb(server)
    server.invoke("leak_gpu", size_mb=room_mb * 0.3)
    assert server.invoke("use_gpu", size_mb=room_mb * 1.2).error["diagnosis"] == "request_too_large"
    assert server.worker_pid() == pid


@pytest.mark.parametrize("leak", ["leak_gpu", "leak_outside_torch"])
def test_out_of_memory_after_growth_is_called_a_leak_and_cured(server, leak):
    pid, room_mb = server.worker_pid(), free_mb(server)
    server.invoke(leak, size_mb=room_mb * 0.5)
    reply = server.invoke("use_gpu", size_mb=room_mb * 0.7)
    assert server.event("request_failed", request_id=reply.request_id)["diagnosis"] == "leak"
    assert reply.error["diagnosis"] == "leak"
    assert server.invoke("use_gpu", size_mb=room_mb * 0.7).json["pid"] != pid


def test_a_device_side_assert_fails_one_request_and_no_more(server):
    pid = server.worker_pid()
    reply = server.invoke("trip_assert")
    assert (reply.status, reply.error["code"]) == (500, "gpu_error")
    assert server.invoke("use_gpu").json["pid"] != pid
    assert server.event("worker_recycled", pid=pid)["reason"] == "gpu_error"


def test_an_error_that_merely_mentions_cuda_recycles_nothing(server):
    pid = server.worker_pid()
    reply = server.invoke("fail", kind="ValueError", text="CUDA error: out of memory, assert")
    assert reply.error["code"] == "handler_error"
    assert server.worker_pid() == pid


def test_a_kept_worker_waits_out_its_kernels_and_gives_its_memory_back(serve, one_gpu, tmp_path):
    server = serve("gpu_puppet", environ=one_gpu, on_cancel="keep")
    pid = server.worker_pid()
    call = server.begin("queue_kernels", entered=tmp_path / "in", seconds=0.1, hold_mb=100)
    wait_for((tmp_path / "in").exists)
    call.leave()
    assert server.worker_pid() == pid
    assert server.wait_ready().workers()[0]["memory"]["cuda_reserved_mb"] < 100


def test_a_hung_kernel_costs_its_worker_and_the_memory_returns(server, tmp_path):
    pid, room_mb = server.worker_pid(), free_mb(server)
    call = server.begin(
        "queue_kernels", entered=tmp_path / "in", seconds=600, hold_mb=room_mb * 0.8
    )
    wait_for((tmp_path / "in").exists)
    call.leave()
    assert server.invoke("use_gpu", size_mb=room_mb * 0.8).status == 200
    assert not is_running(pid)
    assert server.event("worker_recycled", pid=pid)["reason"] == "on_cancel"
