"""The loaders that would read a file straight to the GPU, out of sight of torch's Python calls."""

import zipfile
from collections import Counter
from typing import Any, Self

import safetensors.torch
import torch

from stoker.system import Cgroup
from stoker.template.loading.deferral._attempt import Attempt
from stoker.template.loading.deferral._layout import Layout
from stoker.template.loading.deferral._storages import Storages
from stoker.template.loading.deferral._tensor_calls import GPU, TensorCalls

_BEFORE_TORCHS_OWN = 1
_LOAD_THEN_MOVE = "save it without freezing, with every tensor a parameter or buffer"


class FileLoaders:
    def __init__(self, attempt: Attempt, storages: Storages, calls: TensorCalls) -> None:
        self._attempt = attempt
        self._storages = storages
        self._calls = calls
        self._jit_load: Any = torch.jit.load
        self._safe_open: Any = safetensors.safe_open

    def install(self) -> None:
        torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, self._restore)
        self._attempt.replace(torch.jit, "load", self._load_script)
        for owner in (safetensors, safetensors.torch):
            self._attempt.replace(owner, "safe_open", self._open_safetensors)

    def _restore(self, storage: Any, location: str) -> Any:
        """torch.load asks this where each storage belongs."""
        if self._attempt.is_active and self._calls.is_gpu(location):
            return self._storages.copy_of(storage)
        return None

    def _load_script(self, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self._calls.is_gpu(map_location):
            return self._jit_load(f, map_location, *args, **kwargs)
        saved_storages = self._count_storages(f)
        module = self._jit_load(f, "cpu", *args, **kwargs)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            tensors = [*module.parameters(), *module.buffers()]
            keys = [tensor.untyped_storage()._cdata for tensor in tensors]
            storages = {
                key: tensor.untyped_storage() for key, tensor in zip(keys, tensors, strict=True)
            }
            # Any other tensor in the file would have gone to the GPU too.
            if len(storages) != saved_storages or any(
                torch._C._storage_Use_Count(key) != count + 1
                for key, count in Counter(keys).items()
            ):
                self._attempt.give_up("loads TorchScript that has constants", _LOAD_THEN_MOVE)
            moved = {key: self._storages.copy_of(each) for key, each in storages.items()}
            for key, tensor in zip(keys, tensors, strict=True):
                tensor.data = Layout.of(tensor).view(moved[key])
        return module

    def _count_storages(self, file: Any) -> int:
        position = file.tell() if hasattr(file, "tell") else None
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            code = b"".join(archive.read(each) for each in members if each.filename.endswith(".py"))
        if position is not None:
            file.seek(position)
        if b"def __setstate__" in code:
            self._attempt.give_up("loads TorchScript that runs code", "remove its __setstate__")
        if sum(each.file_size for each in members) > Cgroup().free_bytes() / 2:
            self._attempt.give_up("loads TorchScript that is too large for the host", "add memory")
        folders = [each.filename.split("/")[1:-1] for each in members]
        return folders.count(["data"]) + folders.count(["constants"])

    def _open_safetensors(
        self, filename: Any, framework: str, device: Any = "cpu", **options: Any
    ) -> Any:
        if framework in ("pt", "torch", "pytorch") and self._calls.is_gpu(device):
            return _MovesToGpu(self._safe_open(filename, framework, "cpu", **options))
        return self._safe_open(filename, framework, device, **options)


class _MovesToGpu:
    """An open safetensors file, or a slice of one of its tensors."""

    def __init__(self, on_cpu: Any) -> None:
        self._on_cpu = on_cpu

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_cpu, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._on_cpu.__exit__(*exception)

    def __getitem__(self, index: Any) -> Any:
        return self._on_cpu[index].to(GPU)

    def get_slice(self, name: str) -> "_MovesToGpu":
        return _MovesToGpu(self._on_cpu.get_slice(name))

    def get_tensor(self, name: str) -> Any:
        return self._on_cpu.get_tensor(name).to(GPU)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._on_cpu.offset_keys()}
