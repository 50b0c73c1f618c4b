"""Measuring a worker's memory around each batch, and giving back what is only cache."""

import ctypes
import gc
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from stoker.common import MB, to_mb
from stoker.ipc import Memory, wire
from stoker.system import Cgroup
from stoker.worker._device import Device
from stoker.worker._out_of_memory import Shortage
from stoker.worker._resources import ResourceGauge

_PAGE_BYTES = resource.getpagesize()
# Asking the driver for free memory is too slow to do after every small request.
_DEVICE_WIDE_SHARE_OF_TIME = 0.01
_LONGEST_DEVICE_WIDE_WAIT_S = 0.05
_LONGEST_SILENCE_S = 1.0
_FRESH_S = 0.001  # Too short to fill much of the host's memory.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory() -> None:
    """Until a cleanup. Fresh pages cost a third of a click on SAM 2, but kept ones hide a leak."""
    if _malloc_trim:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * MB)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 * MB)


class HostGauge:
    """This process's private memory, in a few microseconds."""

    def __init__(self) -> None:
        self._statm = _open("/proc/self/statm", os.O_RDONLY)
        self._clear_refs = _open("/proc/self/clear_refs", os.O_WRONLY)
        self._old_peak_bytes = self._file_bytes = 0
        self._not_anonymous = b""

    def read(self) -> tuple[int, int]:
        """Private and resident bytes."""
        if self._statm is None:
            return _peak_resident_bytes(), _peak_resident_bytes()
        _, resident, not_anonymous, _ = os.pread(self._statm, 128, 0).split(maxsplit=3)
        if not_anonymous != self._not_anonymous:
            # That field lumps files, which can be dropped, with shared and pinned memory.
            match = re.search(r"RssShmem:\s*(\d+) kB", _read_status())
            self._not_anonymous = not_anonymous
            self._file_bytes = int(not_anonymous) * _PAGE_BYTES - (
                int(match[1]) * 1024 if match else 0
            )
        resident_bytes = int(resident) * _PAGE_BYTES
        return resident_bytes - self._file_bytes, resident_bytes

    def take(self, *, resets: bool = True) -> tuple[int, int]:
        """Private bytes now, and at their highest since the last call."""
        private_bytes, resident_bytes = self.read()
        peak = _peak_resident_bytes()
        excess_bytes = peak - resident_bytes
        if excess_bytes < MB or peak <= self._old_peak_bytes:
            return private_bytes, private_bytes
        if resets and not self._reset_peak():
            self._old_peak_bytes = peak  # Only a new record can be seen from now on.
        return private_bytes, private_bytes + excess_bytes

    def _reset_peak(self) -> bool:
        with suppress(OSError):
            return self._clear_refs is not None and os.write(self._clear_refs, b"5") == 1
        return False


