"""Host memory: cleanup, recycling and running out of it."""

import pytest
import torch

from stoker.system._cgroup import Cgroup
from stoker.worker import _out_of_memory as oom
from tests.simulation import MB, Simulation, memory, on_gpu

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


@pytest.mark.parametrize(("neighbours_peak_mb", "is_a_leak"), [(3000, False), (0, True)])
def test_what_a_neighbours_job_held_is_not_a_leak_but_the_rest_is(neighbours_peak_mb, is_a_leak):
    world = Simulation(["a"], workers=2, max_growth_mb=500).start(report=on_gpu(10, 10))
    neighbour = world.submit().worker
    for others_mb in (10, *range(100, 3000, 300)):
        world.finish(world.submit().worker, on_gpu(10, others_mb))
    assert not world.leaving
    world.finish(neighbour, on_gpu(10, 2800 * is_a_leak + 10, neighbours_peak_mb))
    for request in (world.submit(), world.submit()):
        world.finish(request.worker, on_gpu(10, 2800 * is_a_leak + 10))
    recycles = world.events("worker_recycled")
    assert [each["outside_torch_mb"] for each in recycles] == [1400] * is_a_leak


def test_a_leak_outside_torch_is_counted_while_the_replacement_loads():
    world = Simulation(["a"]).start(2, on_gpu(10, 300))
    for leaked_mb in range(0, 7000, 500):
        if not world.leaving:
            report = on_gpu(10, 300 + leaked_mb + 310 * len(world.loading))
            world.finish(world.submit().worker, report)
    assert (len(world.loading), len(world.leaving)) == (1, 1)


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
    kind = getattr(torch, "AcceleratorError", None)  # torch 2.7 has none.
    error = (kind or type("AcceleratorError", (RuntimeError,), {}))("CUDA error")
    error.error_code = code
    return error


ASSERT = '{} INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/{}.cpp":1154, please report a bug'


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
        (RuntimeError(ASSERT.format("NVML_SUCCESS == r", "CUDACachingAllocator")), True),
        (RuntimeError(ASSERT.format("NVML_SUCCESS == r", "PeerToPeerAccess")), False),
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
    ("wanted", "unused", "others_mb", "expected"),
    [
        ("20.00 MiB", "1.50 GiB", {"earlier_reserve_bytes": 1500}, oom.FRAGMENTATION),
        ("20.00 MiB", "1.50 GiB", {}, oom.TOO_LARGE),
        ("20.00 MiB", "45.00 MiB", {"earlier_reserve_bytes": 1500}, oom.TOO_LARGE),
        ("3.00 GiB", "0 bytes", {"growth_bytes": 5000}, oom.LEAK),
        ("8.00 GiB", "0 bytes", {"growth_bytes": 5000}, oom.TOO_LARGE),
        ("3.00 GiB", "0 bytes", {"neighbours_bytes": 5000}, oom.GPU_BUSY),
        ("8.00 GiB", "0 bytes", {"neighbours_bytes": 5000}, oom.TOO_LARGE),
    ],
)
def test_a_shortage_is_blamed_on_what_a_retry_would_not_meet(wanted, unused, others_mb, expected):
    message = f"Tried to allocate {wanted}. {unused} is reserved by PyTorch but unallocated."
    shortage = oom.Shortage(used_bytes=9000 * MB, growth_bytes=0, fresh_free_bytes=16_000 * MB)
    shortage = shortage._replace(**{name: size * MB for name, size in others_mb.items()})
    assert oom.diagnose(oom.with_sizes_from(message, shortage)) is expected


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
