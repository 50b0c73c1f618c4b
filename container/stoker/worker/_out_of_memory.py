"""Recognising an out-of-memory error in any of its forms, and judging what led to it."""

import errno
import re
from typing import NamedTuple

from stoker.common import MB

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_MESSAGES = re.compile(
    r"CUDA (driver )?(error|failure)?[:\d ]*out of memory"
    r"|CU(BLAS|DNN|FFT|SOLVER|SPARSE|RAND)_\w*ALLOC(ATION)?_FAILED"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|Failed to allocate memory"  # ONNX Runtime
    r"|ResourceExhaustedError"  # Paddle
    r"|\(-4:Insufficient memory\)"  # OpenCV
)
_HOST_MESSAGES = re.compile(r"^(_Array)?MemoryError|^OSError|DefaultCPUAllocator|bad_alloc|OpenCV")
_SIZE = r"(\d+(?:\.\d+)?) (bytes|[KMGT]iB)"
_WANTED = re.compile(rf"(?:[Tt]ried|Unable) to allocate {_SIZE}")
_UNUSED_RESERVE = re.compile(rf"{_SIZE} is reserved by PyTorch but unallocated")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
# Less than this is the ordinary drift of a healthy process.
NOTABLE_BYTES = 16 * MB
# Growth or waste is blamed once it is this much of what the request was known to need.
_NOTABLE_SHARE = 0.1


class Diagnosis(NamedTuple):
    name: str
    advice: str
    is_cured_by_recycling: bool


LEAK = Diagnosis("leak", "Memory kept by earlier requests left too little for this one.", True)
FRAGMENTATION = Diagnosis(
    "fragmentation", "Enough memory was reserved, but not in one piece.", True
)
TOO_LARGE = Diagnosis(
    "request_too_large",
    "This request needs more than the worker has. Shrink or tile the input, or use a larger "
    "device.",
    False,
)


def find_out_of_memory(error: BaseException | None) -> BaseException | None:
    """The out-of-memory error that `error` is, or was raised in place of."""
    for _ in range(16):  # A chain can be made to loop.
        if error is None or _is_out_of_memory(error):
            return error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def is_about_the_host(description: str) -> bool:
    return bool(_HOST_MESSAGES.search(description))


def wanted_bytes(message: str) -> int:
    """The size of the allocation that failed, or 0 if the message does not give it."""
    return _size_in(message, _WANTED)


def unused_reserve_bytes(message: str) -> int:
    """What torch held at the moment of failure but could not use."""
    return _size_in(message, _UNUSED_RESERVE)


def diagnose(
    *, growth_bytes: int, used_bytes: int, unused_reserve_bytes: int, wanted_bytes: int
) -> Diagnosis:
    """`growth_bytes` predates the request; `used_bytes` is what the request had got so far."""
    notable_bytes = max(NOTABLE_BYTES, (used_bytes + wanted_bytes) * _NOTABLE_SHARE)
    if growth_bytes >= notable_bytes:
        return LEAK
    if unused_reserve_bytes >= max(notable_bytes, wanted_bytes):
        return FRAGMENTATION
    return TOO_LARGE


def _size_in(message: str, pattern: re.Pattern[str]) -> int:
    match = pattern.search(message)
    return int(float(match[1]) * _UNITS[match[2]]) if match else 0


def _is_out_of_memory(error: BaseException) -> bool:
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
        return bool(_MESSAGES.search(str(error)))
    except Exception:
        return False
