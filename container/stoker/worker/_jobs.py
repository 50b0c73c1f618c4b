"""One of several requests that run side by side: as an asyncio task, or on a thread."""

import asyncio
import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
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
from stoker_handler._for_server import Call, HandlerRequest
from stoker_handler._for_workers import Bridge

# How soon to look again whether a task may be cancelled. Looking for files or helpers takes longer.
_RETRY_S, _SLOW_RETRY_S = 0.005, 0.1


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

    def stack_dump(self) -> str:
        return dump_of(self._frames())

    def _frames(self) -> Iterator[FrameType]:
        """Outermost first."""
        raise NotImplementedError


class TaskJob(Job):
    def __init__(
        self,
        request: HandlerRequest,
        runner: BatchRunner,
        loop: asyncio.AbstractEventLoop,
        find_helper: Callable[[], str | None],
    ) -> None:
        super().__init__(request, runner)
        self._bridge, self._find_helper = Bridge(), find_helper
        runner.replies.stopwatch.task_dump = self.stack_dump
        self._is_writing, runner.must_finish = runner.must_finish, self._must_reach_its_end
        self._waits = self.locks = 0
        self.has_read_a_connection = False
        self._is_to_stop = self._insists = self._was_cancelled = False
        work, variables = self._bridge.call(partial(runner.run, request)), copy_context()
        with Call([request]):  # Which tells the loop whose task it is.
            self.future = loop.create_task(work, context=variables)

    def cancel(self, *, insists: bool) -> None:
        self._is_to_stop, self._insists = True, insists
        self._cancel_if_safe()

    def begin_wait(self) -> None:
        """For something that goes on without it: a thread, or the answer on a connection."""
        self._waits += 1

    def end_wait(self, *, is_suspended: bool) -> None:
        self._waits -= 1
        if self._is_to_stop and is_suspended:
            self._cancel_if_safe()
        elif self._is_to_stop:
            self.future.get_loop().call_soon(self._cancel_if_safe)

    def _must_reach_its_end(self) -> bool:
        """For a stream. What it has not read of a helper's answer would go to the next caller."""
        may_be_reading = self.locks or self.has_read_a_connection
        return bool(may_be_reading and self._find_helper()) or self._is_writing()

    def _cancel_if_safe(self) -> None:
        if self._was_cancelled or self._waits or self.future.done():
            return
        interrupter, loop = self.runner.replies.interrupter, self.future.get_loop()
        # Cancelling would pass to a task or future of the handler's, which others may await too.
        awaited = self.future._fut_waiter  # type: ignore[attr-defined]
        is_shared = type(awaited) in (asyncio.Task, asyncio.Future)
        if (
            is_shared
            or not interrupter.is_in_user_code
            or (interrupter.holds and not self._insists)
        ):
            loop.call_later(_RETRY_S, self._cancel_if_safe)
        elif (self.locks and self._find_helper()) or (not self._insists and self._is_writing()):
            loop.call_later(_SLOW_RETRY_S, self._cancel_if_safe)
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
