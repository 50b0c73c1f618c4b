"""Carrying out, on the host, the calls that a load makes on tensors that it takes for the GPU's."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.template.loading.deferral import _allowed as allowed
from stoker.template.loading.deferral._attempt import WARM_UP, Attempt, is_called_by_a_loader
from stoker.template.loading.deferral._storages import PLAIN_TYPES, Storages, view_of

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

GPU = torch.device("cuda", 0)
_ON_THE_GPU = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
_CONVERSIONS = allowed.CASTS | {"to", "cuda", "cpu", "type", "type_as"}
_LARGEST_EXACT_FLOAT32 = 2**24


class TensorCalls:
    def __init__(self, attempt: Attempt, storages: Storages) -> None:
        self._attempt = attempt
        self._storages = storages
        self._thread = threading.local()

    def is_gpu(self, device: Any) -> bool:
        if not isinstance(device, int | str | torch.device):
            return False
        kind, _, index = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
        if kind == "cuda" and index not in ("", "0"):
            self._attempt.give_up(f"uses cuda:{index}", "use the worker's first GPU")
        return kind == "cuda"

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Every call of torch's Python interface."""
        if not self._attempt.is_active:
            return function(*args, **kwargs)
        self._attempt.check()
        name = _name_of(function)
        if kwargs.get("device") is None and function in _device_constructors():
            modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
            if defaults := [mode.device for mode in modes if isinstance(mode, DeviceContext)]:
                kwargs = kwargs | {"device": defaults[-1]}
        is_involved = name in ("to", "cuda") or self.is_gpu(kwargs.get("device"))
        if not (is_involved or self._any_held(args, kwargs)):
            return function(*args, **kwargs)
        self._thread.is_vetted = True
        try:
            return self._carry_out(name, function, args, kwargs)
        finally:
            self._thread.is_vetted = False

    def run_operator(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        """Every operator, with TorchScript's and extensions', which `call` never sees."""
        is_vetted = getattr(self._thread, "is_vetted", False) or operator.is_view
        if not is_vetted and self._any_held(args, kwargs) and self._attempt.is_active:
            self._refuse(operator.__name__.partition(".")[0])
        with torch._C.DisableTorchFunction():
            return operator(*args, **kwargs)

    def _carry_out(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        first: Any = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
        is_held = self._storages.holds(first)
        if name == "_parse_to":  # How Module.to reads its arguments.
            device, *others = function(*args, **kwargs)
            return (GPU if is_held else device, *others)
        if kwargs.get("out") is not None:
            self._refuse(name)
        if name in _CONVERSIONS and isinstance(first, torch.Tensor):
            return self._convert(name, function, first, args[1:], kwargs)
        if name in allowed.FACTORIES:
            return self._create(name, function, args, kwargs)
        if name in _ON_THE_GPU and is_held:
            return _ON_THE_GPU[name]
        if name == "copy_" or (name == "__setitem__" and _is_slicing(args[1])):
            source = args[-1] if name == "__setitem__" else args[1]
            if isinstance(source, torch.Tensor):
                self._check_cast(source, first.dtype)
            return function(*args, **kwargs)
        if name in allowed.ADDRESSES and not is_called_by_a_loader():
            self._attempt.give_up("takes the address of GPU memory")
        if name in allowed.QUERIES or name in allowed.ADDRESSES:
            return function(*args, **kwargs)
        are_all_held = all(map(self._storages.holds, _tensors_in(args, kwargs)))
        is_exact = (
            name in allowed.VIEWS_AND_COPIES
            or name in ("cat", "stack", "equal")
            or (name == "__getitem__" and _is_slicing(args[1]))
        )
        if not (is_exact and are_all_held and "device" not in kwargs):
            self._refuse(name)
        result = function(*args, **kwargs)
        is_new = isinstance(result, torch.Tensor) and not self._storages.holds(result)
        return self._copy_to_gpu(result) if is_new else result

    def _convert(
        self, name: str, function: Function, tensor: torch.Tensor, args: Args, kwargs: Kwargs
    ) -> Any:
        is_held = self._storages.holds(tensor)
        if name == "type" and not args and not kwargs:
            return function(tensor).replace("torch.", "torch.cuda.")
        options = dict(kwargs)
        must_copy = options.pop("copy", False)
        if name == "cuda":
            self.is_gpu(options.pop("device", args[0] if args else None))
            device_args: Args = (GPU,)
        elif name == "cpu" or name in allowed.CASTS:
            device_args = ("cpu" if name == "cpu" else getattr(torch, name),)
        elif name == "type" and not (args and isinstance(args[0], torch.dtype)):
            self._refuse(name)
        else:
            device_args = args
        parse: Any = torch._C._nn._parse_to
        device, dtype, non_blocking, memory_format = parse(*device_args, **options)
        if self._any_held(device_args, options):
            device = GPU
        dtype, memory_format = dtype or tensor.dtype, memory_format or torch.preserve_format
        if not (is_held if device is None else self.is_gpu(device)):
            if not is_held:
                return function(tensor, *args, **kwargs)
            if non_blocking:
                self._attempt.give_up("copies from the GPU to pinned memory")
            self._check_cast(tensor, dtype)
            return tensor.to(device, dtype, copy=True, memory_format=memory_format)
        if is_held and not must_copy and dtype == tensor.dtype:
            result = tensor.to(dtype, memory_format=memory_format)
            return result if result is tensor else self._copy_to_gpu(result)
        return self._copy_to_gpu(tensor, dtype, memory_format)

    def _create(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        # The tensor whose device the result takes, unless one is given.
        has_model = name.startswith("new_") or name.endswith("_like") or name == "as_tensor"
        model = args[0] if args and has_model else None
        if any(each is not model for each in _tensors_in(args, kwargs)) or kwargs.get("pin_memory"):
            self._refuse(name)
        device = kwargs.get("device")
        is_for_gpu = self._storages.holds(model) if device is None else self.is_gpu(device)
        if isinstance(model, torch.Tensor) and name == "as_tensor":
            if len(args) > 1:
                self._refuse(name)
            options = {key: value for key, value in kwargs.items() if value is not None}
            return self._convert("to", torch.Tensor.to, model, (), options)
        if not is_for_gpu:
            return function(*args, **kwargs)
        kwargs = kwargs | {"device": "cpu"}
        requires_grad = kwargs.pop("requires_grad", False)
        if name in allowed.FILLED:  # Made in place, since it may be larger than the host's memory.
            empty_name, value = allowed.FILLED[name]
            empty = getattr(torch.Tensor if name.startswith("new_") else torch, empty_name)
            result = self._allocate_like(empty(*args, **kwargs))
            if value is not None:
                result.fill_(value)
        else:
            result = self._copy_to_gpu(function(*args, **kwargs))
        if name == "arange" and not _is_exact_range(result, args, kwargs):
            self._refuse(name)
        return result.requires_grad_(requires_grad)

    def _copy_to_gpu(
        self,
        source: torch.Tensor,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> torch.Tensor:
        self._check_plain(source)
        if source.is_meta:
            self._attempt.give_up("copies a meta tensor, which has no values")
        self._check_cast(source, dtype or source.dtype)
        layout = source.detach().to("meta", dtype or source.dtype, memory_format=memory_format)
        return self._allocate_like(layout).copy_(source)

    def _allocate_like(self, layout: torch.Tensor) -> torch.Tensor:
        self._check_plain(layout)
        return view_of(self._storages.allocate(layout.untyped_storage().nbytes()), layout)

    def _check_plain(self, tensor: torch.Tensor) -> None:
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if type(tensor) not in PLAIN_TYPES or not is_dense:
            self._attempt.give_up("moves a sparse, quantised or subclassed tensor to the GPU")

    def _check_cast(self, source: torch.Tensor, dtype: torch.dtype) -> None:
        """What becomes of a float that no integer can hold is up to the processor."""
        is_float = dtype.is_floating_point or dtype.is_complex or dtype is torch.bool
        if source.is_floating_point() and not is_float and self._storages.holds(source):
            self._refuse("a cast to integers")

    def _any_held(self, args: Args, kwargs: Kwargs) -> bool:
        return bool(self._storages) and any(map(self._storages.holds, _tensors_in(args, kwargs)))

    def _refuse(self, name: str) -> NoReturn:
        if name.startswith(
            ("rand", "normal", "uniform", "kaiming", "xavier", "trunc", "bernoulli")
        ):
            self._attempt.give_up(
                f"draws random numbers on the GPU ({name})",
                "build the model on the CPU or on `meta`, and then move it",
            )
        self._attempt.give_up(f"computes on the GPU ({name})", WARM_UP)


class FunctionMode(TorchFunctionMode):
    def __init__(self, calls: TensorCalls) -> None:
        self._calls = calls

    def __torch_function__(
        self, function: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self._calls.call(function, args, kwargs or {})


class DispatchMode(TorchDispatchMode):
    def __init__(self, calls: TensorCalls) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls = calls

    def _dispatch(
        self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self._calls.run_operator(operator, args, kwargs or {})


# Set afterwards, or newer versions of torch wrap it, and take seconds to import their compiler.
DispatchMode.__torch_dispatch__ = DispatchMode._dispatch  # type: ignore[assignment,method-assign]


def _name_of(function: Any) -> str:
    """A property's is its own, with "=" if it is being set."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") + "=" * (name == "__set__")
    return name


def _tensors_in(args: Any, kwargs: Kwargs) -> Iterator[torch.Tensor]:
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value, {})


def _is_slicing(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or type(part) in (int, slice) for part in parts)


def _is_exact_range(result: torch.Tensor, args: Args, kwargs: Kwargs) -> bool:
    """With fractions or narrow floats, the two devices round differently."""
    numbers = [*args, *(kwargs[key] for key in ("start", "end", "step") if key in kwargs)]
    are_small = all(type(each) is int and abs(each) <= _LARGEST_EXACT_FLOAT32 for each in numbers)
    return are_small and not (result.is_floating_point() and result.itemsize < 4)
