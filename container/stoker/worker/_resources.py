"""Counting what a worker can leak besides its own memory, at little cost to small requests."""

import os
import resource
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

import psutil

from stoker.common import MB
from stoker.ipc import Resource
from stoker.system import Cgroup
from stoker.worker._temporary import TemporaryFolder

# No healthy handler has this many, whatever the system would allow.
_MOST = {"descriptors": 8192, "threads": 1024, "native_threads": 8192, "temporary_files": 10_000}
_SHARE_OF_TIME = 0.01
# Finding descendants means asking after every process, which many idle models would do in vain.
_IDLE_INTERVAL_S = 120.0
# While something grows, it is counted again before it has used this much of what is free.
_SHARE_OF_FREE = 1 / 8
_NOTABLE_STEP_BYTES = 8 * MB


class ResourceGauge:
    def __init__(self, processes: Callable[[], list[int]], folder: TemporaryFolder) -> None:
        self._processes = processes
        self._folder = folder
        self._cgroup = Cgroup()
        self._due_at = self._idle_due_at = 0.0
        self._is_steady = False
        self._jobs = self._due_after_jobs = 0
        self.resources: tuple[Resource, ...] = ()
        self.children_bytes = 0

    def update(self, *, is_forced: bool = False, is_idle: bool = False) -> None:
        """Call after each job or check. It counts only when that is due."""
        started_at = time.monotonic()
        if is_idle and self._is_steady and started_at < self._idle_due_at:
            return
        self._jobs, self._is_steady = self._jobs + 1, False
        if not (is_forced or self._jobs >= self._due_after_jobs or started_at >= self._due_at):
            return
        earlier = {each.name: each for each in self.resources}
        earlier_bytes, children = self.children_bytes, self._processes()
        self.children_bytes = sum(map(_private_bytes, children))
        resources, steps = [], [(self.children_bytes - earlier_bytes) / _NOTABLE_STEP_BYTES]
        for name, used in self._count(len(children)).items():
            last = earlier.get(name)
            free = last.free if last and last.used == used else self._free(name, used)
            resources.append(Resource(name, used, free))
            step = min(max(free, 1) * _SHARE_OF_FREE, _NOTABLE_STEP_BYTES)
            steps.append((used - last.used) / step if last else 0)
        self.resources = tuple(resources)
        jobs_per_step = self._jobs / max(steps) if max(steps) > 0 else inf
        self._jobs, self._due_after_jobs = 0, int(min(2 * self._jobs, jobs_per_step))
        self._due_at = started_at + (time.monotonic() - started_at) / _SHARE_OF_TIME
        self._is_steady = is_idle and max(steps) <= 0
        self._idle_due_at = started_at + _IDLE_INTERVAL_S

    def _count(self, children: int) -> dict[str, int]:
        files, size_bytes = self._folder.usage()
        try:
            descriptors, native_threads = (
                len(os.listdir(f"/proc/self/{name}"))  # noqa: PTH208
                for name in ("fd", "task")
            )
        except OSError:  # There is no descriptor left to look with, or no /proc.
            descriptors, native_threads = _limit(resource.RLIMIT_NOFILE), 0
        return {
            "descriptors": descriptors,
            "threads": threading.active_count() + children,
            "native_threads": native_threads + children,
            "temporary_files": files,
            "temporary_bytes": size_bytes,
        }

    def _free(self, name: str, used: int) -> int:
        free = [_MOST.get(name, inf) - used]
        if name == "descriptors":
            free.append(_limit(resource.RLIMIT_NOFILE) - used)
        elif name == "native_threads":
            free += [_limit(resource.RLIMIT_NPROC) - used, self._cgroup.free_tasks()]
        elif name == "temporary_bytes":  # On a tmpfs, files are memory.
            free.append(self._folder.free_bytes())
            with suppress(OSError):
                free.append(self._cgroup.free_bytes())
        return int(max(0, min(free)))


def _limit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return 2**62 if soft == resource.RLIM_INFINITY else soft


def _private_bytes(pid: int) -> int:
    """Not the pages that a fork still shares with the worker."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except (psutil.Error, OSError):
        return 0
