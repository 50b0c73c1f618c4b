"""Evidence that the template can, or cannot, be forked.

There is no list of safe libraries. After each stage of loading we look at the process itself for
anything that a worker would miss, or would share with its siblings.
"""

import ctypes
import fcntl
import gc
import io
import os
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from stoker.system import is_cuda_initialised
from stoker.template.loading._origins import Origins
from stoker.worker import (
    close_hub_connection,
    find_unfrozen,
    open_descriptors,
    stop_progress_monitors,
)

# Long enough for a pool that was told to shut down, as transformers' loader is, to finish.
_THREAD_EXIT_WAIT_S = 0.3
# jemalloc (in pyarrow) carries on without its background thread.
_DISPENSABLE_THREADS = ("native jemalloc_bg_thd",)
_CLOSE_IT = "close it before the load ends, or open it on first use"


class Taint(NamedTuple):
    what: str
    cause: str = "unsafe_to_fork"
    is_exclusive: bool = False
    origin: str | None = None
    cure: str = "do that on first use, in predict_fn"

    def __str__(self) -> str:
        return f"{self.what}{f', from {self.origin}' if self.origin else ''}; {self.cure}"


class ForkInspector:
    """Compares the process with how it was before any user code ran."""

    def __init__(self, model_dir: str) -> None:
        self._origins = Origins(model_dir)
        _stop_what_restarts_itself(())
        self._threads = set(_threads())
        self._fds = set(open_descriptors())
        self._shared_memory = _shared_memory()

    def watch(self, load: Callable[[], None]) -> None:
        with self._origins.noting(), _serial_tokenizers():
            load()

    def find_taint(self) -> Taint | None:
        if is_cuda_initialised() or _would_torch_refuse_a_fork():
            what, origin = "initialised CUDA, which does not survive a fork", self._origins.of_cuda
            return Taint(what, "cuda_initialised", origin=origin, cure="use the GPU only later")
        if children := psutil.Process().children():
            origin = self._origins.of_process(children[0].pid)
            return Taint(f"started a child process (pid {children[0].pid})", origin=origin)
        _stop_what_restarts_itself(self._threads)
        return self._shared_descriptor() or self._missed_thread() or self._shared_object()

    def files_being_read(self) -> list[int]:
        """Descriptors whose position each worker needs for itself."""
        return [
            fd
            for fd, status in open_descriptors().items()
            if fd not in self._fds and stat.S_ISREG(status.st_mode) and _access(fd) == os.O_RDONLY
        ]

    def _shared_descriptor(self) -> Taint | None:
        for fd, status in open_descriptors().items():
            if fd in self._fds:
                continue
            mode = status.st_mode
            with suppress(OSError):
                name = Path(f"/proc/self/fd/{fd}").readlink()
                if "\nlock:" in Path(f"/proc/self/fdinfo/{fd}").read_text():
                    return Taint(f"took a lock on {name}", is_exclusive=True)
                if stat.S_ISREG(mode) and _access(fd) == os.O_RDWR:
                    return Taint(f"left {name} open for reading and writing", cure=_CLOSE_IT)
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISCHR(mode)):
                what = f"left a {'socket' if stat.S_ISSOCK(mode) else 'pipe or poller'} open"
                return Taint(what, origin=self._origins.of_descriptor(fd), cure=_CLOSE_IT)
        return None

    def _shared_object(self) -> Taint | None:
        if is_any_new := bool(_shared_memory() - self._shared_memory):
            gc.collect()
        for _, path in _shared_memory() - self._shared_memory if is_any_new else ():
            # A worker that was killed while it held such a lock would block every later one.
            if path.startswith("/dev/shm/sem."):
                origin = self._origins.of_lock()
                return Taint("made a lock that every worker would share", origin=origin)
            return Taint(f"made writable memory that every worker would share ({path})")
        compressors = [name for name in ("gzip", "bz2", "lzma") if name in sys.modules]
        for file in find_unfrozen(io.IOBase):
            if type(file).__module__ in compressors:
                with suppress(ValueError):  # It is closed.
                    if not file.closed and file.writable():
                        return Taint("left a compressed file open for writing", cure=_CLOSE_IT)
        return None

    def _missed_thread(self) -> Taint | None:
        give_up_at = time.monotonic() + _THREAD_EXIT_WAIT_S
        while names := {
            thread_id: name
            for thread_id, name in _threads().items()
            if thread_id not in self._threads and name not in _DISPENSABLE_THREADS
        }:
            if time.monotonic() > give_up_at:
                what = f"left threads running ({', '.join(sorted(set(names.values())))})"
                return Taint(what, origin=self._origins.of_thread(next(iter(names))))
            time.sleep(0.005)
        return None


