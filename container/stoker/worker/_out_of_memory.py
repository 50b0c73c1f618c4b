"""Recognising an out-of-memory error in any of its forms, and judging what led to it."""

import errno
import re
from collections.abc import Callable
from typing import NamedTuple

from stoker.common import MB

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_MESSAGES = re.compile(
    r"CUDA (driver )?(error|failure)?[:\d ]*out of memory"
    r"|CU(BLAS|DNN|FFT|SOLVER|SPARSE|RAND)_\w*ALLOC(ATION)?_FAILED"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    # Under MIG, torch may be refused the list of processes with which it words its error.
    r"|NVML_SUCCESS == .*INTERNAL ASSERT FAILED at .*CUDACachingAllocator"
    r"|Failed to allocate memory"  # ONNX Runtime
    r"|ResourceExhaustedError"  # Paddle
    r"|\(-4:Insufficient memory\)"  # OpenCV
)
# cuDNN's search swallows each plan's error. An unsupported type or GPU gives these words too.
_NO_PLAN = re.compile(r"[Uu]nable to find (an engine|a valid cuDNN algorithm)")
_HOST_MESSAGES = re.compile(r"^(_Array)?MemoryError|^OSError|DefaultCPUAllocator|bad_alloc|OpenCV")
_SIZE = r"(\d+\.?\d*) (bytes|[KMGTPE]iB)"
_WANTED = re.compile(rf"(?:[Tt]ried|Unable) to allocate {_SIZE}")
_UNUSED_RESERVE = re.compile(rf"{_SIZE} is reserved by PyTorch but unallocated")
_UNITS = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
# Less than this is the ordinary drift of a healthy process.
NOTABLE_BYTES = 16 * MB


class Shortage(NamedTuple):
    """How memory stood when a request ran out of it."""

    used_bytes: int  # What the request had got so far.
    growth_bytes: int  # What earlier requests had kept.
    fresh_free_bytes: int  # The most that a fresh worker would have had free.
    earlier_reserve_bytes: int = 0  # What earlier requests had left reserved but unused.
    neighbours_bytes: int = 0  # What other workers on the GPU held, beyond their least.
    has_standby: bool = False  # It is given up now, so a retry has more memory.
    has_other_requests: bool = False  # Running in the same worker, so the figures include theirs.
    wanted_bytes: int = 0  # The allocation that failed, where the error gives its size.
    unused_reserve_bytes: int = 0  # What torch held at that moment but could not use.

    @property
    def notable_bytes(self) -> int:
        """Memory is blamed once it is a tenth of what the request was known to need."""
        needed_bytes = min(self.used_bytes + self.wanted_bytes, self.fresh_free_bytes)
        return max(NOTABLE_BYTES, needed_bytes // 10)


class Diagnosis(NamedTuple):
    name: str
    advice: str


LEAK = Diagnosis(
    "leak",
    "Memory kept by earlier requests left too little for this one. A retry may work.",
)
FRAGMENTATION = Diagnosis(
    "fragmentation", "Enough memory was reserved, but not in one piece. A retry may work."
)
GPU_BUSY = Diagnosis(
    "gpu_busy",
    "Other workers or a standby held some of the GPU's memory. A retry may work. If this "
    "recurs, use fewer workers or set standby=off.",
)
WORKER_BUSY = Diagnosis(
    "worker_busy",
    "Other requests were running in the same worker. A retry may work, or a lower max_concurrency.",
)
TOO_LARGE = Diagnosis(
    "request_too_large",
    "This request needs more than the worker has. Shrink or tile the input, or use a larger "
    "device.",
)


def find_out_of_memory(
    error: BaseException | None, has_run_out: Callable[[], bool] = bool
) -> BaseException | None:
    """The out-of-memory error that `error` is, or was raised in place of.

    `has_run_out` tells whether the GPU's allocator has refused anything during this batch.
    """
    # Follow at most 16 causes, because exceptions can name each other as their cause.
    for _ in range(16):
        if error is None or _is_out_of_memory(error, has_run_out):
            return error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def is_about_the_host(description: str) -> bool:
    return bool(_HOST_MESSAGES.search(description))


def wanted_bytes_in(message: str) -> int:
    return _size_in(message, _WANTED)


def with_sizes_from(message: str, shortage: Shortage) -> Shortage:
    return shortage._replace(
        wanted_bytes=wanted_bytes_in(message),
        unused_reserve_bytes=_size_in(message, _UNUSED_RESERVE),
    )


def diagnose(shortage: Shortage) -> Diagnosis:
    notable_bytes = shortage.notable_bytes
    if shortage.has_other_requests and shortage.wanted_bytes <= shortage.fresh_free_bytes:
        return WORKER_BUSY
    if shortage.used_bytes + shortage.wanted_bytes > shortage.fresh_free_bytes:
        return TOO_LARGE
    if shortage.growth_bytes >= notable_bytes:
        return LEAK
    # A request that fragments its own memory would do the same to a fresh worker's.
    is_fragmented = shortage.unused_reserve_bytes >= max(notable_bytes, shortage.wanted_bytes)
    if is_fragmented and shortage.earlier_reserve_bytes >= notable_bytes:
        return FRAGMENTATION
    is_crowded = shortage.has_standby or shortage.neighbours_bytes >= notable_bytes
    return GPU_BUSY if is_crowded else TOO_LARGE


def _size_in(message: str, pattern: re.Pattern[str]) -> int:
    match = pattern.search(message)
    return int(float(match[1]) * 1024 ** _UNITS.index(match[2])) if match else 0


def _is_out_of_memory(error: BaseException, has_run_out: Callable[[], bool]) -> bool:
    name = type(error).__name__
    if isinstance(error, MemoryError) or name == "OutOfMemoryError":
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if name == "AcceleratorError":
        return getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION
    # A ValueError is about the input, and may well quote it.
    if isinstance(error, ValueError | LookupError):
        return False
    try:
        return bool(_MESSAGES.search(str(error)) or (_NO_PLAN.search(str(error)) and has_run_out()))
    except Exception:
        return False
