"""Raising Cancelled in the handler: only in its code, only for its job, and only where safe."""

import sys
import sysconfig
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from types import FrameType
from typing import Any, TypeVar

from stoker.ipc import SharedState
from stoker_handler._errors import Cancelled

_T = TypeVar("_T")

# Code that keeps process-wide state which an exception would leave half made. Running a compiled
# model passes through none of these; only compiling it does.
_UNINTERRUPTIBLE = (
    "<frozen importlib._bootstrap>",
    "/logging/__init__.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
)
# Code that keeps a lock or a queue. It is interrupted only as a last resort, at the worker's cost.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LOCK_KEEPERS = {
    **{f"{_STANDARD_LIBRARY}/{name}.py": name for name in ("threading", "queue", "subprocess")},
    f"{_STANDARD_LIBRARY}/concurrent/futures/": "concurrent.futures",
    f"{_STANDARD_LIBRARY}/multiprocessing/": "multiprocessing",
    f"{_STANDARD_LIBRARY}/asyncio/": "asyncio",
    "-packages/tqdm/": "tqdm",
}
# Calls into that code which can be refused before they begin, and calls which must go ahead.
_ACQUIRING = ("__new__", "__init__", "__iter__", "__enter__", "acquire", "update")
_RELEASING = ("__exit__", "release")


class Interrupter:
    def __init__(
        self,
        shared: SharedState,
        find_helper: Callable[[], str | None],
        on_delay: Callable[[str], None],
    ) -> None:
        """`on_delay` hears, once in a job, why it is being left to run on."""
        self._shared = shared
        self._find_helper = find_helper
        self._on_delay = on_delay
        self._in_user_code = self._is_deciding = False
        self.shields = 0
        self._raised: Callable[[], Cancelled | None] = lambda: None
        self._awaited: FrameType | None = None
        self.begin_job()

    def begin_job(self) -> None:
        self.was_cut_short = False  # Some user code was stopped before its end.
        self.broken_into: str | None = None  # The lock-keeping module that it was in.
        self._has_delayed = False

    def run(self, function: Callable[..., _T], *arguments: Any, resumes: bool = False) -> _T:
        """Call user code. The signal names no job, so the shared state says which is meant.

        With `resumes`, the call continues work that has begun, such as a generator's.
        """
        try:
            self._in_user_code = True
            if resumes:
                self._raise_if_due(None)
            elif self._shared.should_interrupt() and not self.shields:
                raise Cancelled
            return function(*arguments)
        finally:
            self._in_user_code = False

    @contextmanager
    def shield(self) -> Iterator[None]:
        self.shields += 1
        try:
            yield
        finally:
            self.shields -= 1
        if current_thread() is main_thread():
            self._raise_if_due(sys._getframe())

    def on_signal(self, signum: int, frame: FrameType | None) -> None:
        self._raise_if_due(frame)

    def _raise_if_due(self, frame: FrameType | None) -> None:
        if not self._in_user_code or self.shields or not self._shared.should_interrupt():
            return
        # While the last one exists, the handler is in an `except` or `finally` block, tidying up.
        if self._is_deciding or (self._raised() is not None and sys.exception() is not None):
            return
        try:
            self._is_deciding = True  # The signal is repeated, and could land in here.
            if self._must_wait(frame):
                return
        finally:
            self._is_deciding = False
        self.was_cut_short = True
        raise self._remember(Cancelled())

    def _must_wait(self, frame: FrameType | None) -> bool:
        if uninterruptible := _outermost(frame, _is_uninterruptible):
            self._await_return_of(uninterruptible)
            return True
        in_lock_keeper = _outermost(frame, _lock_keeper)
        module = in_lock_keeper and _lock_keeper(in_lock_keeper)
        if time.monotonic() >= self._shared.insist_at():
            self.broken_into = self.broken_into or module
            return False
        if in_lock_keeper:
            self._await_return_of(in_lock_keeper)
            reason = f"it is inside {module}"
        elif helper := self._find_helper():
            reason = f"it has {helper}"
        else:
            return False
        if not self._has_delayed:
            self._has_delayed = True
            self._on_delay(reason)
        return True

    def _remember(self, exception: Cancelled) -> Cancelled:
        self._raised = weakref.ref(exception)
        return exception

    def _await_return_of(self, frame: FrameType) -> None:
        self._awaited = frame
        sys.setprofile(self._on_profile_event)

    def _on_profile_event(self, frame: FrameType, event: str, argument: object) -> None:
        place: FrameType | None = frame
        if self._awaited:
            if frame is not self._awaited or event != "return":
                return
            self._awaited = None
            # A lock that has just been taken is not yet inside its `with` or `try`.
            if not _is_uninterruptible(frame):
                return
            place = frame.f_back
        elif event == "call" and frame.f_code.co_name in _ACQUIRING:
            place = frame.f_back
        elif event == "call" and frame.f_code.co_name in _RELEASING:
            self._awaited = frame
            return
        elif event == "return" or getattr(argument, "__name__", None) in _RELEASING:
            return
        sys.setprofile(None)
        self._raise_if_due(place)


def _is_uninterruptible(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(_UNINTERRUPTIBLE)


def _lock_keeper(frame: FrameType) -> str | None:
    path = frame.f_code.co_filename
    return next((name for part, name in _LOCK_KEEPERS.items() if part in path), None)


def _outermost(frame: FrameType | None, matches: Callable[[FrameType], object]) -> FrameType | None:
    found = None
    while frame and frame.f_code is not Interrupter.run.__code__:
        if matches(frame):
            found = frame
        frame = frame.f_back
    return found
