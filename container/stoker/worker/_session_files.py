"""A session as a file. The model's modules and weights are only named in it."""

import errno
import io
import os
import pickle
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
import torch

from stoker.worker._failures import causes_of, describe

# Bounds on the search for modules, which each new worker makes. One that is missed is copied.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_DEPTH = 2000, 500, 8
_PLAIN = (str, bytes, int, float, type(None), type, torch.Tensor)


class SessionFiles:
    def __init__(self) -> None:
        # Not buffers, which a module may replace as it runs.
        self._parts = WeakValueDictionary[str, Any]()

    def note_model(self, root: object, model_dir: str) -> None:
        """Call before any request, while a name means the same module in every worker."""
        seen, waiting = {id(root)}, deque([("", root, 0)])
        while waiting:
            name, value, depth = waiting.popleft()
            if issubclass(type(value), torch.nn.Module):
                module = cast(torch.nn.Module, value)
                with suppress(Exception):
                    self._parts.update(module.named_modules(prefix=name))
                    self._parts.update(module.named_parameters(name))
            elif depth < _MOST_DEPTH and len(seen) < _MOST_OBJECTS:
                with suppress(Exception):  # The search must never cost a start.
                    for key, member in _members(value, model_dir):
                        if id(member) not in seen and not issubclass(type(member), _PLAIN):
                            seen.add(id(member))
                            waiting.append((f"{name}/{key}", member, depth + 1))

    def write(self, data: dict[Any, Any], path: Path, room_bytes: int) -> int:
        """Gives the file's size. An error names the member that cannot be written."""
        try:
            with _LimitedFile(path, room_bytes) as file:
                self._save(data, file)
                return file.tell()
        except Exception as error:
            if not any(isinstance(each, OSError) for each in causes_of(error)):
                for key, value in data.items():
                    self._refuse_if_unwritable(key, value)
            raise

    def read(self, path: Path) -> dict[Any, Any]:
        parts = self._parts

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if (module, name) == (__name__, _part_of_the_model.__name__):
                    return parts.__getitem__
                return super().find_class(module, name)

        module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
        # Tensors made in inference mode could never be changed outside it.
        with path.open("rb") as file, torch.inference_mode(False):
            # Unpickling runs code, and after a cleaner of /tmp anybody could make the folder anew.
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise PermissionError("the file belongs to another user")
            data: dict[Any, Any] = torch.load(file, pickle_module=module, weights_only=False)
        return data

    def _save(self, value: Any, file: Any) -> None:
        parts = {id(part): (name, part) for name, part in self._parts.items()}

        class Pickler(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if id(value) in parts:
                    return _part_of_the_model, parts[id(value)][:1]
                if type(value) is np.ndarray and _is_a_view(value):
                    offset = value.ctypes.data - value.base.ctypes.data  # type: ignore[union-attr]
                    return np.ndarray, (value.shape, value.dtype, value.base, offset, value.strides)
                if isinstance(value, torch.jit.ScriptModule):  # Which refuses to be pickled.
                    return _read_script_module, (value.save_to_buffer(),)
                return NotImplemented

        module = SimpleNamespace(__name__="pickle", Pickler=Pickler)
        torch.save(value, file, module, pickle.HIGHEST_PROTOCOL)

    def _refuse_if_unwritable(self, key: Any, value: Any) -> None:
        try:
            with Path(os.devnull).open("wb") as nowhere:
                self._save(value, nowhere)
        except Exception as error:
            message = f"context.session[{key!r}] cannot be written: {describe(error)}"
            raise pickle.PicklingError(message) from None


class _LimitedFile(io.BufferedWriter):
    def __init__(self, path: Path, room_bytes: int) -> None:
        super().__init__(
            io.FileIO(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600))
        )
        self._room_bytes = room_bytes

    def write(self, data: Any) -> int:
        self._room_bytes -= len(data)
        if self._room_bytes < 0:
            raise OSError(errno.EDQUOT, "max_sessions_mb has been reached")
        return super().write(data)


def _members(value: Any, model_dir: str) -> Iterator[tuple[str | int, Any]]:
    """It reads no attribute that a lazy module or a proxy would wake up for."""
    kind = type(value)
    members: dict[Any, Any] = {}
    if kind is MethodType:
        members = {"self": value.__self__, "function": value.__func__}
    elif kind is FunctionType or issubclass(kind, ModuleType):
        variables = value.__globals__ if kind is FunctionType else vars(value)
        is_the_users = str(variables.get("__file__")).startswith(f"{model_dir}/")
        members = {"globals": variables} if is_the_users else {"in": vars(value).get("__wrapped__")}
    elif issubclass(kind, dict):
        members = value
    elif issubclass(kind, list | tuple):
        members = dict(enumerate(value[:_MOST_ITEMS]))
    elif kind.__dictoffset__:
        members = object.__getattribute__(value, "__dict__")
    for key, member in dict.items(members) if len(members) <= _MOST_ITEMS else ():
        if type(key) in (str, int) and not str(key).startswith("__"):
            yield key, member


def _is_a_view(array: "np.ndarray[Any, Any]") -> bool:
    """Pickled as it is, it would no longer change with the array that it is part of."""
    base = array.base
    return type(base) is np.ndarray and base.flags.c_contiguous and not base.dtype.hasobject


def _part_of_the_model(name: str) -> Any:
    raise pickle.UnpicklingError(
        "A session's file refers to parts of the model, so only a worker of that model can read it."
    )


def _read_script_module(data: bytes) -> Any:
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        return torch.jit.load(io.BytesIO(data))  # type: ignore[no-untyped-call]
