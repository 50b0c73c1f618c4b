"""A puppet for the GPU, real or simulated. Marker files in its folder change how it loads."""

import contextlib
import ctypes
import fcntl
import json
import os
import weakref
from pathlib import Path

import puppet
import torch
from puppet import MB, input_fn, kept, output_fn, predict_fn, watched  # noqa: F401

CYCLES_PER_S = 1.5e9
HAS_GPU = torch.cuda.is_available()
GPU_COUNT = torch.cuda.device_count()
if Path("on_import").exists():
    exec(Path("on_import").read_text())


def preload_fn(model_dir):
    return os.getpid()


def model_fn(model_dir, context):
    puppet.model_fn(model_dir)
    if Path("exclusive").exists():
        kept.append(Path(model_dir, "exclusive").open())  # noqa: SIM115
        fcntl.flock(kept[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
    if Path("load.json").exists():
        load = json.loads(Path("load.json").read_text())
        puppet.sleep(context, load["seconds"])
        return allocate(load["size_mb"])
    return allocate(10)


def action(function):
    setattr(puppet, function.__name__, function)


def allocate(size_mb):
    return torch.empty(int(size_mb * MB), dtype=torch.uint8, device="cuda")


@action
def look_around(context):
    return puppet.identify(context) | {
        "has_gpu": HAS_GPU,
        "counts": [GPU_COUNT, torch.cuda.device_count()],
        "visible": os.environ["CUDA_VISIBLE_DEVICES"].split(","),
        "device": str(context.device),
        "gpu_id": context.system_properties["gpu_id"],
        "preloaded_in": context.preloaded,
        "allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF"),
    }


@action
def use_gpu(context, size_mb=1, seconds=0, until=None):
    buffer = allocate(size_mb)
    torch.cuda._sleep(int(seconds * CYCLES_PER_S))
    torch.cuda.synchronize()
    if until:
        Path(f"{until}.held").touch()
        puppet.wait(context, until)
    del buffer


@action
def compute(context):
    """How far a matmul and a convolution are from the CPU's, as a share of the largest value."""
    images, kernels = torch.randn(2, 3, 32, 32), torch.randn(8, 3, 3, 3)
    errors = {}
    for operation, inputs in ((torch.matmul, (images, images)), (torch.conv2d, (images, kernels))):
        expected, result = operation(*inputs), operation(*(each.cuda() for each in inputs))
        errors[operation.__name__] = float((result.cpu() - expected).abs().max() / expected.max())
    return errors


@action
def find_no_engine(context, size_mb):
    """As cuDNN does, whether its plans lack memory or it has none for the type."""
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(size_mb * MB, dtype=torch.uint8, device="cuda")
    raise RuntimeError("FIND was unable to find an engine to execute this computation")


@action
def multiply_and_overfill(context):
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
    allocate(10**6)


@action
def fragment(context, piece_mb, size_mb, keeps=False):
    """Fill the GPU, free every other piece, and ask for more than any gap holds."""
    pieces = []
    while torch.cuda.mem_get_info()[0] > 3 * piece_mb * MB:
        allocate(2 * piece_mb)  # One segment, which the next two share.
        pieces += [allocate(piece_mb), allocate(piece_mb)]
    del pieces[::2]
    if keeps:
        kept.extend(pieces)
    allocate(size_mb)


@action
def pin(context, size_mb):
    torch.empty(int(size_mb * MB), dtype=torch.uint8, pin_memory=True)


@action
def use_second_gpu(context, size_mb, seconds):
    """Return with a kernel still queued over memory that has been freed."""
    with torch.cuda.device(1):
        allocate(size_mb)
        torch.cuda._sleep(int(seconds * CYCLES_PER_S))


@action
def leak_gpu(context, size_mb):
    kept.append(allocate(size_mb))


@action
def leak_outside_torch(context, size_mb):
    torch.cuda.synchronize()  # Makes torch's context current for the driver.
    pointer, size = ctypes.c_ulonglong(), ctypes.c_size_t(int(size_mb * MB))
    assert ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(pointer), size) == 0
    puppet.sleep(context, 0.06)


@action
def overfill(context, hold_mb, size_mb):
    buffer = allocate(hold_mb)
    watched.append(weakref.ref(buffer))
    try:
        allocate(size_mb)
    except torch.OutOfMemoryError as error:
        held = error  # A cycle through this frame, which keeps `buffer` alive.
        raise held from None


@action
def trip_assert(context):
    torch._assert_async(torch.zeros(1, device="cuda"))
    torch.cuda.synchronize()


@action
def queue_kernels(context, entered, seconds, hold_mb=1):
    """Return to Python with the GPU still busy."""
    buffer = allocate(hold_mb)
    torch.cuda._sleep(int(seconds * CYCLES_PER_S))
    Path(entered).touch()
    puppet.sleep(context)
    return buffer
