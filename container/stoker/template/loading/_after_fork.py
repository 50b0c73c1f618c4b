"""What a worker must set right after its fork, to be as if it had loaded the model itself."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from stoker.template.loading._load_files import LoadFiles
from stoker.template.loading._randomness import Randomness
from stoker.worker import FileWatch, Heap, flush_files

_NEVER = 2**30


class AfterFork:
    """Made in the template before user code runs, and claimed by each worker."""

    def __init__(
        self, threads: int, overrides_variable: bool = False, journal: str | None = None
    ) -> None:
        is_chosen = "OMP_NUM_THREADS" in os.environ and not overrides_variable
        self._threads = torch.get_num_threads() if is_chosen else threads
        # The first call starts a pool that torch itself remakes after a fork. Starting it now
        # keeps it from being blamed on the handler.
        torch.set_num_threads(self._threads)
        self._open_files: list[int] = []
        self.heap = Heap()
        self.randomness = Randomness()
        self.files = FileWatch(journal)
        # Some versions make a temporary folder on this import, which transformers does too. Made
        # during the load, it would keep nearly every model from being forked.
        with suppress(ImportError):
            importlib.import_module("torch.distributed.nn")
        self.files.unique.clear()
        self.files.made.clear()
        self.load_files = LoadFiles(self.files)
        self.find_stale = self.load_files.find_stale

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Give user code its share of the cores, then stop torch's pools and note its choice."""
        torch.set_num_threads(self._threads)
        # Large imports would set off many full collections, and one is to come anyway.
        usual = gc.get_threshold()
        gc.set_threshold(*usual[:2], _NEVER)
        with self.load_files.noting_tokens(), self.randomness.watching_torch():
            yield
        if gc.get_threshold()[2] == _NEVER:
            gc.set_threshold(*usual)
        self._threads = torch.get_num_threads()
        torch.set_num_threads(1)

    def settle(self, open_files: list[int]) -> None:
        """Call after collecting garbage."""
        self._open_files = open_files
        self.heap.freeze()
        flush_files(self.heap)  # Or every worker would write the same bytes again.

    def claim(self) -> None:
        torch.set_num_threads(self._threads)
        self.randomness.reseed()
        for fd in self._open_files:
            with suppress(OSError):
                _reopen(fd)


def _reopen(fd: int) -> None:
    """Stop sharing a file's position with every other worker."""
    own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
    os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, fd, inheritable=os.get_inheritable(fd))
    os.close(own)
