"""A worker's exit: what Python does at its own, in the same order, but with limits on the time.

Python's own would wait for ever for a thread, and take half a second to tear torch down.
"""

import atexit
import io
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from stoker.ipc import EXIT_LIMIT_S
from stoker.worker._heap import Heap, has_destructor

_HOOKS_END_S = EXIT_LIMIT_S - 0.3
_THREADS_END_S = 3.0
_ALARM_INTERVAL_S = 0.02


class _TimeIsUp(BaseException):
    pass


def exit_as_a_script(
    heap: Heap,
    has_work: Callable[[], bool],
    must_exit: Callable[[], bool],
    linger: Callable[[], None],
) -> None:
    """Threads are waited for while they have work, and a little longer once we must exit.

    `linger` is called at each look meanwhile.
    """
    hurried_at = inf

    def is_wait_over() -> bool:
        nonlocal hurried_at
        if must_exit():
            hurried_at = min(hurried_at, monotonic())
        if not has_work():
            return True
        linger()
        return monotonic() > hurried_at + _THREADS_END_S

    flush_files(heap)  # In case what follows ends in a crash or a kill.
    with _until(is_wait_over):
        for pool in heap.find(Executor):
            with suppress(Exception):
                pool.shutdown(wait=False)
        threading._shutdown()  # type: ignore[attr-defined]
    finalizers = _finalizers(heap.own()) + _finalizers(heap.inherited())
    hooks_end_at = min(hurried_at, monotonic()) + _HOOKS_END_S
    with _until(lambda: monotonic() > hooks_end_at):
        atexit._run_exitfuncs()
        for finalize in finalizers:
            with suppress(Exception):
                finalize()
    flush_files(heap)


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
def _until(is_time_up: Callable[[], bool]) -> Iterator[None]:
    """The alarm repeats, because `atexit` swallows an exception and goes on to the next hook."""

    def ring(signum: int, frame: object) -> None:
        if is_time_up():
            raise _TimeIsUp("The worker's exit has run out of time.")

    signal.signal(signal.SIGALRM, ring)
    with suppress(_TimeIsUp):
        try:
            signal.setitimer(signal.ITIMER_REAL, _ALARM_INTERVAL_S, _ALARM_INTERVAL_S)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
