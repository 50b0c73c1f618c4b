"""Raising Cancelled in the handler: only in its code, and only for the batch that was meant."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from time import monotonic
from types import FrameType
from typing import Any, TypeVar

from stoker.ipc import Channel, SharedState
from stoker_handler._for_server import Cancelled, current_call

_T = TypeVar("_T")

# Code that keeps process-wide state which an exception would leave half made. Running a compiled
# model passes through none of these; only compiling it does.
_UNINTERRUPTIBLE = (
    "<frozen importlib._bootstrap>",
    "/logging/__init__.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
)


class Interrupter:
    def __init__(
        self,
        channel: Channel,
        shared: SharedState,
        is_unwanted: Callable[[], bool],
        is_writing: Callable[[], bool],
    ) -> None:
        self._channel, self._shared = channel, shared
        self._is_unwanted = is_unwanted
        self._is_writing = is_writing
        self.is_in_user_code = self._is_deciding = self.has_raised = False
        self._began_at = 0.0
        self.holds = 0  # The blocks that the main thread is in, which must not be interrupted.
        self.shielded_threads: list[object] = []  # The others that are inside a shield.
        self._raised: Callable[[], Cancelled | None] = lambda: None
        self._awaited: FrameType | None = None

    def begin_batch(self) -> None:
        self.has_raised, self._began_at = False, monotonic()

    def run(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call user code."""
        try:
            self.is_in_user_code = True
            return function(*arguments)
        finally:
            self.is_in_user_code = False
            self._channel.end_if_forked()

    @contextmanager
    def shield(self) -> Iterator[None]:
        """The handler's own. Only the main thread is ever interrupted, so only there it holds."""
        if (thread := current_thread()) is main_thread():
            if current_call():
                self._shared.note_state()
            with self.hold():
                yield
            self._raise_if_due(sys._getframe())
            return
        self.shielded_threads.append(thread)
        try:
            yield
        finally:
            self.shielded_threads.remove(thread)

    @contextmanager
    def hold(self) -> Iterator[None]:
        step = current_thread() is main_thread()
        self.holds += step
        try:
            yield
        finally:
            self.holds -= step

    def on_signal(self, signum: int, frame: FrameType | None) -> None:
        self._raise_if_due(frame)

    def _raise_if_due(self, frame: FrameType | None) -> None:
        # The signal is also sent just for a stack, and may come after its batch has ended.
        is_meant = self._shared.interrupted_at() > self._began_at and self._is_unwanted()
        if not (is_meant and self.is_in_user_code) or self.holds or self._is_deciding:
            return
        # Do not raise again while the handler is cleaning up after the previous Cancelled.
        if self._raised() is not None and sys.exception() is not None:
            return
        if uninterruptible := _outermost_uninterruptible(frame):
            self._awaited = uninterruptible
            sys.setprofile(self._await_return)
            return
        if not (self.has_raised or self._shared.insists()):
            try:
                self._is_deciding = True  # The signal is repeated, and could land in here.
                # The front has looked too, but the handler has run on since.
                if self._shared.must_finish() or self._is_writing():
                    return
            finally:
                self._is_deciding = False
        self.has_raised = True
        raise self._remember(Cancelled())

    def _remember(self, exception: Cancelled) -> Cancelled:
        self._raised = weakref.ref(exception)
        return exception

    def _await_return(self, frame: FrameType, event: str, argument: object) -> None:
        if frame is self._awaited and event == "return":
            self._awaited = None
            sys.setprofile(None)
            self._raise_if_due(frame.f_back)


def _outermost_uninterruptible(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame and frame.f_code is not Interrupter.run.__code__:
        if frame.f_code.co_filename.endswith(_UNINTERRUPTIBLE):
            found = frame
        frame = frame.f_back
    return found
