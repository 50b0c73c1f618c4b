"""The host memory that stands in for the GPU's until a worker uploads it."""

import fcntl
import os
import shutil
import tempfile
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from stoker.common import MB
from stoker.system import Cgroup
from stoker.template.loading.deferral._attempt import Attempt
from stoker.worker import find_unfrozen

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_LEAST_FILE_BYTES = MB // 4
_SPARE_DISK_BYTES = 512 * MB


class _Entry(NamedTuple):
    size_bytes: int
    origin: str
    reference: Any  # A weak one, which also keeps the key from being reused.


class Storages:
    """It is a storage that counts as being on the GPU, so every view of it does too."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._folder = tempfile.gettempdir()
        self._entries: dict[int, _Entry] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def size_bytes(self) -> int:
        self._forget_freed()
        return sum(entry.size_bytes for entry in list(self._entries.values()))

    def holds(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and _key(value) in self._entries

    def allocate(self, size_bytes: int) -> torch.UntypedStorage:
        self._attempt.has_used_gpu = True
        if size_bytes < _LEAST_FILE_BYTES:
            storage = torch.empty(size_bytes, dtype=torch.uint8, device="cpu").untyped_storage()
        else:
            storage = self._map_a_file(size_bytes)
        reference = StorageWeakRef(storage)  # type: ignore[no-untyped-call]
        self._entries[storage._cdata] = _Entry(size_bytes, self._attempt.where(), reference)
        return storage

    def copy_of(self, source: torch.UntypedStorage) -> torch.UntypedStorage:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            storage = self.allocate(source.nbytes())
            storage.copy_(source)
        return storage

    def find_tensors(self) -> list[list[torch.Tensor]]:
        """For each storage, every tensor over it. Gives up if one is out of Python's reach."""
        self._forget_freed()
        found = find_unfrozen(torch.Tensor)
        for module in find_unfrozen(torch.jit.RecursiveScriptModule):
            found += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        groups: dict[int, dict[int, torch.Tensor]] = {key: {} for key in self._entries}
        for tensor in filter(self.holds, found):  # It grows.
            tensor._fix_weakref()
            groups[_key(tensor)][tensor._cdata] = tensor
            found += [] if tensor._base is None else [tensor._base]
        for key, group in groups.items():
            self._check_movable(key, list(group.values()))
        return [list(group.values()) for group in groups.values()]

    def _forget_freed(self) -> None:
        for key, entry in list(self._entries.items()):
            if entry.reference.expired():
                self._entries.pop(key, None)

    def _check_movable(self, key: int, tensors: list[torch.Tensor]) -> None:
        origin = self._entries[key].origin
        storage = tensors[0].untyped_storage() if tensors else None
        if storage is None or torch._C._storage_Use_Count(key) != len(tensors) + 1:
            what = "makes a GPU tensor that native code then holds"
            self._attempt.give_up(what, "keep it as a parameter or buffer", origin)
        for tensor in tensors:
            if type(tensor) not in PLAIN_TYPES or tensor.is_conj() or tensor.is_neg():
                self._attempt.give_up(f"makes a special {type(tensor).__name__}", where=origin)
            if tensor.grad_fn:
                what = "makes a GPU tensor that keeps an autograd graph"
                self._attempt.give_up(what, "load under torch.no_grad()", origin)

    def _map_a_file(self, size_bytes: int) -> torch.UntypedStorage:
        """The kernel can drop a file's pages, so they are never why a model does not fit."""
        what = f"needs more room for the weights than {self._folder} has"
        remedy = "set TMPDIR to a larger disk"
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder) as file:
                room_bytes = shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES
                if _is_in_memory(file.fileno()):  # Then take no more than half of it.
                    room_bytes = min(room_bytes, (Cgroup().free_bytes() - self.size_bytes) // 2)
                if size_bytes > room_bytes:
                    self._attempt.give_up(what, remedy)
                os.posix_fallocate(file.fileno(), 0, size_bytes)  # Or a full disk would be SIGBUS.
                storage: Any = torch.UntypedStorage.from_file(file.name, True, size_bytes)
        except OSError as error:
            self._attempt.give_up(f"cannot keep the weights in a file ({error})", remedy)
        return storage  # type: ignore[no-any-return]


def view_of(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def _key(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else 0


def _is_in_memory(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_GET_SEALS)  # Only tmpfs knows of seals.
    except OSError:
        return False
    return True
