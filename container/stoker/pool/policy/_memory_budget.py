"""Sharing free memory out among workers, and noticing GPU use that torch cannot see. No I/O."""

from collections.abc import Sequence
from math import inf

from stoker.ipc import Memory
from stoker.pool.policy._state import DeviceGroup, Worker

# A report may have been made this long before the front reads it.
_REPORT_AGE_S = 0.1


def share_host_memory(workers: Sequence[Worker], free_bytes: int) -> None:
    for worker in workers:
        if worker.is_loaded:
            usage = worker.usage
            usage.set_ceiling(usage.host, usage.host.bytes + free_bytes / len(workers))


def account_for_gpu(worker: Worker, memory: Memory, now: float) -> None:
    """Take in a worker's report on its whole group, before its own usage is recorded."""
    if not memory.gpu_total_bytes:
        return
    group, readings = worker.group, worker.group.outside_torch_readings
    loaded = {each: each.usage.memory for each in group.workers if each.is_loaded} | {
        worker: memory
    }
    unreserved_bytes = memory.gpu_total_bytes - sum(
        each.cuda_reserved_bytes for each in loaded.values()
    )
    # What a neighbour's job holds seems to be outside torch, so then only a low point counts.
    is_disturbed = any(_has_just_worked(each, now) for each in loaded if each is not worker)
    if not is_disturbed:
        readings.clear()
    readings.append(unreserved_bytes - memory.gpu_free_bytes)
    outside_torch_bytes, is_sound = (
        min(readings),
        not is_disturbed or len(readings) == readings.maxlen,
    )

    for each, report in loaded.items():
        usage = each.usage
        if group.outside_torch_bytes is None and (is_sound or usage.gpu.ceiling_bytes == inf):
            share_bytes = (unreserved_bytes - outside_torch_bytes) / len(group.workers)
            usage.set_ceiling(
                usage.gpu, report.cuda_reserved_bytes + usage.outside_torch_bytes + share_bytes
            )
        elif group.outside_torch_bytes is not None and is_sound and not each.is_spare:
            # The driver does not say whose it is, so neighbours share the blame.
            usage.outside_torch_bytes += (
                outside_torch_bytes - group.outside_torch_bytes
            ) // group.placement.workers
    if is_sound and len(loaded) == len(group.workers):
        group.outside_torch_bytes = outside_torch_bytes


def _has_just_worked(worker: Worker, now: float) -> bool:
    return worker.job is not None or 0 <= now - worker.worked_at < _REPORT_AGE_S


def gpu_copy_bytes(group: DeviceGroup, memory: Memory) -> int:
    """What one more worker would take on the group, judging by one that has just become ready."""
    used_bytes = memory.gpu_total_bytes - memory.gpu_free_bytes
    if not used_bytes:
        return 0
    loaded = sum(worker.is_loaded for worker in group.workers)
    return used_bytes // loaded + memory.cuda_peak_bytes - memory.cuda_live_bytes
