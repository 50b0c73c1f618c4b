"""torch's grad, inference and autocast modes, which belong to the thread and not to a request."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.utils._contextlib import _DecoratorContextManager

_DEVICE_TYPES = ("cpu", "cuda")


class Modes:
    """The modes as they are when this is made."""

    __slots__ = ("_autocast", "_grad", "is_inference")

    def __init__(self) -> None:
        self.read()

    def read(self) -> None:
        self._grad = torch.is_grad_enabled()
        self.is_inference = torch.is_inference_mode_enabled()
        self._autocast = [
            (torch.is_autocast_enabled(name), torch.get_autocast_dtype(name))
            for name in _DEVICE_TYPES
        ]

    def restore(self) -> None:
        """All but inference mode, which only a `with` block can set."""
        torch.set_grad_enabled(self._grad)
        for name, (is_enabled, dtype) in zip(_DEVICE_TYPES, self._autocast, strict=True):
            torch.set_autocast_enabled(name, is_enabled)
            torch.set_autocast_dtype(name, dtype)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Put them in force for a while, and keep what they have become for the next turn.

        So a `with torch.no_grad():` around a `yield` or an `await` reaches no other request.
        """
        others = Modes()
        try:
            with torch.inference_mode(self.is_inference):
                self.restore()
                try:
                    yield
                finally:
                    self.read()
        finally:
            others.restore()
            if any(is_enabled for is_enabled, _ in self._autocast):
                torch.clear_autocast_cache()  # It holds weights in this turn's type.

    def restore_after_interruption(self) -> None:
        """A `with` block undoes itself, but not if the exception lands as it is being entered."""
        self.restore()
        if not any(is_enabled for is_enabled, _ in self._autocast):
            while torch.autocast_decrement_nesting() > 0:
                pass
            if torch.autocast_increment_nesting() > 0:
                torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


def let_modes_decorate_async_functions() -> None:
    """By itself, `@torch.no_grad()` on an `async def` covers only the making of the coroutine."""
    for kind in (_DecoratorContextManager, torch.autocast):  # The first is all grad modes' base.
        kind.__call__ = _for_async_too(kind.__call__)  # type: ignore[method-assign]


def _for_async_too(decorate: Callable[..., Any]) -> Callable[..., Any]:
    def call(mode: Any, function: Any) -> Any:
        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(mode):
                return await function(*args, **kwargs)

        async def generator(*args: Any, **kwargs: Any) -> Any:
            async with aclosing(function(*args, **kwargs)) as items:
                while True:
                    with copy.copy(mode):
                        if (item := await anext(items, items)) is items:
                            return
                    yield item

        if inspect.iscoroutinefunction(function):
            return wraps(function)(coroutine)
        if inspect.isasyncgenfunction(function):
            return wraps(function)(generator)
        return decorate(mode, function)

    return call
