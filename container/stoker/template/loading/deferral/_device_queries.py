"""Answering a load's questions about the GPU, in a process that must never initialise CUDA."""

import os
import sys
from functools import cached_property
from typing import Any

import msgspec
import torch

from stoker.common import MB
from stoker.template.loading._fork_safety import fork
from stoker.template.loading.deferral._attempt import Attempt, calling_module, is_called_by_a_loader
from stoker.template.loading.deferral._storages import Storages
from stoker.template.loading.deferral._tensor_calls import TensorCalls

_PROPERTIES = ("name", "major", "minor", "total_memory", "multi_processor_count", "is_integrated")
_CONTEXT_BYTES = 512 * MB
# Past this share of the memory, device_map="auto" might have left some weights on the CPU.
_SURELY_FITS = 0.8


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
        replace(cuda, "get_arch_list", lambda: list(self._facts["arch_list"]))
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
        if self._planned_at:
            room_bytes = self._facts["total_memory"] / copies - _CONTEXT_BYTES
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
        return _Properties(self._attempt, self._facts)

    def _free_and_total(self, device: Any = None) -> tuple[int, int]:
        self._allocator_figures(device)
        if "accelerate" in calling_module():
            self._planned_at = self._attempt.where()
        total_bytes = self._facts["total_memory"]
        return max(0, total_bytes - _CONTEXT_BYTES - self._storages.size_bytes), total_bytes

    def _allocator_figures(self, device: Any = None) -> dict[str, Any]:
        self._accept(device)
        if not is_called_by_a_loader():
            self._attempt.give_up("asks how much GPU memory is in use", "remove that line")
        return {}

    @cached_property
    def _facts(self) -> dict[str, Any]:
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
        if not cards or any(card != cards[0] for card in cards):
            self._attempt.give_up("asks about GPUs that differ or do not answer")
        return cards[0]


class _Properties:
    """Those that every worker's GPU has in common. Kept past the fork, it has the rest too."""

    def __init__(self, attempt: Attempt, facts: dict[str, Any]) -> None:
        self._attempt = attempt
        vars(self).update({name: facts[name] for name in _PROPERTIES})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._attempt.is_active:
            self._attempt.give_up(f"asks for the GPU's {name}")
        return getattr(torch.cuda.get_device_properties(0), name)

    def __repr__(self) -> str:
        return repr({name: getattr(self, name) for name in _PROPERTIES})


def _is_asked_from_outside_torch() -> bool:
    """A worker has initialised CUDA by the time that it loads. torch itself must know better."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] != "torch"


def _ask(index: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(index)
    facts = {name: getattr(properties, name) for name in _PROPERTIES}
    return facts | {"arch_list": torch.cuda.get_arch_list()}
