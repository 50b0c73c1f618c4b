"""One attempt at a deferred load: whether it is still good, and if not, which line ended it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn

MOVE_IT = "do that in predict_fn, on first use"
PRELOAD = "read the weights in preload_fn, which still runs only once"
WARM_UP = "to warm the model up, put a sample in warmup/, and do other work on the CPU"
_LOADERS = ("transformers", "accelerate", "diffusers", "safetensors")
_OWN_PACKAGES = ("torch", "stoker", "stoker_handler", "threading", "contextlib", "functools")


class CannotDefer(BaseException):
    """Not an Exception, so that few libraries swallow it. The attempt remembers it anyway."""


class Attempt:
    def __init__(self, model_dir: str) -> None:
        self._model_dir = f"{model_dir}/"
        self._pid: int | None = os.getpid()
        self.cleanups = ExitStack()
        self.failure: str | None = None
        self.has_used_gpu = False  # An ordinary load would have initialised CUDA by now.

    @property
    def is_active(self) -> bool:
        """Not in a fork, which has CUDA to itself."""
        return self._pid == os.getpid()

    def end(self) -> None:
        self._pid = None
        self.cleanups.close()

    def fail(self, what: str, remedy: str, where: str) -> None:
        self.failure = self.failure or f"{where} {what}; {remedy}"

    def give_up(self, what: str, remedy: str = MOVE_IT, where: str | None = None) -> NoReturn:
        self.fail(what, remedy, where or self.where())
        raise CannotDefer(self.failure)

    def check(self) -> None:
        if self.failure:
            raise CannotDefer(self.failure)

    def where(self, frames: Iterator[tuple[FrameType, int]] | None = None) -> str:
        """The innermost line of the model's own code, or else of a library. Innermost first."""
        library = None
        for frame, line in frames or walk_stack(sys._getframe(1)):
            path = frame.f_code.co_filename
            if path.startswith(self._model_dir):
                return f"{path.removeprefix(self._model_dir)}:{line}"
            if not library and not _is_own(frame):
                library = f"{path.rpartition('site-packages/')[2]}:{line}"
        return library or "the built-in loader"

    def replace(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        """Until the end. Code that has kept the replacement then gets the original's behaviour."""
        if (original := getattr(owner, name, None)) is None:
            return

        @wraps(original, updated=())
        def either(*args: Any, **kwargs: Any) -> Any:
            return (function if self.is_active else original)(*args, **kwargs)

        declared = vars(owner).get(name, original)  # Unlike `original`, it is not yet bound.
        setattr(owner, name, staticmethod(either) if type(declared) is staticmethod else either)

        @self.cleanups.callback
        def restore() -> None:
            if getattr(owner, name) is either:  # Or the handler has put its own there since.
                setattr(owner, name, declared)


def calling_module() -> str:
    """The module that has called into torch."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)) if not _is_own(frame))
    return next((str(frame.f_globals.get("__name__")) for frame in frames), "")


def is_called_by_a_loader() -> bool:
    """These use addresses only to find tied weights, and free memory only to plan the load."""
    return calling_module().partition(".")[0] in _LOADERS


def is_called_by_the_compiler() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe(1)))
    return "torch._dynamo.eval_frame" in modules


def _is_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OWN_PACKAGES
