"""A planned exit: what Python does at its own, in the same order, but within a time limit.

Python's own would wait for ever for a thread, and take half a second to tear torch down.
"""

import atexit
import io
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from stoker.ipc import EXIT_LIMIT_S
from stoker.worker._heap import Heap, has_destructor
from stoker.worker._removals import DeferredRemovals

_HOOKS_END_S = EXIT_LIMIT_S - 0.3
_THREADS_END_S = 3.0
# For the threads of an interrupted job, which may never end.
_BRIEF_WAIT_S = 0.25
_ALARM_INTERVAL_S = 0.1


class _TimeIsUp(BaseException):
    pass


class PlannedExit:
    """Made in a worker before it runs any user code."""

    def __init__(self, heap: Heap, removals: DeferredRemovals) -> None:
        self._heap = heap
        self._removals = removals
        # Hooks run last in, first out, so this one divides the worker's from the template's.
        atexit.register(removals.start_deferring)

    def run(self, *, waits_for_work: bool) -> None:
        started_at, heap = time.monotonic(), self._heap
        flush_files(heap)  # In case what follows ends in a crash or a kill.
        with _time_limit(_THREADS_END_S if waits_for_work else _BRIEF_WAIT_S):
            self._finish_work()
        own, inherited = _finalizers(heap.own()), _finalizers(heap.inherited())
        hooks_s = started_at + _HOOKS_END_S - time.monotonic()
        with _time_limit(hooks_s if waits_for_work else 4 * _BRIEF_WAIT_S):
            atexit._run_exitfuncs()
            self._removals.stop_deferring()
            _finalize(own)
            self._removals.start_deferring()
            _finalize(inherited)
        flush_files(heap)

    def _finish_work(self) -> None:
        for pool in self._heap.find(Executor):
            with suppress(Exception):
                pool.shutdown()
        threading._shutdown()  # type: ignore[attr-defined]


def flush_files(heap: Heap) -> None:
    for file in sorted(heap.find(io.IOBase), key=_nearness_to_the_disk):
        with suppress(Exception):
            if file.writable():  # Another thread may be blocked in one that is being read.
                file.flush()


def _finalizers(objects: list[Any]) -> list[Callable[[], object]]:
    """What Python would call for these at exit, newest first. It takes over from `weakref`."""
    objects.reverse()
    calls: list[Callable[[], object]] = []
    for each in sorted(objects, key=_nearness_to_the_disk):
        if type(each) is weakref.finalize:
            if each.atexit and (detached := each.detach()):
                _, function, arguments, keywords = detached
                calls.append(partial(function, *arguments, **keywords))
        elif has_destructor(type(each)) or _is_open_for_writing(each):
            calls.append(partial(type(each).__del__, each))
    return calls


def _finalize(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        with suppress(Exception):
            call()


def _is_open_for_writing(candidate: Any) -> bool:
    with suppress(Exception):
        # Not a raw file, which holds nothing back, nor a wrapper around stdout or stderr.
        is_buffered = isinstance(candidate, io.TextIOBase | io.BufferedIOBase)
        return (
            is_buffered
            and candidate.writable()
            and candidate.fileno() > 2
            and hasattr(candidate, "__del__")
        )
    return False


def _nearness_to_the_disk(writer: Any) -> int:
    """Whatever writes to a file must be finished before that file is."""
    layers = (object, io.TextIOBase, io.BufferedIOBase, io.BufferedWriter | io.BufferedRandom)
    return max(depth for depth, layer in enumerate(layers) if issubclass(type(writer), layer))


@contextmanager
def _time_limit(limit_s: float) -> Iterator[None]:
    """The alarm repeats, because `atexit` swallows an exception and goes on to the next hook."""

    def ring(signum: int, frame: object) -> None:
        raise _TimeIsUp("The worker's exit has run out of time.")

    signal.signal(signal.SIGALRM, ring)
    with suppress(_TimeIsUp):
        try:
            signal.setitimer(signal.ITIMER_REAL, max(limit_s, _ALARM_INTERVAL_S), _ALARM_INTERVAL_S)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
