"""What a cancelled job may leave behind: torch's modes, threads and child processes."""

import concurrent.futures.thread
import os
import sys
import threading
import time
from contextlib import suppress
from types import FrameType

import psutil
import torch

from stoker.worker._helpers import is_progress_monitor
from stoker.worker._modes import Modes

_THREAD_EXIT_WAIT_S = 0.02
_CLOCK_TICK_S = 1 / os.sysconf("SC_CLK_TCK")


class Snapshot:
    """The state of the main thread and the process, taken before a job."""

    __slots__ = ("_taken_at", "_threads", "modes")

    def __init__(self) -> None:
        self.modes = Modes()
        self._threads = threading.enumerate()
        self._taken_at = time.clock_gettime(time.CLOCK_BOOTTIME)

    def has_switched_inference_mode(self) -> bool:
        return torch.is_inference_mode_enabled() != self.modes.is_inference

    def running_tasks(self) -> dict[threading.Thread, object]:
        """The `task_of` each thread that the job started, and of each busy thread of a pool."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # A cycle would keep the others, and their locks, alive.
        tasks = {}
        for thread in threading.enumerate():
            # Threads that native code started, and Python merely met, have no end to wait for.
            if isinstance(thread, threading._DummyThread) or is_progress_monitor(thread):
                continue
            frame = frames.get(thread.ident or 0)
            task = task_of(thread, frame) if frame else None
            if task is not None and (task is not thread or thread not in self._threads):
                tasks[thread] = task
        return tasks

    def work_left_running(self, processes: list[int]) -> str | None:
        """A thread or one of `processes` that the job started, and that is still at work."""
        give_up_at = time.monotonic() + _THREAD_EXIT_WAIT_S
        while threads := [each for each in self.running_tasks() if each not in self._threads]:
            if time.monotonic() > give_up_at:
                return f"the thread {threads[0].name}"
            time.sleep(0.001)  # Not join(), which takes a thread for ended once it is interrupted.
        for pid in processes:
            with suppress(psutil.Error):
                child = psutil.Process(pid)
                is_new = child.create_time() - psutil.boot_time() >= self._taken_at - _CLOCK_TICK_S
                if is_new and child.status() != psutil.STATUS_ZOMBIE:
                    return f"the child process {pid}"
        return None


def task_of(thread: threading.Thread, frame: FrameType | None) -> object | None:
    """The thread itself or, since a pool's thread serves many requests, its present work item."""
    task: object | None = thread
    while frame:
        if frame.f_code.co_filename == concurrent.futures.thread.__file__:
            if frame.f_code.co_name == "run":
                return frame.f_locals.get("self")
            if frame.f_code.co_name == "_worker":
                task = None
        frame = frame.f_back
    return task
