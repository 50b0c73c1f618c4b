"""Host memory: cleanup, recycling and running out of it."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

from stoker.system._cgroup import Cgroup
from stoker.worker import _out_of_memory as oom
from tests.harness import wait_for
from tests.simulation import MB, Simulation, memory


@pytest.fixture(scope="module")
def server(serve_for_module):
    server = serve_for_module(max_growth_mb=100, recycle_peak_mb=600)
    server.worker_pid()
    return server


def resting_memory(server):
    return server.wait_ready().workers()[0]["memory"]


@pytest.mark.parametrize("leak", ["leak", "leak_shared"])
def test_a_leak_is_recycled_at_max_growth_mb_with_its_rate(server, leak):
    server.invoke("exit_now")
    pid = server.worker_pid()
    assert [server.invoke(leak, size_mb=30).json["pid"] == pid for _ in range(5)] == [
        1,
        1,
        1,
        1,
        0,
    ]
    event = server.event("worker_recycled", pid=pid)
    assert (event["reason"], event["limit_mb"]) == ("host_growth", 100)
    assert event["growth_per_request_mb"] == pytest.approx(30, abs=1)


@pytest.mark.parametrize("size_mb", [150, 400], ids=["over max_growth_mb", "over cleanup_peak_mb"])
def test_garbage_is_cleaned_up_and_not_taken_for_a_leak(server, size_mb):
    server.invoke("exit_now")
    pid = server.worker_pid()
    server.invoke("spike", size_mb=size_mb)
    assert resting_memory(server)["host_growth_mb"] < 30
    assert server.worker_pid() == pid


def test_a_peak_that_has_already_passed_is_measured_and_can_ask_for_a_fresh_worker(server):
    pid = server.worker_pid()
    assert server.invoke("evaluate", expression="len(filled(700))").json["pid"] == pid
    assert server.worker_pid() != pid
    event = server.event("worker_recycled", pid=pid)
    assert event["reason"] == "recycle_peak_mb"
    assert event["memory"]["host_peak_mb"] - event["memory"]["host_mb"] == pytest.approx(
        700, abs=20
    )


def test_out_of_memory_is_a_507_and_frees_what_the_traceback_held(server):
    pid = server.worker_pid()
    reply = server.invoke("run_out_of_memory")
    assert (reply.status, reply.error["code"]) == (507, "out_of_memory")
    event = server.event("request_failed", request_id=reply.request_id)
    assert (event["diagnosis"], event["ran_out_on"]) == ("request_too_large", "host")
    after = server.invoke("evaluate", expression="watched[-1]() is None")
    assert after.json == {"value": True, "pid": pid}


def test_memory_that_does_not_come_back_after_running_out_costs_the_worker(server):
    pid = server.worker_pid()
    assert server.invoke("run_out_of_memory", keep_mb=60).status == 507
    assert server.worker_pid() != pid
    assert "did not come back" in server.event("worker_recycled", pid=pid)["message"]


def test_with_no_settings_a_leak_is_recycled_before_the_cgroup_runs_out(memory_limit, serve):
    server = serve(command=memory_limit(900), workers=2)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: server.invoke("leak", size_mb=40), range(60)))
    assert {reply.status for reply in replies} == {200}
    assert server.events("worker_recycled", reason="host_growth")
    assert not server.events("worker_died")


def test_recycling_resets_no_connection_and_fails_no_ping(serve):
    server = serve(max_requests=3, workers=2)

    def keep_calling(_):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            pids = []
            for _ in range(6):
                body, headers = '{"do": "identify"}', {"Content-Type": "application/json"}
                connection.request("POST", "/invocations", body, headers)
                pids.append(json.load(connection.getresponse())["pid"])
                assert server.ping() == 200
            return pids

    with ThreadPoolExecutor(8) as pool:
        pids = [pid for each in pool.map(keep_calling, range(8)) for pid in each]
    assert max(map(pids.count, pids)) == 3


def test_recycling_under_steady_traffic_leaves_no_memory_or_descriptors_behind(serve):
    server, body = serve(max_requests=40), bytes(5 * MB)

    def footprint_after(calls):
        server.upload_and_abandon_some(body, calls)
        server.wait_ready()
        status = server.status()
        ours = [server.process.pid, status["pid"], status["template"]["pid"]]
        return [psutil.Process(pid).memory_info().rss / MB for pid in ours], ours

    before_mb, pids = footprint_after(40)
    descriptors = [psutil.Process(pid).num_fds() for pid in pids]
    after_mb, _ = footprint_after(120)
    assert all(after < before + 40 for before, after in zip(before_mb, after_mb, strict=True))
    counts = lambda: [psutil.Process(pid).num_fds() for pid in pids]  # noqa: E731
    wait_for(lambda: all(now <= then for now, then in zip(counts(), descriptors, strict=True)))


# The policy alone.


def requests_until_recycled(sizes_mb, peak_mb=0, **options):
    world = Simulation(health_interval_s=1e6, **options).start()
    for count, size_mb in enumerate([100, *sizes_mb]):
        world.finish(world.submit().worker, memory(size_mb, peak_mb))
        if world.leaving:
            return count
    return None


@pytest.mark.parametrize("peak_mb", [0, 200])
@pytest.mark.parametrize("leak_mb", [1, 50, 200, 390])
def test_a_leak_of_any_rate_is_recycled_while_the_next_request_still_fits(leak_mb, peak_mb):
    sizes_mb = [100 + leak_mb * count for count in range(1, 1001)]
    count = requests_until_recycled(sizes_mb, peak_mb, free_mb=1000)
    assert count > 1
    assert (1000 - peak_mb) / 2 <= count * leak_mb <= 1000 - peak_mb


def test_a_cache_that_is_filled_once_is_not_a_leak():
    assert requests_until_recycled([100, 1000, 1001, 1000, 1003, 1004], free_mb=1000) is None


def test_a_cache_is_not_taken_for_usage_in_an_idle_moment_either():
    world = Simulation(free_mb=1000, health_interval_s=1e6).start(3)
    for size_mb in (100, 900):
        world.finish(world.submit().worker, memory(size_mb))
    world.advance(60)
    assert not world.leaving


def test_garbage_is_collected_before_a_worker_is_taken_to_be_near_its_limit():
    world = Simulation(max_growth_mb=100, health_interval_s=1e6).start(3)
    for size_mb in (100, 190):
        world.finish(world.submit().worker, memory(size_mb, is_clean=False))
    world.done(world.checking[0], memory(101))
    world.advance(60)
    assert (world.loading, world.leaving) == ([], [])


def test_no_room_is_kept_for_a_request_that_did_not_fit():
    world = Simulation(free_mb=1000).start()
    for report in (memory(100), memory(100, 990, ran_out=True), memory(130), memory(160)):
        world.finish(world.submit().worker, report)
    assert not world.leaving


def on_gpu(live_mb, others_mb):
    live, total = live_mb * MB, 8000 * MB
    sizes = dict.fromkeys(("cuda_live_bytes", "cuda_peak_bytes", "cuda_reserved_bytes"), live)
    return memory(gpu_total_bytes=total, gpu_free_bytes=total - live - others_mb * MB, **sizes)


def test_what_a_neighbours_job_holds_is_not_a_leak_but_what_keeps_growing_is():
    world = Simulation(["a"], workers=2, max_growth_mb=500).start(report=on_gpu(10, 10))
    neighbour = world.submit()
    for others_mb in (10, 6000, 6000, 6000, 10):
        world.finish(world.submit().worker, on_gpu(10, others_mb))
    assert not world.leaving
    for others_mb in range(100, 3000, 300):
        if not world.leaving:
            world.finish(world.submit().worker, on_gpu(10, others_mb))
    assert world.events("worker_recycled")[0]["outside_torch_mb"] >= 500
    assert neighbour in world.open


def test_a_leaking_gpu_worker_serves_on_while_its_replacement_loads():
    world = Simulation(["a"]).start(2, on_gpu(10, 300))
    for live_mb in range(10, 3500, 20):
        world.finish(world.submit().worker, on_gpu(live_mb, 300 + 310 * len(world.loading)))
    assert (len(world.loading), world.leaving) == (1, [])
    world.ready(world.loading[0], on_gpu(10, 4100))
    assert len(world.leaving) == 1
    assert world.submit().worker


def test_a_nearly_full_device_does_not_reload_after_every_call():
    assert requests_until_recycled([101, 103, 102, 105], peak_mb=995, free_mb=1000) is None


def test_a_worn_worker_is_replaced_in_an_idle_moment_when_two_copies_do_not_fit():
    world = Simulation(free_mb=150, max_growth_mb=100, health_interval_s=1e6).start(3)
    for size_mb in (100, 185):
        world.finish(world.submit().worker, memory(size_mb))
    world.advance(2.9)
    assert (world.loading, world.leaving) == ([], [])
    world.advance(0.2)
    assert world.leaving


def test_an_early_replacement_that_fails_to_start_is_not_held_against_the_server():
    world = Simulation(max_growth_mb=100, preload="off").start(3)
    for size_mb in (100, 185):
        world.finish(world.submit().worker, memory(size_mb))
    world.fail_to_load(world.loading[0])
    world.reap(world.leaving[0])
    world.advance(1)
    assert (world.loading, world.fleet.groups[0].failed_starts.count) == ([], 0)


def accelerator_error(code):
    error = torch.AcceleratorError("CUDA error")
    error.error_code = code
    return error


def raised_from(cause):
    error = ValueError("could not predict")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_out_of_memory"),
    [
        (MemoryError(), True),
        (torch.OutOfMemoryError("anything"), True),
        (accelerator_error(2), True),
        (OSError(12, "Cannot allocate memory"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (Exception("BFCArena: Failed to allocate memory for requested buffer of size 9"), True),
        (raised_from(MemoryError()), True),
        (accelerator_error(710), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("CUDA out of memory"), False),
    ],
    ids=repr,
)
def test_out_of_memory_is_known_in_all_its_forms(error, is_out_of_memory):
    assert (oom.find_out_of_memory(error) is not None) == is_out_of_memory


@pytest.mark.parametrize(
    ("unused", "expected"), [("1.50 GiB", oom.FRAGMENTATION), ("45.00 MiB", oom.TOO_LARGE)]
)
def test_fragmentation_is_read_from_torchs_own_figures(unused, expected):
    message = f"Tried to allocate 20.00 MiB. {unused} is reserved by PyTorch but unallocated."
    diagnosis = oom.diagnose(
        growth_bytes=0,
        used_bytes=9000 * MB,
        unused_reserve_bytes=oom.unused_reserve_bytes(message),
        wanted_bytes=oom.wanted_bytes(message),
    )
    assert diagnosis is expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/task",
            {
                "pod/task/memory.max": "max",
                "pod/task/memory.events": "oom 3\noom_kill 2",
                "pod/task/cpu.max": "50000 100000",
                "pod/memory.max": 100 * MB,
                "pod/memory.current": 90 * MB,
                "pod/memory.stat": f"active_file {10 * MB}\ninactive_file {20 * MB}",
            },
        ),
        (
            "4:memory:/docker/not-visible\n2:cpu,cpuacct:/docker/not-visible\n0::/",
            {
                "memory/memory.limit_in_bytes": 100 * MB,
                "memory/memory.usage_in_bytes": 90 * MB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MB}",
                "memory/memory.oom_control": "under_oom 0\noom_kill 2",
                "cpu/cpu.cfs_quota_us": 50000,
                "cpu/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_limits_are_read_from_either_kind_of_cgroup(tmp_path, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    cgroup = Cgroup(tmp_path, tmp_path / "membership")
    assert (cgroup.free_bytes(), cgroup.oom_kills(), cgroup.cores()) == (40 * MB, 2, 1)
