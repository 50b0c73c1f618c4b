"""Which line or library made a thread, socket, process or lock that keeps a load from a fork."""

import multiprocessing.process
import multiprocessing.synchronize
import selectors
import socket
import subprocess
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from stoker.template.loading._patches import Patches

_MAKERS = (
    (threading.Thread, "start"),
    (socket.socket, "__init__"),
    (selectors.DefaultSelector, "__init__"),
    (subprocess.Popen, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
    (multiprocessing.synchronize.SemLock, "__init__"),
)
_STACK_BYTES = 64 * 1024  # More than a waiting thread uses.


class Origins:
    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self._lines: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self.of_cuda: str | None = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        patches = Patches(self._model_dir)

        def note(owner: type, name: str) -> None:
            original = getattr(owner, name)

            def noted(made: Any, *args: Any, **kwargs: Any) -> Any:
                with suppress(Exception):  # A subclass may be unhashable, or not yet hashable.
                    self._lines[made] = patches.where()
                return original(made, *args, **kwargs)

            patches.replace(owner, name, noted)

        def start_cuda() -> None:
            self.of_cuda = patches.where()
            initialise()

        initialise: Any = getattr(torch._C, "_cuda_init", None)
        patches.replace(torch._C, "_cuda_init", start_cuda)
        for maker in _MAKERS:
            note(*maker)
        try:
            yield
        finally:
            patches.end()

    def of_thread(self, thread_id: int | None) -> str | None:
        return self._find(lambda each: each.native_id == thread_id) or _library_of(thread_id)

    def of_descriptor(self, fd: int) -> str | None:
        return self._find(lambda each: each.fileno() == fd)

    def of_process(self, pid: int) -> str | None:
        return self._find(lambda each: each.pid == pid)

    def of_lock(self) -> str | None:
        return self._find(lambda each: isinstance(each, multiprocessing.synchronize.SemLock))

    def _find(self, is_wanted: Callable[[Any], bool]) -> str | None:
        for made, line in list(self._lines.items()):
            with suppress(AttributeError, ValueError):  # It is of another kind, or closed.
                if is_wanted(made):
                    return line
        return None


def _library_of(thread_id: int | None) -> str | None:
    """The innermost installed library on a waiting native thread's stack."""
    with suppress(OSError, ValueError, IndexError, StopIteration):
        pointer = int(Path(f"/proc/self/task/{thread_id}/syscall").read_text().split()[-2], 16)
        rows = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
        spans = [(range(*(int(end, 16) for end in row[0].split("-"))), row) for row in rows]
        code = [(span, row[-1]) for span, row in spans if "x" in row[1] and "-packages/" in row[-1]]
        stack_end = next(span.stop for span, _ in spans if pointer in span)
        with Path("/proc/self/mem").open("rb", buffering=0) as memory:
            memory.seek(pointer)
            words = array("Q", memory.read(min(_STACK_BYTES, stack_end - pointer)))
        path = next(path for word in words for span, path in code if word in span)
        return path.rpartition("-packages/")[2].partition("/")[0]
    return None
