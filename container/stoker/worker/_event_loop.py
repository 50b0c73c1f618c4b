"""The loop that an async handler's tasks run on, each with torch's modes of its own."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from stoker.ipc import SharedState
from stoker.worker._helpers import POOL_THREAD_PREFIX
from stoker.worker._modes import Modes
from stoker_handler._for_server import current_call, for_a_side_task
from stoker_handler._for_workers import event_loop

# A task that never ends, such as an engine's, cannot be told from one that is still at its work.
_LAST_TASKS_S, _LAST_CLEANUP_S = 1.0, 0.5


def prepare_loop(shared: SharedState, model_dir: str) -> asyncio.AbstractEventLoop:
    def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if options.get("context") is None:
            options["context"] = for_a_side_task()
        return asyncio.Task(_InTurns(coroutine, shared), loop=loop, **options)

    def make_future() -> asyncio.Future[Any]:
        """The handler's own may be shared, and a task that awaits a plain one is not cancelled."""
        is_own = sys._getframe(1).f_code.co_filename.startswith(f"{model_dir}/")
        return (asyncio.Future if is_own else _Future)(loop=loop)

    loop = event_loop()
    loop.set_task_factory(make_task)
    loop.set_default_executor(_Threads(thread_name_prefix=POOL_THREAD_PREFIX))
    loop.create_future = make_future  # type: ignore[method-assign]
    return loop


def run_until_readable(loop: asyncio.AbstractEventLoop, fd: int) -> None:
    """So that the handler's own tasks go on between requests."""
    loop.add_reader(fd, loop.stop)
    try:
        loop.run_forever()
    finally:
        loop.remove_reader(fd)


def end_tasks(loop: asyncio.AbstractEventLoop) -> None:
    for limit_s in (_LAST_TASKS_S, _LAST_CLEANUP_S):
        if tasks := asyncio.all_tasks(loop):
            with suppress(BaseException):
                loop.run_until_complete(asyncio.wait(tasks, timeout=limit_s))
        for task in tasks:
            task.cancel()


class _Future(asyncio.Future[Any]):
    """A task that serves many requests must not die of answering one that was cancelled."""

    def set_result(self, result: Any) -> None:
        if not self.cancelled():
            super().set_result(result)

    def set_exception(self, exception: Any) -> None:
        if not self.cancelled():
            super().set_exception(exception)


class _InTurns(Coroutine[Any, Any, Any]):
    """It begins with the modes of whoever made it."""

    def __init__(self, coroutine: Any, shared: SharedState) -> None:
        self._coroutine, self._shared = coroutine, shared
        self._modes = Modes()
        self._slot = call.requests[0].slot if (call := current_call()) else -1

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def _step(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._shared.note_turn(self._slot)
        try:
            with self._modes.turn():
                return function(*arguments)
        finally:
            self._shared.note_turn(-1)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        raise TypeError("Await the task.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # Libraries such as anyio look at its frame.


class _Threads(ThreadPoolExecutor):
    """`asyncio.to_thread` runs a function in the modes of the task that awaits it."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(Modes().turn()(function), *args, **kwargs)
