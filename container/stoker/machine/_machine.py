"""The machine, as pools see it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from stoker._logs import Log
from stoker._restart_state import RestartState
from stoker.common import MB, ServerSettings, StartError
from stoker.machine._budget import Budget
from stoker.machine._gpu_watch import GpuWatch
from stoker.machine._memory_watch import MemoryWatch
from stoker.machine._threads import start_threads
from stoker.system import Cgroup


class Machine:
    def __init__(
        self, log: Log, settings: ServerSettings, restart_state: RestartState, folder: Path
    ) -> None:
        start_threads()
        self.log = log
        self.cgroup = Cgroup()
        self.gpus = GpuWatch(log, restart_state)
        self.memory_watch = MemoryWatch(self.cgroup)
        self.uploads, self.replies = (
            Budget(settings.max_queue_mb * MB, self.cgroup, is_shared=settings.multi_model)
            for _ in range(2)
        )
        # For each process, whichever pool it is in, where it lists its temporary files.
        self.journals: Iterator[Path] = (folder / f"{number}.journal" for number in count(1))
        self.sessions_folder = folder / "sessions"
        shutil.rmtree(self.sessions_folder, ignore_errors=True)  # An earlier front's.
        self._oom_kills_claimed = 0

    def usable_gpus(self) -> list[str]:
        """Waits for NVML. Raises StartError if there were GPUs and all are lost."""
        gpus = visible_gpus(self.gpus.inventory(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        usable = [gpu for gpu in gpus if gpu not in self.gpus.lost]
        if gpus and not usable:
            raise StartError(f"Every GPU is lost: {'; '.join(self.gpus.lost.values())}.")
        return usable

    def claim_oom_kill(self, count_at_start: int) -> bool:
        """Whether the kernel has made a kill, in a process's lifetime, that no other explains."""
        explained = max(self._oom_kills_claimed, count_at_start)
        if self.cgroup.oom_kills() <= explained:
            return False
        self._oom_kills_claimed = explained + 1
        return True


def visible_gpus(inventory: Sequence[str], cuda_visible_devices: str | None) -> list[str]:
    """The GPUs that the user's CUDA_VISIBLE_DEVICES leaves, read as CUDA reads it."""
    if cuda_visible_devices is None:
        return list(inventory)
    visible: list[str] = []
    for entry in (entry.strip() for entry in cuda_visible_devices.split(",")):
        if entry.isdecimal():
            matches = list(inventory[int(entry) : int(entry) + 1])
        elif entry.startswith("GPU-"):
            matches = [uuid for uuid in inventory if uuid.startswith(entry)]
            if inventory and not inventory[0].startswith("GPU-"):
                matches = [entry]  # Without NVML we know of no UUIDs, so the user's word stands.
        else:
            matches = [entry] if inventory and entry.startswith("MIG-") else []
        if len(matches) != 1:
            break  # An invalid entry ends the list.
        if matches[0] in visible:
            return []
        visible += matches
    return visible
