"""Sharing free memory out among workers, and noticing GPU use that torch cannot see. No I/O.

The driver says only how much of a GPU is in use. What is outside torch is that, less what each
worker's torch had reserved at the same moment. For a busy neighbour that is not known, so a reading
gives two bounds: at most, if the neighbour held only its weights; at least, if it was at its peak.
The group's level moves only when a bound forces it to, so nobody is blamed for a neighbour's batch.
"""

from collections.abc import Sequence
from math import inf

from stoker.common import MB
from stoker.ipc import Memory
from stoker.pool.policy._recycling import COPY_MARGIN
from stoker.pool.policy._state import DeviceGroup, Worker, WorkerState

# A report may have been made this long before the front reads it.
_REPORT_AGE_S = 0.1
# More than a context and its libraries take on any GPU. Later readings find the real size.
_MOST_STANDBY_BYTES = 1536 * MB


def share_host_memory(workers: Sequence[Worker], free_bytes: int) -> None:
    for worker in workers:
        if worker.is_loaded:
            usage = worker.usage
            usage.set_ceiling(usage.host, usage.host.bytes + free_bytes / len(workers))


def account_for_gpu(worker: Worker, memory: Memory, now: float) -> None:
    """Take in a worker's report on its whole group, before its own usage is recorded."""
    group = worker.group
    peak_bytes = max(each.cuda_reserved_peak_bytes for each in (memory, worker.usage.memory))
    for awaited in [each for each in group.open_readings if worker in each]:
        _note_least(group, awaited - {worker}, group.open_readings.pop(awaited) - peak_bytes)
    if worker.has_succeeded and not memory.ran_out:
        used_bytes = memory.cuda_peak_bytes - memory.cuda_live_bytes
        group.largest_peak_bytes = max(group.largest_peak_bytes, used_bytes)
    if worker in group.behind:
        group.behind.remove(worker)
    elif memory.gpu_total_bytes:
        _take_reading(worker, memory, now)
        _share_gpu_memory(worker, memory)


def _take_reading(worker: Worker, memory: Memory, now: float) -> None:
    group, awaited = worker.group, set()
    most_bytes = memory.gpu_total_bytes - memory.gpu_free_bytes - memory.cuda_reserved_bytes
    least_bytes: float = most_bytes
    if group.standby and group.standby.state is not WorkerState.IDLE:
        least_bytes -= _most_standby_bytes(group)
    for neighbour in (each for each in group.workers if each is not worker):
        report = neighbour.usage.memory
        if neighbour.state is WorkerState.LOADING:
            least_bytes -= group.copy_bytes * COPY_MARGIN
        elif neighbour.state is WorkerState.EXITING:
            least_bytes = -inf
        elif neighbour.state is not WorkerState.IDLE:
            most_bytes -= report.cuda_live_bytes
            awaited.add(neighbour)
        elif now - neighbour.since < _REPORT_AGE_S:
            most_bytes -= report.cuda_live_bytes
            least_bytes -= max(report.cuda_reserved_peak_bytes, report.cuda_reserved_bytes)
        else:
            most_bytes -= report.cuda_reserved_bytes
            least_bytes -= report.cuda_reserved_bytes
    if group.outside_torch_bytes is None:
        group.outside_torch_bytes = most_bytes
    elif most_bytes < group.outside_torch_bytes:
        _move_level(group, most_bytes, is_news=group.is_level_exact)
    group.is_level_exact |= least_bytes == most_bytes and not awaited
    _note_least(group, frozenset(awaited), least_bytes)


def _note_least(group: DeviceGroup, awaited: frozenset[Worker], least_bytes: float) -> None:
    if awaited:
        group.open_readings[awaited] = max(least_bytes, group.open_readings.get(awaited, -inf))
    elif group.outside_torch_bytes is not None and least_bytes > group.outside_torch_bytes:
        _move_level(group, int(least_bytes), is_news=True)


def _move_level(group: DeviceGroup, level_bytes: int, *, is_news: bool) -> None:
    """The driver does not say whose the memory is, so neighbours share the blame."""
    is_news &= not group.placement.is_shared  # It may be any model's.
    change_bytes = (level_bytes - (group.outside_torch_bytes or 0)) * is_news
    serving = [each for each in group.workers if each.is_loaded and not each.is_spare]
    for worker in serving:
        worker.usage.outside_torch_bytes += change_bytes // len(serving)
    group.outside_torch_bytes = level_bytes


def _share_gpu_memory(worker: Worker, memory: Memory) -> None:
    group = worker.group
    live_bytes = {
        each: (memory if each is worker else each.usage.memory).cuda_live_bytes
        for each in group.workers
        if each.is_loaded
    }
    used_bytes = sum(live_bytes.values()) + (group.outside_torch_bytes or 0)
    share_bytes = (memory.gpu_total_bytes - used_bytes) / len(group.workers)
    for each, size_bytes in live_bytes.items():
        usage = each.usage
        usage.set_ceiling(usage.gpu, size_bytes + usage.outside_torch_bytes + share_bytes)


def account_for_new_worker(worker: Worker, memory: Memory, now: float) -> None:
    """Its context is outside torch, and is nobody's growth."""
    group = worker.group
    if used_bytes := memory.gpu_total_bytes - memory.gpu_free_bytes:
        loaded = sum(each.is_loaded for each in group.workers)
        copy_bytes = used_bytes // loaded + memory.cuda_peak_bytes - memory.cuda_live_bytes
        # The least so far, since a neighbour's leak or batch makes it seem larger.
        group.copy_bytes = min(copy_bytes, group.copy_bytes or copy_bytes)
    worker.usage.gpu.copy_bytes = group.copy_bytes
    group.outside_torch_bytes = None
    _note_newcomer(group)
    account_for_gpu(worker, memory, now)


def account_for_standby(group: DeviceGroup) -> None:
    """Its context is nobody's growth either."""
    if group.outside_torch_bytes is not None:
        group.outside_torch_bytes += _most_standby_bytes(group)
    _note_newcomer(group)


def _note_newcomer(group: DeviceGroup) -> None:
    group.is_level_exact = False
    group.behind = {e for e in group.workers if e.is_loaded and e.state is not WorkerState.IDLE}


def _most_standby_bytes(group: DeviceGroup) -> int:
    return _MOST_STANDBY_BYTES * len(group.placement.gpus)