class Meter:
    def __init__(
        self,
        host: HostGauge,
        others: ResourceGauge,
        device: Device,
        cleanup_peak_bytes: int,
        shares_gpus: bool,
        has_standby: Callable[[], bool],
        sessions: Sized,
    ) -> None:
        self._sessions = sessions
        self._host = host
        self._others = others
        self._device = device
        self._cleanup_peak_bytes = cleanup_peak_bytes
        self._shares_gpus = shares_gpus
        self._has_standby = has_standby
        self._device_wide_due_at = 0.0
        self._gpu_total_bytes = self._gpu_others_bytes = self._least_others_bytes = 0
        self._least_others_ever_bytes = sys.maxsize  # From before a standby came, for one.
        self._record_bytes = self._reserved_peak_bytes = 0
        self._holds_cache = False
        self.resting = self.baseline = self.latest = self._before = self._reported = Memory()
        self._report_due_at = self._fresh_until = 0.0

    def begin_batch(self) -> Memory:
        self._reserved_peak_bytes, self._before = 0, self.latest
        return self.latest

    def measure(
        self, *, ran_out: bool = False, is_thorough: bool = False, is_idle: bool = False
    ) -> Memory:
        self._others.update(is_forced=is_thorough, is_idle=is_idle)
        own_bytes, peak_bytes = self._host.take()
        children_bytes = self._others.children_bytes
        live, peak, reserved, reserved_peak = self._device.take_memory()
        self._reserved_peak_bytes = max(self._reserved_peak_bytes, reserved_peak)
        is_due = reserved and (is_thorough or time.monotonic() >= self._device_wide_due_at)
        self.latest = Memory(
            own_bytes + children_bytes,
            peak_bytes + children_bytes,
            live,
            peak,
            reserved,
            *(self._measure_device_wide(reserved) if is_due else (0, 0)),
            False,
            ran_out,
            self._others.resources,
            self._reserved_peak_bytes,
            self._gpu_others_bytes,
            self._holds_cache,
            0,
            self._others.written_files,
            len(self._sessions),
        )
        return self.latest

    def take_baseline(self) -> None:
        """Call after a cleanup. A first call's peak may never recur, so it is forgotten."""
        now, self._least_others_bytes = self.latest, self._gpu_others_bytes
        peaks = {"host_peak_bytes": now.host_bytes, "cuda_peak_bytes": now.cuda_live_bytes}
        self.baseline = self.latest = replace(now, **peaks)

    def describe(self, end: wire.End, *, is_running: bool) -> None:
        """Fill in what the batch has taken, and what earlier ones had left, for the log."""
        before, then = self._before, self.baseline
        host_bytes, gpu_bytes = self.latest.host_peak_bytes, self.latest.cuda_peak_bytes
        if is_running:
            host_bytes = self._host.take(resets=False)[1] + self._others.children_bytes
            gpu_bytes = self._device.allocator_figures().get("peak_bytes", 0)
        end.peak_mb = (
            to_mb(host_bytes - before.host_bytes) if host_bytes > before.host_bytes else 0.0
        )
        if gpu_bytes > before.cuda_live_bytes:
            end.gpu_peak_mb = to_mb(gpu_bytes - before.cuda_live_bytes)
        kept_bytes = max(
            before.host_bytes - then.host_bytes, before.cuda_live_bytes - then.cuda_live_bytes
        )
        if kept_bytes >= MB and then.host_bytes and not before.sessions:
            end.growth_mb = to_mb(kept_bytes)

    def has_news(self) -> bool:
        """Whether the front must judge the latest measurement before more work begins."""
        now, then = self.latest, self._reported
        change_bytes = abs(now.host_bytes - then.host_bytes)
        change_bytes += abs(now.host_peak_bytes - then.host_peak_bytes)
        if now.cuda_reserved_bytes:
            change_bytes += abs(now.cuda_live_bytes - then.cuda_live_bytes)
            change_bytes += abs(now.cuda_peak_bytes - then.cuda_peak_bytes)
            change_bytes += abs(now.cuda_reserved_peak_bytes - then.cuda_reserved_peak_bytes)
            change_bytes += abs(now.gpu_others_bytes - then.gpu_others_bytes)
        return (
            change_bytes >= MB
            or (now.resources, now.written_files) != (then.resources, then.written_files)
            or time.monotonic() >= self._report_due_at
        )

    def note_no_news(self) -> None:
        now = self.latest
        if now.host_peak_bytes == now.host_bytes and not now.cuda_reserved_bytes:
            self._fresh_until = time.monotonic() + _FRESH_S

    def is_fresh(self) -> bool:
        """Whether the latest measurement can stand for this batch too."""
        return time.monotonic() < self._fresh_until

    def note_report(self, memory: Memory) -> None:
        self._reported, self._report_due_at = memory, time.monotonic() + _LONGEST_SILENCE_S

    def is_large(self, memory: Memory) -> bool:
        # Against the last cleanup, so that a cache filled once does not make every request large.
        return (
            memory.host_peak_bytes - self.resting.host_bytes >= self._cleanup_peak_bytes
            or memory.cuda_peak_bytes - self.resting.cuda_live_bytes >= self._cleanup_peak_bytes
        )

    def may_keep_cache(self, memory: Memory) -> bool:
        """Mapping memory anew is slow, and the next batch will probably want as much again."""
        used_bytes = memory.cuda_peak_bytes - memory.cuda_live_bytes
        is_record = used_bytes - self._record_bytes >= self._cleanup_peak_bytes
        return bool(memory.cuda_reserved_bytes) and not self._shares_gpus and not is_record

    def measure_again(self, *, is_thorough: bool = False, is_clean: bool = False) -> Memory:
        """New levels, with the peaks of the last batch."""
        last, now = self.latest, self.measure(is_thorough=is_thorough, is_idle=not is_thorough)
        self.latest = replace(
            now,
            host_peak_bytes=max(last.host_peak_bytes, now.host_bytes),
            cuda_peak_bytes=max(last.cuda_peak_bytes, now.cuda_live_bytes),
            is_clean=is_clean,
            ran_out=last.ran_out,
        )
        return self.latest

    def clean_up(self, *, keeps_cache: bool = False) -> Memory:
        """Free whatever is not live."""
        for name in ("last_exc", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        gc.collect()
        if not keeps_cache:
            self._device.empty_cache()
        if _malloc_trim:
            _malloc_trim(0)
        self._holds_cache = keeps_cache
        memory = self.resting = self.measure_again(is_thorough=True, is_clean=not keeps_cache)
        used_bytes = memory.cuda_peak_bytes - memory.cuda_live_bytes
        self._record_bytes = max(self._record_bytes, used_bytes * (not memory.ran_out))
        return memory

    def growth_bytes(self, before: Memory, after: Memory) -> int:
        """On the GPU. Where it is shared, what is outside torch may be another's."""
        outside_bytes = after.gpu_others_bytes - before.gpu_others_bytes
        is_alone = not (self._shares_gpus or self._has_standby())
        return after.cuda_live_bytes - before.cuda_live_bytes + outside_bytes * is_alone

    def gpu_shortage(self, allocator: dict[str, int]) -> Shortage:
        """Call while the tensors of the batch that ran out of memory are still alive."""
        before = self.latest
        fresh = replace(self.baseline, gpu_others_bytes=self._least_others_bytes)
        self._measure_device_wide(allocator["reserved_bytes"])
        crowd_bytes = self._gpu_others_bytes - self._least_others_bytes
        return Shortage(
            used_bytes=allocator["peak_bytes"] - before.cuda_live_bytes,
            growth_bytes=self.growth_bytes(fresh, before),
            fresh_free_bytes=self._gpu_total_bytes
            - self._least_others_ever_bytes
            - fresh.cuda_live_bytes,
            earlier_reserve_bytes=before.unused_reserve_bytes - fresh.unused_reserve_bytes,
            neighbours_bytes=crowd_bytes * self._shares_gpus,
            has_standby=self._has_standby(),
        )

    def host_shortage(self) -> Shortage:
        now_bytes = self._host.read()[0] + self._others.children_bytes
        return Shortage(
            used_bytes=now_bytes - self.latest.host_bytes,
            growth_bytes=self.latest.host_bytes - self.baseline.host_bytes,
            fresh_free_bytes=Cgroup().free_bytes() + now_bytes - self.baseline.host_bytes,
        )

    def _measure_device_wide(self, reserved_bytes: int) -> tuple[int, int]:
        started_at = time.monotonic()
        free_bytes, total_bytes = self._device.free_and_total_bytes()
        wait_s = (time.monotonic() - started_at) / _DEVICE_WIDE_SHARE_OF_TIME
        self._device_wide_due_at = started_at + min(wait_s, _LONGEST_DEVICE_WIDE_WAIT_S)
        self._gpu_total_bytes = total_bytes
        self._gpu_others_bytes = total_bytes - free_bytes - reserved_bytes
        self._least_others_bytes = min(self._least_others_bytes, self._gpu_others_bytes)
        self._least_others_ever_bytes = min(self._least_others_ever_bytes, self._gpu_others_bytes)
        return free_bytes, total_bytes


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _read_status() -> str:
    try:
        return Path("/proc/self/status").read_text(errors="replace")
    except OSError:
        return ""


def _open(path: str, flags: int) -> int | None:
    try:
        return os.open(path, flags)
    except OSError:
        return None
