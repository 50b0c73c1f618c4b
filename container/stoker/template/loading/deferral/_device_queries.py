"""Answering a load's questions about the GPU, in a process that must never initialise CUDA."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

import msgspec
import torch

from stoker.common import MB
from stoker.template.loading._fork_safety import fork
from stoker.template.loading.deferral._attempt import Attempt, calling_module, is_called_by_a_loader
from stoker.template.loading.deferral._storages import Storages
from stoker.template.loading.deferral._tensor_calls import TensorCalls

_CONTEXT_BYTES = 512 * MB
# Past this share of the memory, device_map="auto" might have left some weights on the CPU.
_SURELY_FITS = 0.8
_SMALLEST_GPU_BYTES = 2048 * MB


class DeviceQueries:
    def __init__(
        self, attempt: Attempt, storages: Storages, calls: TensorCalls, gpus: tuple[str, ...]
    ) -> None:
        self._attempt = attempt
        self._storages = storages
        self._calls = calls
        self._gpus = gpus
        self._planned_at: str | None = None

    def install(self) -> None:
        replace, cuda, accelerator = self._attempt.replace, torch.cuda, torch.accelerator
        # Whatever is not answered here ends in this call.
        replace(torch._C, "_cuda_init", lambda: self._attempt.give_up("needs CUDA itself"))
        for name in ("init", "set_device", "synchronize"):
            replace(cuda, name, self._accept)
        for name in ("set_device_index", "synchronize"):
            replace(accelerator, name, self._accept)
        replace(cuda, "current_device", self._select)
        replace(accelerator, "current_device_index", self._select)
        for name in ("_exchange_device", "_maybe_exchange_device"):
            replace(cuda, name, lambda index: -1 if index < 0 else self._select(index))
        replace(cuda, "get_device_properties", self._properties)
        replace(cuda, "is_initialized", _is_asked_from_outside_torch)
        replace(cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: False)
        replace(cuda, "get_arch_list", lambda: list(self._fact("arch_list")))
        # It is empty until CUDA is initialised, which sets it anew.
        cuda.default_generators = _Generators(self._attempt)  # type: ignore[assignment]
        self._attempt.cleanups.callback(setattr, cuda, "default_generators", ())
        for owner in (cuda, cuda.memory):
            replace(owner, "mem_get_info", self._free_and_total)
            replace(owner, "reset_peak_memory_stats", self._accept)
            replace(owner, "reset_accumulated_memory_stats", self._accept)
            replace(owner, "memory_stats_as_nested_dict", self._allocator_figures)
        for newer in (accelerator, getattr(accelerator, "memory", None)):
            replace(newer, "get_memory_info", self._free_and_total)
            replace(newer, "memory_stats", self._allocator_figures)

    def check_fit(self, copies: int) -> None:
        """Call at the end, with how many workers share a GPU."""
        peak_bytes = max(self._storages.peak_bytes, self._storages.size_bytes)
        if peak_bytes > _SMALLEST_GPU_BYTES and any(
            peak_bytes > card["total_memory"] for card in self._cards
        ):
            # It would have run out of memory, and may be written to catch that.
            self._attempt.give_up(
                "asks for more memory than the GPU has", "load less", "the handler"
            )
        if self._planned_at:
            room_bytes = self._fact("total_memory") / copies - _CONTEXT_BYTES
            if self._storages.size_bytes > room_bytes * _SURELY_FITS:
                what = "fits the model to a GPU that it nearly fills"
                self._attempt.give_up(what, 'use device_map="cuda" if it fits', self._planned_at)

    def _accept(self, device: Any = None) -> None:
        self._calls.is_gpu(device)
        self._attempt.has_used_gpu = True

    def _select(self, device: Any = None) -> int:
        self._accept(device)
        return 0

    def _properties(self, device: Any = None) -> "_Properties":
        self._accept(device)
        return _Properties(self._fact)

    def _free_and_total(self, device: Any = None) -> tuple[int, int]:
        self._allocator_figures(device)
        if "accelerate" in calling_module():
            self._planned_at = self._attempt.where()
        total_bytes = self._fact("total_memory")
        return max(0, total_bytes - _CONTEXT_BYTES - self._storages.size_bytes), total_bytes

    def _allocator_figures(self, device: Any = None) -> dict[str, Any]:
        self._accept(device)
        if not is_called_by_a_loader():
            self._attempt.give_up("asks how much GPU memory is in use", "remove that line")
        return {}

    def _fact(self, name: str) -> Any:
        """One that holds for whichever GPU a worker gets."""
        if not self._attempt.is_active:  # The load has kept the properties.
            return getattr(torch.cuda.get_device_properties(0), name)
        if not self._cards:
            self._attempt.give_up("asks about GPUs that do not answer")
        if name not in self._cards[0]:
            raise AttributeError(name)
        first, *others = (card[name] for card in self._cards)
        if first is None or any(other != first for other in others):
            self._attempt.give_up(f"asks for the GPU's {name}, which only a worker can tell")
        return first

    @cached_property
    def _cards(self) -> list[dict[str, Any]]:
        """From a throwaway fork."""
        self._attempt.has_used_gpu = True
        readable, writable = os.pipe()
        if not (pid := fork()):
            try:
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus)
                torch.cuda._device_count_nvml = lambda: len(self._gpus)
                os.write(writable, msgspec.json.encode(list(map(_ask, range(len(self._gpus))))))
            finally:
                os._exit(0)
        os.close(writable)
        with os.fdopen(readable, "rb") as pipe:
            cards: list[dict[str, Any]] = msgspec.json.decode(pipe.read() or b"[]")
        os.waitpid(pid, 0)
        return cards


class _Properties:
    def __init__(self, fact: Callable[[str], Any]) -> None:
        self._fact = fact

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For isinstance.
        return torch._C._CudaDeviceProperties

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._fact(name)

    def __repr__(self) -> str:
        text = self._fact("__repr__")
        return str(text() if callable(text) else text)


class _Generators:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __getitem__(self, index: int = 0) -> NoReturn:
        self._attempt.give_up("needs the GPU's random number generator")

    __len__ = __getitem__


def _is_asked_from_outside_torch() -> bool:
    """A worker has initialised CUDA by the time that it loads. torch itself must know better."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] != "torch"


def _ask(index: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(index)
    facts: dict[str, Any] = {name: None for name in dir(properties) if not name.startswith("_")}
    for name in facts:
        with suppress(RuntimeError):  # Some are asked of the driver, which may not know them.
            facts[name] = value if type(value := getattr(properties, name)) in (int, str) else None
    return facts | {"arch_list": torch.cuda.get_arch_list(), "__repr__": repr(properties)}
