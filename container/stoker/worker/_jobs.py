"""One of several requests that run side by side: as an asyncio task, or on a thread."""

import asyncio
import contextvars
import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from types import FrameType
from typing import Any

import torch

from stoker.common import STACK_HEAD, to_ms
from stoker.ipc import printing_whole_lines
from stoker.worker._batch import BatchRunner, Outcome
from stoker.worker._device import Device
from stoker.worker._modes import Modes
from stoker_handler._for_server import HandlerRequest
from stoker_handler._for_workers import Bridge

# How soon to look again whether a task may be cancelled. Looking for open files takes longer.
_RETRY_S, _RETRY_WHILE_WRITING_S = 0.005, 0.1


def dump_of(frames: Iterable[FrameType]) -> str:
    """As faulthandler would write these, which come outermost first."""
    lines = [
        f'File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}'
        for frame in frames
    ]
    return "\n".join([STACK_HEAD, *reversed(lines)])


def awaited_frames(awaited: Any) -> Iterator[FrameType]:
    while awaited is not None:
        if type(awaited).__name__ == "async_generator_asend":  # It does not name its generator.
            awaited = gc.get_referents(awaited)[0]
        kind = "ag" if hasattr(awaited, "ag_frame") else "cr"
        if frame := getattr(awaited, f"{kind}_frame", None):
            yield frame
        awaited = getattr(awaited, f"{kind}_await", None)


class OwnSteps:
    """One request's time in each of the handler's functions."""

    def __init__(self) -> None:
        self._totals_s: dict[str | None, float] = {}
        self._step: str | None = None
        self._since = 0.0

    def begin_batch(self) -> None:
        self._since = monotonic()

    def enter_step(self, name: str | None) -> None:
        now = monotonic()
        self._totals_s[self._step] = self._totals_s.get(self._step, 0.0) + now - self._since
        self._step, self._since = name, now

    def step(self) -> str | None:
        return self._step

    def stages_ms(self) -> dict[str, float]:
        totals_s = self._totals_s.copy()
        totals_s[self._step] = totals_s.get(self._step, 0.0) + monotonic() - self._since
        return {name: to_ms(time_s) for name, time_s in totals_s.items() if name}


class Job:
    future: "asyncio.Future[Outcome]"

    def __init__(self, request: HandlerRequest, runner: BatchRunner) -> None:
        self.request = request
        self.runner = runner

    def cancel(self, *, insists: bool) -> None:
        """A thread cannot be stopped. It may poll `context.cancelled`."""

    def note_thread(self, awaited: "asyncio.Future[Any]") -> None:
        """The request has begun to await a thread."""

    def stack_dump(self) -> str:
        return dump_of(self._frames())

    def _frames(self) -> Iterator[FrameType]:
        """Outermost first."""
        raise NotImplementedError


class TaskJob(Job):
    def __init__(
        self, request: HandlerRequest, runner: BatchRunner, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__(request, runner)
        self._bridge = Bridge()
        runner.replies.stopwatch.task_dump = self.stack_dump
        self._threads = 0
        self._is_to_stop = self._insists = self._was_cancelled = False
        work = self._bridge.call(partial(runner.run, request))
        self.future = loop.create_task(work, context=contextvars.copy_context())

    def cancel(self, *, insists: bool) -> None:
        self._is_to_stop, self._insists = True, insists
        self._cancel_if_safe()

    def note_thread(self, awaited: "asyncio.Future[Any]") -> None:
        def on_end(_: object) -> None:
            self._threads -= 1
            if self._is_to_stop:
                self._cancel_if_safe()

        self._threads += 1
        awaited.add_done_callback(on_end)

    def _cancel_if_safe(self) -> None:
        """Never while it awaits a thread, which would run on with the task's locks released."""
        if self._was_cancelled or self._threads or self.future.done():
            return
        interrupter, loop = self.runner.replies.interrupter, self.future.get_loop()
        if not interrupter.is_in_user_code or (interrupter.holds and not self._insists):
            loop.call_later(_RETRY_S, self._cancel_if_safe)
        elif not self._insists and self.runner.is_writing():
            loop.call_later(_RETRY_WHILE_WRITING_S, self._cancel_if_safe)
        else:
            self._was_cancelled = self.request.saw_cancellation = True
            self.future.cancel()

    def _frames(self) -> Iterator[FrameType]:
        return awaited_frames(self._bridge.awaited)


class RequestThread(Thread):
    """torch keeps its modes, default device and streams for each thread. These get the load's."""

    def __init__(self, device: Device) -> None:
        super().__init__(name="stoker-request", daemon=True)
        self._device, self._modes = device, Modes()
        self._default_device = torch.get_default_device()
        self.work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.start()

    def run(self) -> None:
        torch.get_num_threads()  # Applies the process's number to this thread.
        self._device.reset_streams()
        if self._default_device.type != "cpu":
            torch.set_default_device(self._default_device)
        with self._modes.turn():
            while True:
                self.work.get()()


class ThreadJob(Job):
    def __init__(
        self,
        request: HandlerRequest,
        runner: BatchRunner,
        loop: asyncio.AbstractEventLoop,
        idle_threads: list[RequestThread],
    ) -> None:
        super().__init__(request, runner)
        # The latest to be used comes first, since each thread has caches that take memory.
        self._thread, result = idle_threads.pop(), Future[Outcome]()

        def work() -> None:
            try:
                with printing_whole_lines():
                    outcome = runner.run(request)
                result.set_result(outcome)
            except BaseException as error:
                result.set_exception(error)

        self.future = asyncio.wrap_future(result, loop=loop)
        self.future.add_done_callback(lambda _: idle_threads.append(self._thread))
        self._thread.work.put(work)

    def _frames(self) -> Iterator[FrameType]:
        frames = traceback.walk_stack(sys._current_frames()[self._thread.ident or 0])
        return reversed([each for each, _ in frames])
