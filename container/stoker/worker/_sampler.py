"""A thread that sees where long requests are, and cannot change what they do.

It sends no signal, which would cut a native sleep or poll short. It takes stacks from faulthandler
while it holds the GIL: faulthandler's own watchdog reads frames as they change, and the frames of
`sys._current_frames` would keep a function's locals alive after it has returned.
"""

import _thread
import asyncio
import faulthandler
import gc
import mmap
import os
import re
import signal
from collections.abc import Iterable
from statistics import median_low
from time import monotonic, sleep, thread_time

from stoker.common import MB, STACK_HEAD, explain_stack, is_our_file
from stoker.ipc import loggable
from stoker.worker._jobs import awaited_frames, dump_of
from stoker.worker._stopwatch import Stopwatch, Timings

_INTERVAL_S = 0.05
# A stall may come first and the usual work after it, so a long request is looked at from the start.
_LOOKS_IN_A_USUAL_WAIT = 4
_SHARE_OF_TIME, _AVERAGED_OVER_S = 0.005, 10.0
_IDLE_AFTER_S = 10.0
_THREAD = re.compile(r"hread 0x(\w+) .*\n((?:  .*\n)*)")


class Sampler:
    def __init__(
        self, timings: Timings, model_dir: str, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        """`loop` is that of an async handler."""
        self._timings, self._model_dir, self._loop = timings, model_dir, loop
        self._is_loop_asked = self._has_paused_gc = False
        os.register_at_fork(after_in_child=self._resume_gc)
        self._paid_until = 0.0
        self._fd = os.memfd_create("stoker-stacks")
        os.ftruncate(self._fd, MB)
        # To read the file would let go of the GIL, and the request could end unexplained.
        self._dumps = mmap.mmap(self._fd, MB)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # Unknown to `threading`, since a handler may count or join all of the threads there.
        self.thread = _thread.start_new_thread(self._run, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        timings, interval_s = self._timings, _INTERVAL_S
        while True:
            if not timings.running and monotonic() > timings.began_at + _IDLE_AFTER_S:
                timings.sleep_until_a_batch()
            late_at = monotonic() + 2 * interval_s
            sleep(interval_s)
            # A collection here would run the handler's destructors on the wrong thread.
            self._has_paused_gc = gc.isenabled()
            gc.disable()
            try:
                has_looked = self._look(late_at)
                usual_s = median_low(timings.first_waits_s or [0.0])
                interval_s = max(_INTERVAL_S, usual_s / _LOOKS_IN_A_USUAL_WAIT)
            except MemoryError:
                has_looked = False
            finally:
                self._resume_gc()
            if size_bytes := self._dumps.find(b"\0", 0) % MB:
                self._dumps[:size_bytes] = bytes(size_bytes)
                os.lseek(self._fd, 0, os.SEEK_SET)
            if has_looked and self._loop and not self._is_loop_asked:
                self._is_loop_asked = True
                self._loop.call_soon_threadsafe(self._look_at_tasks)

    def _resume_gc(self) -> None:
        if self._has_paused_gc:
            gc.enable()
            self._has_paused_gc = False

    def _long_ones(self) -> list[Stopwatch]:
        now = monotonic()
        return [each for each in self._timings.running.copy() if now - each.since >= _INTERVAL_S]

    def _look(self, late_at: float) -> bool:
        was_held_up, stopwatches = monotonic() > late_at, self._long_ones()
        are_several = len(self._timings.running) > 1 or self._timings.ended_at > late_at
        if was_held_up and are_several and not self._loop:
            # One of these threads kept the GIL, and no stack shows which.
            for stopwatch in stopwatches:
                stopwatch.seen_at = monotonic()
            return False
        if monotonic() < self._paid_until or not stopwatches:
            return False
        began_s = thread_time()
        # A blocked loop holds up all of its tasks. Otherwise only it can say what each awaits.
        if not self._loop or self._is_loop_asked or was_held_up:
            dumps = self._dump_threads()
            self._note((each, dumps.get(each.thread, "")) for each in stopwatches)
        self._pay(thread_time() - began_s)
        return True

    def _dump_threads(self) -> dict[int, str]:
        faulthandler.dump_traceback(self._fd, all_threads=True)
        text = self._dumps[: self._dumps.find(b"\0", 0)].decode()
        return {
            int(thread, 16): f"{STACK_HEAD}\n{frames}"
            for thread, frames in _THREAD.findall(text)
            if not (self._loop and "/selectors.py" in frames.partition("\n")[0])
        }

    def _look_at_tasks(self) -> None:
        self._is_loop_asked, began_s = False, thread_time()
        self._note((each, (each.task_dump or _dump_of_batch)()) for each in self._long_ones())
        self._pay(thread_time() - began_s)

    def _note(self, dumps: Iterable[tuple[Stopwatch, str]]) -> None:
        now = monotonic()
        for stopwatch, dump in dumps:
            if found := explain_stack(dump, self._model_dir):
                stopwatch.note(loggable(found["where"]), loggable(found["stack"]), now)

    def _pay(self, cost_s: float) -> None:
        paid_until = max(self._paid_until, monotonic() - _AVERAGED_OVER_S)
        self._paid_until = paid_until + cost_s / _SHARE_OF_TIME


def _dump_of_batch() -> str:
    """While batches run one at a time, just one task was not made by the handler."""
    for task in asyncio.all_tasks():
        frames = list(awaited_frames(task.get_coro()))
        if frames and is_our_file(frames[0].f_code.co_filename):
            return dump_of(frames)
    return ""
