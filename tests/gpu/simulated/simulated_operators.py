"""torch's and torchvision's CUDA operators, each computed on the CPU over the same memory.

Results are allocated by torch's real CUDA allocator. An operator refuses mixed devices, and an
index out of range is a device-side assert, as on a real GPU.
"""

import ctypes
import re
import warnings
from functools import cache, lru_cache

import torch
from torch.utils._pytree import tree_leaves, tree_map

_DEVICE_ASSERT = 710
# These launch no kernel, so the real ones work.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "_efficientzerotensor"),
    *("view", "view_as_real", "view_as_complex", "as_strided", "_reshape_alias", "unfold"),
    *("_local_scalar_dense", "record_stream", "_pin_memory", "is_pinned", "_resize_output_"),
}
# On a GPU these choose among cuDNN's and other kernels that have no CPU counterpart.
_COMPOSITES = {"convolution", "copy_", "lstm", "gru", "scaled_dot_product_attention"}
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_", "_unsafe_index"}
_USE_CUBLAS = {"mm", "bmm", "addmm", "baddbmm", "addmv", "dot"}
_ASSERTS = re.compile(r"out of (range|bounds)|valid range|nonzero value|Class values must")

_driver = ctypes.CDLL("libcuda.so.1")
_libraries = []


def install(namespace):
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)  # Its kernels last only as long as it does.
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):  # That kernels are being replaced.
        for qualified in torch._C._dispatch_get_all_op_names():
            owner, _, overload = qualified.partition("::")
            name = overload.partition(".")[0]
            is_on_both = has_kernel(qualified, "CUDA") and has_kernel(qualified, "CPU")
            if owner == namespace and name not in _KEPT and (is_on_both or name in _COMPOSITES):
                kernel = _copy if overload == "copy_" else _kernel(owner, *overload.split("."))
                library.impl(overload, kernel, "CUDA")
    if namespace == "aten":  # Each of these would run real kernels.
        torch.backends.cudnn.enabled = False
        torch._C._jit_override_can_fuse_on_gpu(False)


def _copy(target, source, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if target.device.type != source.device.type and not non_blocking:
            torch.cuda.current_stream((target if target.is_cuda else source).device).synchronize()
        _on_host(target).copy_(_on_host(source))
    return target


def _kernel(namespace, name, overload="default"):
    @cache
    def find():
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            return _launch(name, find(), args, kwargs)

    return run


def _launch(name, operator, args, kwargs):
    device = _common_device(name, (args, kwargs))
    if _driver.sticky_error():
        torch.cuda.synchronize()  # Raises it.
    if name in _USE_CUBLAS:
        with torch.cuda.device(device):
            torch.cuda.current_blas_handle()  # The first call takes a workspace.
    schema = operator._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    on_host = tree_map(_on_host, given)
    if not torch._C._should_allow_numbers_as_tensors(name):
        on_host |= _numbers_as_tensors(schema, on_host)
    # An empty `out` is resized by the operator, which cannot be done through another's memory.
    unsized = [e.name for e in written if e.is_out and _is_empty_tensor(given[e.name])]
    on_host |= {key: torch.empty(0, dtype=given[key].dtype) for key in unsized}
    if any(each.name == "generator" for each in schema.arguments):
        on_host["generator"] = _next_generator(given.get("generator"), device)

    result = _compute(name, operator, list(on_host.values())[: len(args)], on_host)
    for key in unsized:
        _on_host(given[key].resize_(on_host[key].shape)).copy_(on_host[key])
    if written and schema.returns and schema.returns[0].alias_info:
        results = tuple(given[each.name] for each in written[: len(schema.returns)])
        return results if len(results) > 1 else results[0]
    return tree_map(lambda each: _upload(each, device), result)


def _numbers_as_tensors(schema, given):
    """torch wraps the 3 of `tensor % 3` in a tensor, and unwraps it for a kernel in Python."""
    operands = {e.name: given.get(e.name) for e in schema.arguments if str(e.type) == "Tensor"}
    first = next((each for each in operands.values() if isinstance(each, torch.Tensor)), None)
    return {
        key: torch.tensor(value, dtype=torch.result_type(first, value))
        for key, value in operands.items()
        if isinstance(value, int | float | complex)
    }


def _compute(name, operator, args, named):
    kwargs = dict(list(named.items())[len(args) :])
    try:
        return operator(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if name != "_assert_async" and not _ASSERTS.search(str(error)):
            raise
        if "Dimension out of range" in str(error):  # The host checks that one.
            raise
    _driver.break_context(_DEVICE_ASSERT)
    if name == "_assert_async":
        return None
    return operator(*tree_map(_without_indices, args), **kwargs)  # Some answer, and a wrong one.


def _without_indices(value):
    is_index = isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)
    return torch.zeros_like(value) if is_index else value


def _common_device(name, arguments):
    leaves = tree_leaves(arguments)
    devices = {
        each.device
        for each in leaves
        if isinstance(each, torch.Tensor)
        and (each.is_cuda or (each.dim() and name not in _TAKE_HOST_INDICES))
    }
    if len(devices) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(sorted(map(str, devices), reverse=True))}!"
        )
    return devices.pop() if devices else next(e for e in leaves if isinstance(e, torch.device))


def _next_generator(generator, device):
    """The GPU has random numbers of its own, which follow from its generator's seed."""
    generator = generator or torch.cuda.default_generators[device.index or 0]
    generator.set_offset(generator.get_offset() + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), generator.get_offset())))


def _is_empty_tensor(value):
    return isinstance(value, torch.Tensor) and not value.numel()


def _on_host(value):
    """A CPU tensor over a CUDA tensor's own memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    alias = _alias(storage.data_ptr(), storage.nbytes())
    tensor = torch.empty(0, dtype=value.dtype, device="cpu")
    return tensor.set_(alias, value.storage_offset(), value.shape, value.stride())


@lru_cache(64)
def _alias(address, size_bytes):
    """The same one for each view of a storage, so that torch can refuse overlaps."""
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size_bytes)


def _upload(value, device):
    if not isinstance(value, torch.Tensor):
        return value
    result = torch.empty_like(value, device=device)
    _on_host(result).copy_(value)
    return result
