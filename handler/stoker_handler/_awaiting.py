"""Awaiting a handler's `async def` functions from Stoker's own, which are plain.

A request's task runs the plain code in a greenlet, which hands each awaitable back to the task. So
one set of dialects serves both kinds of handler, and the handler sees an ordinary asyncio task.
"""

import asyncio
import contextvars
import inspect
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from types import AsyncGeneratorType, CoroutineType
from typing import Any, TypeVar

import greenlet

from stoker_handler._errors import Cancelled

_T = TypeVar("_T")
_MAY_HOLD_AWAITS = frozenset((CoroutineType, AsyncGeneratorType, tuple))


def is_async(function: Any) -> bool:
    """It looks through decorators and partials, and at the `__call__` of a class."""
    while isinstance(function, partial):
        function = function.func
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for candidate in (function, getattr(function, "__call__", None))  # noqa: B004
        for each in (candidate, inspect.unwrap(candidate))  # type: ignore[arg-type]
    )


def resolved(value: Any) -> Any:
    """What a function of the handler's has returned, with nothing left to await."""
    if type(value) not in _MAY_HOLD_AWAITS:
        return value
    if type(value) is CoroutineType:
        value = _wait(value)
    if type(value) is tuple and value and type(value[0]) is AsyncGeneratorType:
        return _Chunks(value[0]), *value[1:]  # A body and its type.
    return _Chunks(value) if type(value) is AsyncGeneratorType else value


def pause(seconds: float) -> bool:
    """Sleep without holding other requests up. False inside a coroutine, where that cannot be."""
    if isinstance(greenlet.getcurrent(), Bridge):
        _wait(asyncio.sleep(seconds))
    elif asyncio._get_running_loop():
        return False
    else:
        time.sleep(seconds)
    return True


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The process's one loop. The load may have asked asyncio for it, and put tasks on it."""
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        # Not uvloop's, in which Stoker cannot see that a task awaits a thread.
        if isinstance(loop := asyncio.get_event_loop(), asyncio.BaseEventLoop):
            return loop
    asyncio.set_event_loop(loop := asyncio.SelectorEventLoop())
    return loop


def in_one_task(function: Callable[[], _T]) -> _T:
    """So that a timeout, or a task group, around a `yield` lasts from one chunk to the next."""
    loop = event_loop()
    task = loop.create_task(Bridge().call(function), context=contextvars.copy_context())
    while True:
        try:
            return loop.run_until_complete(task)
        except Cancelled:
            if not task.cancel():
                raise


class Bridge(greenlet.greenlet):  # type: ignore[misc]
    awaited: Any = None

    async def call(self, function: Callable[[], _T]) -> _T:
        self.run, self.parent = function, greenlet.getcurrent()
        self.gr_context = self.parent.gr_context
        self.awaited = self.switch()
        while not self.dead:
            try:
                result = await self.awaited
            except BaseException as error:
                self.awaited = self.throw(type(error), error, error.__traceback__)
            else:
                self.awaited = self.switch(result)
        returned: _T = self.awaited
        return returned


def _wait(awaitable: Awaitable[_T]) -> _T:
    try:
        if isinstance(current := greenlet.getcurrent(), Bridge) and current.parent is not None:
            result: _T = current.parent.switch(awaitable)
            return result
        if asyncio._get_running_loop():
            raise TypeError("In an `async def`, read an async generator with `async for`.")
        loop = event_loop()
        if loop.is_running():  # On another thread.
            return asyncio.run_coroutine_threadsafe(_awaiting(awaitable), loop).result()
        task = loop.create_task(_awaiting(awaitable))
        try:
            return loop.run_until_complete(task)
        finally:
            task.cancel()  # If it was interrupted, it must not go on in the next request.
    except asyncio.CancelledError:
        raise Cancelled from None
    except ExceptionGroup as group:  # A TaskGroup's. Its first error says what happened.
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def _awaiting(awaitable: Awaitable[_T]) -> _T:
    return await awaitable


class _Chunks:
    """An async generator that plain code can read too, since an output_fn may be of either kind."""

    def __init__(self, generator: "AsyncGeneratorType[Any, Any]") -> None:
        self._generator = generator
        self.aclose = generator.aclose

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._generator

    def __anext__(self) -> Awaitable[Any]:
        return anext(self._generator)

    def __iter__(self) -> "_Chunks":
        return self

    def __next__(self) -> Any:
        try:
            return _wait(anext(self._generator))
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        _wait(self._generator.aclose())
