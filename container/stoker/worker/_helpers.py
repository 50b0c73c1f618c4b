"""What could carry a cancelled request's work or answer over into the next request.

A helper is a thread, process, socket or pipe of the handler's. Native threads, such as OpenMP's,
are not counted: they work only while a native call is in progress, and that is never interrupted.
"""

import os
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.system import is_running, list_process_tree
from stoker_handler._for_server import HandlerRequest, call_that_started

POOL_THREAD_PREFIX = "stoker-to-thread"
_CONNECTIONS = {stat.S_IFSOCK: "socket", stat.S_IFIFO: "pipe"}


class Helpers:
    """Made once the device is open, whose own sockets are not the handler's."""

    def __init__(self, front_pid: int) -> None:
        self._front_pid = front_pid
        self.own_threads = {threading.main_thread().ident}
        self._own_inodes = {each.st_ino for each in open_descriptors().values()}

    @contextmanager
    def ignoring_new_ones(self) -> Iterator[None]:
        """For the sockets of the worker's own event loop."""
        earlier = open_descriptors()
        yield
        self._own_inodes |= {s.st_ino for fd, s in open_descriptors().items() if fd not in earlier}

    def processes(self) -> list[int]:
        """The worker's descendants, including orphans and those that have not been reaped."""
        return [
            pid for pid in list_process_tree(os.getpid(), self._front_pid) if pid != os.getpid()
        ]

    def find(self) -> str | None:
        """One helper, in words."""
        threads = {thread.ident: thread for thread in threading.enumerate()}
        for ident in sys._current_frames().keys() - self.own_threads:
            if not (thread := threads.get(ident)):
                return "a thread"
            if not (is_progress_monitor(thread) or thread.name.startswith("stoker-")):
                return f"the thread {thread.name}"
        for pid in filter(is_running, self.processes()):
            return f"the child process {pid}"
        for status in open_descriptors().values():
            kind = _CONNECTIONS.get(stat.S_IFMT(status.st_mode))
            if kind and status.st_ino not in self._own_inodes:
                return f"an open {kind}"
        return None


def has_background_work(last_batch: list[HandlerRequest]) -> bool:
    """Whether Python's exit would wait for a thread, other than one that has just been abandoned.

    One that an earlier request started may since have been given others' work.
    """
    for thread in threading.enumerate():
        call = call_that_started(thread)
        is_abandoned = call and all(r.was_cancelled and r in last_batch for r in call.requests)
        if not (thread.daemon or is_abandoned or thread is threading.main_thread()):
            return True
    return False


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
