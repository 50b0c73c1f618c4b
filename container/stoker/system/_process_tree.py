"""Making sure that nothing a process starts outlives it.

A process tree includes the descendants that have left their process group, as daemons do.
Each tool here is a best effort, since sandboxes such as gVisor and Lambda refuse some of them.
"""

import ctypes
import fcntl
import os
import resource
import signal
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# The kernel no longer enforces RLIMIT_LOCKS or RLIMIT_RSS, but still hands them down through fork,
# setsid and exec. That makes each a mark which a daemon cannot shed by accident. gVisor refuses the
# first, so the second is set where the first cannot be.
_RLIMIT_LOCKS = 10
_MARKS = (_RLIMIT_LOCKS, resource.RLIMIT_RSS)
_NAME_BASE = 2**40


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, as PID 1 would."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def start_process_tree(lifeline_fd: int) -> None:
    """Start a process tree here, which the kernel kills if the lifeline's other end is closed."""
    if os.getsid(0) != os.getpid():
        os.setsid()
    for mark in _MARKS:
        with suppress(OSError, ValueError):
            _, hard_limit = resource.getrlimit(mark)
            resource.setrlimit(mark, (_NAME_BASE + os.getpid(), hard_limit))
            break
    with suppress(OSError):
        fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)


def list_process_tree(root_pid: int, front_pid: int) -> list[int]:
    return [pid for pid in psutil.pids() if _is_member(pid, root_pid, front_pid)]


def kill_process_tree(root_pid: int) -> bool:
    """Kill every member, and say whether any was still there."""
    members = list(filter(is_running, list_process_tree(root_pid, os.getpid())))
    with suppress(OSError):
        os.killpg(root_pid, signal.SIGKILL)
    _kill(members)
    return bool(members)


def kill_descendants() -> bool:
    """Kill everything below this process, and say whether anything was still there."""
    pids = [child.pid for child in psutil.Process().children(recursive=True)]
    running = list(filter(is_running, pids))
    _kill(running)
    return bool(running)


def is_running(pid: int) -> bool:
    """False once a process has let go of its memory and files, reaped or not."""
    try:
        process = psutil.Process(pid)
        # The main thread shows as a zombie while other threads are still on their way out.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _is_member(pid: int, root_pid: int, front_pid: int) -> bool:
    try:
        if os.getsid(pid) == root_pid:
            return True
        if all(_soft_limit(pid, mark) != _NAME_BASE + root_pid for mark in _MARKS):
            return False
        # A server in another PID namespace may use the same name.
        return front_pid in (parent.pid for parent in psutil.Process(pid).parents())
    except (OSError, psutil.Error):
        return False


def _soft_limit(pid: int, kind: int) -> int | None:
    try:
        return resource.prlimit(pid, kind)[0]
    except (OSError, ValueError):
        return None


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def proportional_bytes(pid: int) -> int:
    """Its memory, with each page that it shares divided among the sharers."""
    try:
        return int(psutil.Process(pid).memory_full_info().pss)
    except (psutil.Error, OSError):
        return 0
