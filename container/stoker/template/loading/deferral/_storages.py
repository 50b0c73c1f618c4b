"""The host memory that stands in for the GPU's until a worker uploads it."""

import ctypes
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from stoker.common import MB
from stoker.system import Cgroup, is_in_memory
from stoker.template.loading.deferral._attempt import Attempt
from stoker.worker import find_unfrozen

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
SMALL_BYTES = MB // 4
_SPARE_DISK_BYTES = 512 * MB
_LARGE_BYTES = 64 * MB


@dataclass(eq=False)
class Block:
    """A piece of the GPU's memory."""

    size_bytes: int
    origin: str
    reference: Any  # A weak one to its stand-in, which also keeps the key from being reused.
    is_computed: bool = False  # A recorded call makes it.
    is_known: bool = True  # The stand-in has its present values.
    on_host: torch.UntypedStorage | None = None  # What is to be uploaded, and so must not change.
    on_gpu: torch.UntypedStorage | None = None


class Storages:
    """It is a storage that counts as being on the GPU, so every view of it does too."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._folder = tempfile.gettempdir()
        self._is_in_memory = is_in_memory(Path(self._folder))
        self._blocks: dict[int, Block] = {}
        self.peak_bytes = 0  # As of each large block, since adding them up takes time.

    def __bool__(self) -> bool:
        return bool(self._blocks)

    @property
    def size_bytes(self) -> int:
        self._forget_freed()
        return sum(block.size_bytes for block in list(self._blocks.values()))

    def holds(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and key_of(value) in self._blocks

    def block_of(self, tensor: torch.Tensor) -> Block:
        return self._blocks[key_of(tensor)]

    def keep(self, tensor: torch.Tensor) -> Block:
        """For a worker to upload as it is now, even if the load lets go of it."""
        block = self.block_of(tensor)
        if block.is_known:
            block.on_host = tensor.untyped_storage()
        return block

    def on_host(self, size_bytes: int, source: int | None = None) -> torch.UntypedStorage:
        """With the bytes at the address `source`, if there is one."""
        if size_bytes >= SMALL_BYTES:
            return self._map_a_file(size_bytes, source)
        storage = _in_memory(size_bytes)
        if source:
            ctypes.memmove(storage.data_ptr(), source, size_bytes)
        return storage

    def allocate(self, size_bytes: int, source: int | None = None) -> torch.UntypedStorage:
        storage = self.on_host(size_bytes, source)
        return self._hold(storage, self._attempt.where(), is_computed=False)

    def reserve(self, size_bytes: int, origin: str) -> torch.UntypedStorage:
        """For a recorded call's result. It is never touched, and so takes no memory."""
        return self._hold(_in_memory(size_bytes), origin, is_computed=True)

    def copy_of(self, source: torch.UntypedStorage) -> torch.UntypedStorage:
        return self.allocate(source.nbytes(), source.data_ptr())

    def hand_over(self) -> list[tuple[Block, list[torch.Tensor]]]:
        """Each block that is still in use, and its tensors. Gives up if one is out of reach."""
        self._forget_freed()
        found = find_unfrozen((torch.Tensor, torch.jit.RecursiveScriptModule)) if self else []
        for module in [each for each in found if not isinstance(each, torch.Tensor)]:
            found += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        groups: dict[int, dict[int, torch.Tensor]] = {key: {} for key in self._blocks}
        for tensor in filter(self.holds, found):  # It grows.
            tensor._fix_weakref()
            groups[key_of(tensor)][tensor._cdata] = tensor
            found += [] if tensor._base is None else [tensor._base]
        for key, group in groups.items():
            self._check_movable(key, list(group.values()))
        in_use = [list(group.values()) for group in groups.values() if group]
        handed = [(self.keep(tensors[0]), tensors) for tensors in in_use]
        self._blocks.clear()
        return handed

    def _hold(
        self, storage: torch.UntypedStorage, origin: str, *, is_computed: bool
    ) -> torch.UntypedStorage:
        self._attempt.has_used_gpu = True
        reference = StorageWeakRef(storage)  # type: ignore[no-untyped-call]
        block = Block(storage.nbytes(), origin, reference, is_computed, is_known=not is_computed)
        self._blocks[storage._cdata] = block
        if block.size_bytes >= _LARGE_BYTES:
            self.peak_bytes = max(self.peak_bytes, self.size_bytes)
        return storage

    def _forget_freed(self) -> None:
        for key, block in list(self._blocks.items()):
            if block.reference.expired():
                self._blocks.pop(key, None)

    def _check_movable(self, key: int, tensors: list[torch.Tensor]) -> None:
        origin = self._blocks[key].origin
        storage = tensors[0].untyped_storage() if tensors else self._blocks[key].on_host
        if storage is None or torch._C._storage_Use_Count(key) != len(tensors) + 1:
            what = "makes a GPU tensor that native code then holds"
            self._attempt.give_up(what, "keep it as a parameter or buffer", origin)
        for tensor in tensors:
            if type(tensor) not in PLAIN_TYPES or tensor.is_conj() or tensor.is_neg():
                self._attempt.give_up(f"makes a special {type(tensor).__name__}", where=origin)
            if tensor.grad_fn:
                what = "makes a GPU tensor that keeps an autograd graph"
                self._attempt.give_up(what, "load under torch.no_grad()", origin)

    def _map_a_file(self, size_bytes: int, source: int | None) -> torch.UntypedStorage:
        """The kernel can drop a file's pages, so they are never why a model does not fit."""
        what = f"needs more room for the weights than {self._folder} has"
        remedy = "set TMPDIR to a larger disk"
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder) as file:
                room_bytes = shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES
                if self._is_in_memory:  # Then take no more than half of it.
                    room_bytes = min(room_bytes, (Cgroup().free_bytes() - self.size_bytes) // 2)
                if size_bytes > room_bytes:
                    self._attempt.give_up(what, remedy)
                os.posix_fallocate(file.fileno(), 0, size_bytes)  # Or a full disk would be SIGBUS.
                if source:  # Writing is several times as quick as faulting each page in.
                    file.write((ctypes.c_char * size_bytes).from_address(source))
                    file.flush()
                storage: Any = torch.UntypedStorage.from_file(file.name, True, size_bytes)
        except OSError as error:
            self._attempt.give_up(f"cannot keep the weights in a file ({error})", remedy)
        return storage  # type: ignore[no-any-return]


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _in_memory(size_bytes: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size_bytes, device="cpu")  # type: ignore[no-untyped-call]


def key_of(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else 0
