"""Counting what a worker can leak besides its own memory, at little cost to small requests."""

import os
import resource
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path

import psutil

from stoker.common import MB
from stoker.ipc import Resource
from stoker.system import Cgroup, Journal, written_files

# No healthy handler has this many, whatever the system would allow.
_MOST = {"descriptors": 8192, "threads": 1024, "native_threads": 8192, "temporary_files": 10_000}
_UNLIMITED = 2**62
_SHARE_OF_TIME = 0.01
# Finding descendants means asking after every process, which many idle models would do in vain.
_IDLE_INTERVAL_S = 120.0
# While something grows, it is counted again before it has used this much of what is free.
_SHARE_OF_FREE = 1 / 8
_NOTABLE_STEP_BYTES = 8 * MB


class ResourceGauge:
    def __init__(self, processes: Callable[[], list[int]], journal: Journal) -> None:
        self._processes = processes
        self._journal = journal
        self._cgroup = Cgroup()
        self._due_at = self._idle_due_at = 0.0
        self._is_steady = False
        self._batches = self._due_after_batches = 0
        self.resources: tuple[Resource, ...] = ()
        self.children_bytes = 0
        self.written_files = frozenset[str]()  # As last seen between requests.
        self.is_busy = False  # Some requests are running, so what is open may be theirs.

    def is_writing(self) -> bool:
        """Whether the running batch has a file open for writing."""
        return not self._written_files(self._processes()) <= self.written_files

    def _written_files(self, children: list[int]) -> frozenset[str]:
        return written_files([os.getpid(), *children], self._journal)

    def update(self, *, is_forced: bool = False, is_idle: bool = False) -> None:
        """Call after each batch or check. It counts only when that is due."""
        started_at = time.monotonic()
        if is_idle and self._is_steady and started_at < self._idle_due_at:
            return
        self._batches, self._is_steady = self._batches + 1, False
        if not (
            is_forced or self._batches >= self._due_after_batches or started_at >= self._due_at
        ):
            return
        earlier = {each.name: each for each in self.resources}
        earlier_bytes, children = self.children_bytes, self._processes()
        self.children_bytes = sum(map(_private_bytes, children))
        if not self.is_busy:
            self.written_files = self._written_files(children)
        resources, steps = [], [(self.children_bytes - earlier_bytes) / _NOTABLE_STEP_BYTES]
        for name, used in self._count(len(children)).items():
            last = earlier.get(name)
            free = last.free if last and last.used == used else self._free(name, used)
            resources.append(Resource(name, used, free))
            step = min(max(free, 1) * _SHARE_OF_FREE, _NOTABLE_STEP_BYTES)
            steps.append((used - last.used) / step if last else 0)
        self.resources = tuple(resources)
        batches_per_step = self._batches / max(steps) if max(steps) > 0 else inf
        self._batches, self._due_after_batches = 0, int(min(2 * self._batches, batches_per_step))
        self._due_at = started_at + (time.monotonic() - started_at) / _SHARE_OF_TIME
        self._is_steady = is_idle and max(steps) <= 0
        self._idle_due_at = started_at + _IDLE_INTERVAL_S

    def _count(self, children: int) -> dict[str, int]:
        self._journal.forget_removed()
        files, size_bytes = _disk_usage(self._journal.names(only_disposable=True))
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
            with suppress(OSError):
                free.append(shutil.disk_usage(tempfile.gettempdir()).free)
                free.append(self._cgroup.free_bytes())
        return int(max(0, min(*free, _UNLIMITED)))


def _disk_usage(names: list[str]) -> tuple[int, int]:
    """The number of these files and folders and of all in them, and their size in bytes."""
    count = size_bytes = 0
    for root in map(Path, names):
        with suppress(OSError):  # A thread may be removing it.
            for path in (root, *root.rglob("*")):
                count, size_bytes = count + 1, size_bytes + path.lstat().st_blocks * 512
    return count, size_bytes


def _limit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return _UNLIMITED if soft == resource.RLIM_INFINITY else soft


def _private_bytes(pid: int) -> int:
    """Not the pages that a fork still shares with the worker."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except (psutil.Error, OSError):
        return 0
