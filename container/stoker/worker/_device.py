"""The worker's device, through torch: opening it, probing it and reading its memory."""

import logging
import os
import warnings
from typing import Any

import torch

from stoker.system import driver_cuda_version
from stoker_handler._for_server import LoadError

_USE_THE_CPU = "To serve on the CPU instead, set STOKER_DEVICE=cpu."
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDABLE = "expandable_segments:True"


class Device:
    """Every GPU that the worker can see. On the CPU there are none, and so little to do."""

    def __init__(self, name: str) -> None:
        self.name, self._indices = name, range(0)
        self._refusals = 0
        try:
            if name == "cuda":
                torch.cuda.init()  # type: ignore[no-untyped-call]
                self._indices = range(torch.cuda.device_count())
            # Allocated once, so that a probe cannot fail merely because memory is full.
            names = [f"cuda:{index}" for index in self._indices] or [name]
            self._cells = [_first_allocation(each) for each in names]
            self.probe()
        except Exception as error:
            raise LoadError(_remedy(error)) from error
        self.remember_streams()

    def probe(self) -> None:
        """Wait for queued work and run a real op. A broken CUDA context fails every op."""
        self._synchronize()  # An exception in Python does not withdraw queued kernels.
        for cell in self._cells:
            if cell.fill_(2).mul_(3).item() != 6:
                raise RuntimeError(f"{cell.device} computed 2 * 3 wrongly")

    def load_libraries(self) -> None:
        """cuDNN is loaded on first use, which a standby can get out of the way.

        Not so cuBLAS, whose first use fixes CUBLAS_WORKSPACE_CONFIG before the handler can set it.
        """
        for index in self._indices if torch.backends.cudnn.enabled else ():
            image = torch.ones(1, 4, 8, 8, device=f"cuda:{index}")
            torch.conv2d(image, image)
        self.probe()

    def remember_streams(self) -> None:
        self._current = torch.cuda.current_device() if self._indices else 0
        self._streams = [torch.cuda.current_stream(index) for index in self._indices]

    def reset_streams(self) -> None:
        for stream in self._streams:
            torch.cuda.set_stream(stream)
        if self._indices:
            torch.cuda.set_device(self._current)

    def empty_cache(self) -> None:
        if self._indices:
            self._synchronize()  # torch may otherwise unmap memory under another GPU's kernels.
            torch.cuda.empty_cache()
            getattr(torch._C, "_host_emptyCache", lambda: None)()  # Pinned memory.

    def take_memory(self) -> tuple[int, int, int, int]:
        """Live bytes and their peak since the last call, then the same of reserved bytes."""
        live = peak = reserved = reserved_peak = self._refusals = 0
        for index, stats in enumerate(self._stats()):
            live += stats["allocated_bytes"]["all"]["current"]
            peak += stats["allocated_bytes"]["all"]["peak"]
            reserved += stats["reserved_bytes"]["all"]["current"]
            reserved_peak += stats["reserved_bytes"]["all"]["peak"]
            self._refusals += stats["num_ooms"]
            torch.cuda.reset_peak_memory_stats(index)
        return live, peak, reserved, reserved_peak

    def has_run_out(self) -> bool:
        """Whether the allocator has refused anything since memory was last taken."""
        return bool(sum(each["num_ooms"] for each in self._stats()) > self._refusals)

    def free_and_total_bytes(self) -> tuple[int, int]:
        pairs = [torch.cuda.mem_get_info(index) for index in self._indices]
        return sum(free for free, _ in pairs), sum(total for _, total in pairs)

    def allocator_figures(self) -> dict[str, int]:
        if not (stats := self._stats()):
            return {}
        sizes = {
            name: sum(each[key]["all"][which] for each in stats)
            for name, key, which in (
                ("live_bytes", "allocated_bytes", "current"),
                ("peak_bytes", "allocated_bytes", "peak"),
                ("reserved_bytes", "reserved_bytes", "current"),
                ("inactive_split_bytes", "inactive_split_bytes", "current"),
            )
        }
        return sizes | {
            key: sum(each[key] for each in stats) for key in ("num_alloc_retries", "num_ooms")
        }

    def _synchronize(self) -> None:
        for index in self._indices:
            torch.cuda.synchronize(index)

    def _stats(self) -> list[dict[str, Any]]:
        # memory_allocated() and its kin each flatten and sort this whole table.
        return [torch.cuda.memory_stats_as_nested_dict(index) for index in self._indices]


def require_cuda_build() -> None:
    if torch.version.cuda is None:
        raise LoadError(
            f"A GPU is present, but torch {torch.__version__} is a CPU build. "
            f"Install a CUDA build of torch. {_USE_THE_CPU}"
        )


def _first_allocation(device: str) -> torch.Tensor:
    """Expandable segments need virtual memory calls, which some drivers and virtual GPUs lack."""
    try:
        return torch.zeros(1, device=device)
    except RuntimeError as error:
        names = [name for name in _ALLOCATOR_VARIABLES if _EXPANDABLE in os.environ.get(name, "")]
        if not names or "not supported" not in str(error):
            raise
    settings = os.environ[names[0]].replace(_EXPANDABLE, "expandable_segments:False")
    remedy = f"{names[0]}={settings}"
    try:
        with warnings.catch_warnings(action="ignore"):  # Newer versions of torch deprecate it.
            torch.cuda.memory._set_allocator_settings(settings)
    except AttributeError:
        raise RuntimeError(f"its driver lacks expandable segments; set {remedy}") from None
    os.environ[names[0]] = settings
    logging.getLogger("stoker").warning("The driver lacks expandable segments. Using %s.", remedy)
    return torch.zeros(1, device=device)


def _remedy(error: Exception) -> str:
    built_for, driver_runs = str(torch.version.cuda), driver_cuda_version()
    if driver_runs is None:
        advice = "libcuda.so.1 cannot be loaded: start the container with `--gpus all`."
    elif int(driver_runs.split(".")[0]) < int(built_for.split(".")[0]):
        advice = (
            f"The driver is too old: it runs CUDA {driver_runs}, and torch is built for "
            f"{built_for}. Upgrade the driver (on SageMaker, set InferenceAmiVersion), or "
            "install a build of torch for an older CUDA."
        )
    else:
        advice = "Check the GPU with nvidia-smi, and that this build of torch supports it."
    cause = str(error).partition("\n")[0]
    return f"A GPU is present but cannot be used ({cause}). {advice} {_USE_THE_CPU}"
