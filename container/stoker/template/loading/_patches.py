"""Replacing functions while a model loads, and telling which of its lines has called one."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from traceback import walk_stack
from types import FrameType
from typing import Any

_OWN_PACKAGES = ("torch", "stoker", "stoker_handler", *sys.stdlib_module_names)


class Patches:
    def __init__(self, model_dir: str) -> None:
        self._model_dir = f"{model_dir}/"
        self._pid: int | None = os.getpid()
        self.cleanups = ExitStack()

    @property
    def is_active(self) -> bool:
        """Not in a fork."""
        return self._pid == os.getpid()

    def end(self) -> None:
        self._pid = None
        self.cleanups.close()

    def where(self, frames: Iterator[tuple[FrameType, int]] | None = None) -> str:
        """The innermost line of the model's own code, or else of a library. Innermost first."""
        library = None
        for frame, line in frames or walk_stack(sys._getframe(1)):
            path = frame.f_code.co_filename
            if path.startswith(self._model_dir):
                return f"{path.removeprefix(self._model_dir)}:{line}"
            if not library and not is_own(frame):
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

    def replace_method(self, kind: type, name: str, function: Callable[..., Any]) -> None:
        """Of a native class, which can be changed only through the dict behind its __dict__."""
        (methods,) = gc.get_referents(vars(kind))

        def use(method: Any) -> None:
            methods[name] = method
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

        self.cleanups.callback(use, methods[name])
        use(function)


def is_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OWN_PACKAGES
