"""Stopping a process that is about to use up the container's memory.

The kernel would do it a moment later, but on Kubernetes it then kills the whole container.
"""

import time
from contextlib import suppress
from typing import NamedTuple, Protocol

import gevent
import psutil

from stoker.common import MB
from stoker.system import Cgroup

# Looks come often enough that memory cannot fill between two, at more than any process's speed.
_FASTEST_BYTES_PER_S = 8000 * MB
_LEAST_INTERVAL_S, _MOST_INTERVAL_S = 0.002, 0.25
_SHORT_BYTES = 512 * MB
_REACTION_S = 0.02  # What a busy front may need to get its turn.
_LEAST_FREE_BYTES = 8 * MB


class Watched(Protocol):
    @property
    def working_pid(self) -> int | None:
        """None unless it is loading or running the handler."""

    def make_room(self) -> None:
        """Memory is short, so give up whatever can be spared."""

    def stop_for_memory(self, reserved_bytes: int) -> None:
        """`reserved_bytes` is all that it has asked for, used or not."""


class _Size(NamedTuple):
    resident_bytes: int
    reserved_bytes: int


class MemoryWatch:
    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self.watched: set[Watched] = set()
        self._watcher: gevent.Greenlet | None = None

    def wake(self) -> None:
        """Call when a process may have begun to work. The watch ends when none is working."""
        if not self._watcher:
            self._watcher = gevent.spawn(self._watch)

    def _watch(self) -> None:
        earlier: dict[Watched, _Size] = {}
        looked_at = 0.0
        while any(each.working_pid for each in self.watched):
            free_bytes, now = self._cgroup.free_bytes(), time.monotonic()
            sizes = self._sizes() if free_bytes < _SHORT_BYTES else {}
            growth = {
                each: sizes[each].resident_bytes - earlier[each].resident_bytes
                for each in sizes.keys() & earlier.keys()
            }
            fastest = max(growth, key=growth.__getitem__, default=None)
            if fastest and growth[fastest] >= MB:
                soon_bytes = growth[fastest] / (now - looked_at) * _REACTION_S
                if free_bytes < max(soon_bytes, _LEAST_FREE_BYTES):
                    fastest.stop_for_memory(sizes[fastest].reserved_bytes)
                    sizes = {}  # The others get the time that it takes to give its memory back.
                    gevent.sleep(_REACTION_S)
            earlier, looked_at = sizes, now
            wait_s = free_bytes / _FASTEST_BYTES_PER_S
            gevent.sleep(min(max(wait_s, _LEAST_INTERVAL_S), _MOST_INTERVAL_S))

    def _sizes(self) -> dict[Watched, _Size]:
        sizes = {}
        for each in list(self.watched):
            each.make_room()
            if pid := each.working_pid:
                with suppress(psutil.Error):
                    memory = psutil.Process(pid).memory_info()
                    sizes[each] = _Size(memory.rss - memory.shared, memory.data)
        return sizes
