"""Questions for the driver that need neither NVML nor a CUDA context."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_CUDA_ERROR_NOT_INITIALIZED = 3


def is_cuda_initialised() -> bool:
    """Whether anything in this process has called cuInit, after which its forks cannot use CUDA.

    torch.cuda.is_initialized() does not say: is_available() calls cuInit and leaves it False.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    result: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return result != _CUDA_ERROR_NOT_INITIALIZED


def count_device_files() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def driver_cuda_version() -> str | None:
    """The newest CUDA that the installed driver runs, such as "12.2"."""
    with suppress(OSError, AttributeError):
        version = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return f"{version.value // 1000}.{version.value % 1000 // 10}"
    return None
