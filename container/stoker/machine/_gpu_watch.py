"""The front's side of the NVML monitor: its last report, and what is fatal in it."""

import os
import time
from collections.abc import Callable

import gevent

from stoker._logs import Log
from stoker._restart_state import RestartState
from stoker.common import GpuStatus, Level, LogEvent, to_mb
from stoker.ipc import wire
from stoker.ipc.parent import Event, Process
from stoker.system import count_device_files

# NVIDIA's Xid catalogue asks for a GPU reset or a reboot after these (48 and 74 by the cautious
# reading). The rest, such as 13, 31, 43 and the 45 that our SIGKILL causes, concern one process.
_FATAL_XIDS = frozenset({46, 48, 62, 64, 74, 79, 95, 109, 119, 120, 140})
# NVML can take seconds to start on a large machine without persistence mode.
_INVENTORY_WAIT_S = 10.0
_SILENCE_LIMIT_S = 60.0
_RESTART_DELAY_S = 2.0


class GpuWatch:
    def __init__(self, log: Log, restart_state: RestartState) -> None:
        self._log = log
        self._restart_state = restart_state
        self._report = wire.GpuReport([])
        self._reported_at = 0.0
        self._is_by_number = False  # Workers were placed before NVML had named the GPUs.
        self._has_reported = Event()
        self._keeper: gevent.Greenlet | None = None
        self.lost: dict[str, str] = restart_state.get("lost_gpus") or {}  # Why, for each UUID.
        self.on_lost: list[Callable[[str, str], None]] = []

    def inventory(self) -> list[str]:
        """The UUID of every GPU, or their numbers if only the device files tell of them."""
        if self._keeper is None:
            self._keeper = gevent.spawn(self._keep_monitor_running)
        if not self._has_reported.wait(_INVENTORY_WAIT_S):
            self._warn(f"NVML has not answered in {_INVENTORY_WAIT_S:g} s.")
        self._is_by_number = not self._report.gpus
        return [gpu.uuid for gpu in self._report.gpus] or list(
            map(str, range(count_device_files()))
        )

    def status(self) -> tuple[GpuStatus, ...]:
        return tuple(
            GpuStatus(
                uuid=gpu.uuid,
                name=gpu.name,
                driver=self._report.driver,
                total_mb=gpu.total_bytes and to_mb(gpu.total_bytes),
                used_mb=gpu.used_bytes and to_mb(gpu.used_bytes),
                utilization_percent=gpu.utilization_percent,
                lost=self.lost.get(gpu.uuid),
                age_s=round(time.monotonic() - self._reported_at, 1),
            )
            for gpu in self._report.gpus
        )

    def _keep_monitor_running(self) -> None:
        while True:
            process = Process(lambda stream, output: self._warn(getattr(output, "message", "")))
            process.spawn("stoker.monitor", os.environ)
            problem = self._listen(process)
            process.reap()
            self._has_reported.set()
            if self._report.gpus or count_device_files():
                self._warn(problem)
            if self._report.error:
                return  # NVML has never worked here, and will not start to.
            gevent.sleep(_RESTART_DELAY_S)

    def _listen(self, process: Process) -> str:
        messages = process.messages()
        while True:
            match gevent.with_timeout(_SILENCE_LIMIT_S, next, messages, None, timeout_value=None):
                case wire.GpuReport(error=str(error)) as report:
                    self._report = self._report if self._report.gpus else report
                    return f"NVML cannot be used: {error}"
                case wire.GpuReport() as report:
                    self._report, self._reported_at = report, time.monotonic()
                    for gpu in report.gpus:
                        if gpu.lost:
                            self._lose(gpu.uuid, gpu.lost)
                    self._has_reported.set()
                case wire.Xid(uuid, xid):
                    is_fatal = xid in _FATAL_XIDS
                    level: Level = "error" if is_fatal else "warning"
                    self._log.emit(LogEvent.GPU_XID, level, gpu=uuid, xid=xid, fatal=is_fatal)
                    if is_fatal:
                        self._lose(uuid, f"Xid {xid}")
                case _:
                    return "The NVML monitor died or hung, and is being replaced."

    def _lose(self, uuid: str, reason: str) -> None:
        if uuid not in self.lost:
            self.lost[uuid] = reason
            self._restart_state.set("lost_gpus", self.lost)
            for callback in self.on_lost:
                callback(uuid, reason)
            for index, gpu in enumerate(self._report.gpus):
                if gpu.uuid == uuid and self._is_by_number:
                    self._lose(str(index), reason)

    def _warn(self, message: str) -> None:
        self._log.emit(LogEvent.NVML_UNAVAILABLE, message=message)