def _stop_what_restarts_itself(known_threads: Collection[int | None]) -> None:
    """Stop helpers that their libraries bring back on demand, so that they count for nothing."""
    stop_progress_monitors()
    _localise_progress_lock()
    close_hub_connection()
    if Path("/proc/self/task").exists() and _threads().keys() <= {*known_threads}:
        return  # No pool has started, and the rest costs a good part of a small model's load.
    # A forked child waits for ever on the parent's OpenMP pool unless it was stopped first.
    for library in _loaded_libraries("libgomp", "libomp", "libiomp"):
        with suppress(OSError, AttributeError):
            ctypes.CDLL(library).omp_pause_resource_all(1)
    _ask_a_fork(bool)  # Pools that are built for forking, as OpenBLAS's is, stop when they see one.


@contextmanager
def _serial_tokenizers() -> Iterator[None]:
    """Their pool of threads can be neither stopped nor forked, so leave it to a worker."""
    name, off = "TOKENIZERS_PARALLELISM", "Off"  # Spelled so, it is not the handler's choice.
    chosen = os.environ.get(name)
    os.environ[name] = off
    yield
    if os.environ.get(name) == off:
        del os.environ[name]
        os.environ.update({} if chosen is None else {name: chosen})


def _would_torch_refuse_a_fork() -> bool:
    """Some questions, such as get_arch_list(), make it do so without initialising the driver."""
    return bool(torch.version.cuda) and _ask_a_fork(getattr(torch.cuda, "_is_in_bad_fork", bool))


def _ask_a_fork(question: Callable[[], bool]) -> bool:
    if not (pid := fork()):
        os._exit(question())
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
    except ChildProcessError:  # The handler has asked the kernel to reap children.
        return False


def _localise_progress_lock() -> None:
    """tqdm's lock is shared between processes. Give it one that is only for threads."""
    if module := sys.modules.get("tqdm.std"):
        with suppress(AttributeError):
            module.TqdmDefaultWriteLock.mp_lock = None
            kinds = [module.tqdm]
            for kind in kinds:
                kinds += kind.__subclasses__()
                if "_lock" in vars(kind):
                    kind.set_lock(module.TqdmDefaultWriteLock())


def fork() -> int:
    with warnings.catch_warnings():
        # Python 3.12 warns of any other thread. Those that we leave running do no harm.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _loaded_libraries(*prefixes: str) -> set[str]:
    paths = {path for _, path in _mappings("r-xp")} or {"libgomp.so.1"}
    return {path for path in paths if path.rpartition("/")[2].startswith(prefixes)}


def _shared_memory() -> set[tuple[str, str]]:
    return {
        (addresses, path)
        for addresses, path in _mappings("rw-s")
        if path.startswith(("/dev/shm/", "/dev/zero"))
    }


def _mappings(access: str) -> list[tuple[str, str]]:
    """The addresses and path of each file that is mapped so."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").split("\n")
    except OSError:
        return []
    rows = (line.split(maxsplit=5) for line in lines if access in line and "/" in line)
    return [(row[0], row[-1]) for row in rows if row[1] == access]


def _threads() -> dict[int | None, str]:
    names: dict[int | None, str] = {}
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            names[int(task.name)] = "native " + (task / "comm").read_text().strip()
    return names | {thread.native_id: thread.name for thread in threading.enumerate()}


def _access(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
