"""What could carry an interrupted request's work or answer over into the next request.

A helper is a thread, process, socket or pipe of the handler's. Native threads, such as OpenMP's,
are not counted: they work only while a native call is in progress, and that is never interrupted.
"""

import os
import queue
import stat
import sys
import threading
import weakref
from _thread import LockType
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.system import is_running, list_process_tree
from stoker.worker._heap import SHARED_STATE, Heap

_CONNECTIONS = {stat.S_IFSOCK: "socket", stat.S_IFIFO: "pipe"}


class Helpers:
    """Made once the device is open, whose own sockets are not the handler's."""

    def __init__(self, heap: Heap, front_pid: int) -> None:
        self._heap = heap
        self._front_pid = front_pid
        self._own_inodes = {each.st_ino for each in open_descriptors().values()}
        self._levels_at_rest: list[tuple[weakref.ref[Any], int]] = []

    def note_rest(self) -> None:
        """Remember how the handler's locks and queues stand between requests."""
        stop_progress_monitors()  # One that is asleep holds a lock.
        shared = self._heap.find(SHARED_STATE)
        self._levels_at_rest = [(weakref.ref(each), _level(each)) for each in shared]

    def processes(self) -> list[int]:
        """The worker's descendants, including orphans and those that have not been reaped."""
        return [
            pid for pid in list_process_tree(os.getpid(), self._front_pid) if pid != os.getpid()
        ]

    def find(self) -> str | None:
        """One helper, in words."""
        threads = {thread.ident: thread for thread in threading.enumerate()}
        for ident in sys._current_frames().keys() - {threading.main_thread().ident}:
            if not (thread := threads.get(ident)):
                return "a thread"
            if not is_progress_monitor(thread):
                return f"the thread {thread.name}"
        for pid in filter(is_running, self.processes()):
            return f"the child process {pid}"
        for status in open_descriptors().values():
            kind = _CONNECTIONS.get(stat.S_IFMT(status.st_mode))
            if kind and status.st_ino not in self._own_inodes:
                return f"an open {kind}"
        return None

    def find_disturbed_state(self) -> str | None:
        """A lock or queue that is not as it was at rest. Ask only when there is no helper."""
        stop_progress_monitors()
        levels_at_rest = {id(reference()): level for reference, level in self._levels_at_rest}
        # Locks come first, since a queue whose own lock is held cannot be asked for its size.
        for each in sorted(self._heap.find(SHARED_STATE), key=lambda x: type(x) is not LockType):
            at_rest = levels_at_rest.get(id(each))
            if at_rest is None and isinstance(each, threading.Semaphore):
                continue
            if _level(each) != (at_rest or 0):
                is_queue = isinstance(each, queue.Queue | queue.SimpleQueue)
                return "a queue with more or fewer items in it" if is_queue else "a lock held"
        return None


def stop_progress_monitors() -> None:
    for thread in filter(is_progress_monitor, threading.enumerate()):
        thread.exit()  # type: ignore[attr-defined]


def close_hub_connection() -> None:
    if hub := sys.modules.get("huggingface_hub.utils._http"):
        for name in ("close_session", "reset_sessions"):  # Before and since version 1.0.
            getattr(hub, name, lambda: None)()


def is_progress_monitor(thread: threading.Thread) -> bool:
    return type(thread).__module__ == "tqdm._monitor"


def open_descriptors() -> dict[int, os.stat_result]:
    statuses = {}
    fds: Iterable[int] = range(1024)
    with suppress(OSError):
        fds = [int(path.name) for path in Path("/proc/self/fd").iterdir()]
    for fd in fds:
        with suppress(OSError):
            statuses[fd] = os.fstat(fd)
    return statuses


def _level(shared: Any) -> int:
    if isinstance(shared, threading.Semaphore):
        return int(getattr(shared, "_value", 0))
    return int(shared.locked() if type(shared) is LockType else shared.qsize())
