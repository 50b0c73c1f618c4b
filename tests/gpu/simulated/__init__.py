"""GPUs for a machine that has none, under an unmodified CUDA build of torch.

The C files stand in for the driver, NVML and the CUDA runtime, and simulated_operators.py for the
kernels. They take their orders from a folder, in which `SimulatedGpus.set` writes these files:

    count, total_mb      how many GPUs there are, and the memory of each
    cuda_version         the newest CUDA that the driver runs, such as 12060
    context_ms           how long a context takes to make
    mig                  the GPUs are slices of one card
    no_virtual_memory    the driver lacks the calls that expandable segments need
    foreign_mb-GPU       memory that another program holds
    lost-GPU             the GPU is gone
    xid-GPU              an Xid, delivered once
    nvml_hangs           NVML does not return
    poisoned-PID         that process has a sticky error
    wedged-PID           its kernels never end
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
_DRIVER = [HERE / f"{name}.c" for name in ("state", "memory", "kernels", "driver", "nvml")]
# All that driver_types.h wants from a header that the wheels leave out.
_HOST_DEFINES = """
#define __device_builtin__
#define __host__
#define __device__
#define CUDARTAPI
#define CUDART_CB
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""


def build_driver(folder):
    """The driver and NVML, which need no torch."""
    _compile(folder / "libcuda.so.1", *_DRIVER, "-Wl,-soname,libcuda.so.1", "-ldl", "-pthread")
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder


def build_runtime(folder):
    """All of it, for the CUDA build of torch that is installed here."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    header = next(torch.parent.glob("nvidia/*/include/driver_types.h"), None)
    assert header, f"{sys.executable} has no CUDA build of torch. Use `make test-cuda`."
    major = re.search(r"(?m)^cuda\b.*= '(\d+)", (torch / "version.py").read_text())[1]
    (folder / "crt").mkdir()
    (folder / "crt" / "host_defines.h").write_text(_HOST_DEFINES)
    options = [f"-I{folder}", f"-isystem{header.parent}", f"-DCUDA_MAJOR={major}"]
    driver = build_driver(folder) / "libcuda.so.1"
    _compile(folder / "runtime.so", HERE / "runtime.c", driver, f"-Wl,-rpath,{folder}", *options)
    return folder


def _compile(library, *arguments):
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-D_GNU_SOURCE"]
    subprocess.run(["cc", *flags, "-o", library, *arguments], check=True)


class SimulatedGpus:
    """`environ` gives them to a process. `libraries` is what either build function returned."""

    def __init__(self, libraries, folder, **state):
        self.folder = folder
        (folder / "used").mkdir(parents=True)
        (folder / "calls").touch()
        for name, value in ({"count": 1, "total_mb": 8000, "cuda_version": 13000} | state).items():
            self.set(name, value)
        self.environ = {"LD_LIBRARY_PATH": str(libraries), "SIMULATED_GPUS": str(folder)}
        if (runtime := libraries / "runtime.so").exists():
            path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
            self.environ |= {"LD_PRELOAD": str(runtime), "PYTHONPATH": path}

    def set(self, name, value=""):
        (self.folder / "next").write_text(str(value))
        (self.folder / "next").rename(self.folder / name)

    def pids_that_called(self, function):
        """An entry for each call of cuInit (the first in a process) or cuMemMap."""
        calls = map(str.split, (self.folder / "calls").read_text().splitlines())
        return [int(pid) for pid, name in calls if name == function]
