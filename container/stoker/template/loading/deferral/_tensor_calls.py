"""Deciding what becomes of each call that a load makes on a tensor that it takes for the GPU's."""

from copy import deepcopy
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import _get_current_dispatch_mode

from stoker.template.loading.deferral._attempt import (
    PRELOAD,
    WARM_UP,
    Attempt,
    is_called_by_a_loader,
    is_called_by_the_compiler,
)
from stoker.template.loading.deferral._layout import Layout, leaves, tensors_in
from stoker.template.loading.deferral._recording import Recording
from stoker.template.loading.deferral._storages import (
    PLAIN_TYPES,
    SMALL_BYTES,
    Storages,
    key_of,
    names,
)
from stoker.template.loading.deferral._trial import Args, Function, Kwargs, OperatorMode, Trial

GPU = torch.device("cuda", 0)
_ON_THE_GPU = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
_CONVERSIONS = names("to cuda cpu type type_as as_tensor")
_COPIES_INTO = names("copy_ __setitem__")
_ADDRESSES = names("data_ptr untyped_storage")
_READS = names("""
    item tolist equal is_nonzero __bool__ __int__ __float__ __index__ __contains__
""")
_STRIDES = names("stride storage_offset is_contiguous")
# They read or set what depends on neither the device nor the values. "=" is a setter.
_QUERIES = _STRIDES | names("""
    shape size dim ndim ndimension numel nelement __len__ element_size itemsize nbytes dtype layout
    names is_floating_point is_complex is_signed is_meta is_sparse is_sparse_csr is_quantized
    is_nested is_mkldnn is_mps is_xla is_xpu is_conj is_neg is_inference is_leaf requires_grad
    requires_grad_ grad grad_fn _base _cdata __hash__ _has_compatible_shallow_copy_type result_type
    data detach detach_ data= requires_grad= _backward_hooks _backward_hooks=
""")


class TensorCalls:
    def __init__(self, attempt: Attempt, storages: Storages, recording: Recording) -> None:
        self._attempt = attempt
        self._storages = storages
        self._recording = recording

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
        if not (is_involved or self._held_in(args, kwargs)):
            return function(*args, **kwargs)
        first: Any = args[0] if args else None
        is_held = self._storages.holds(first)
        if name in _ON_THE_GPU and is_held:
            return _ON_THE_GPU[name]
        if name in _STRIDES and self._storages.block_of(first).is_computed:
            self._recording.has_shown_strides = True
        if name in _ADDRESSES and not is_called_by_a_loader():
            self._attempt.give_up("takes the address of GPU memory")
        if name in _QUERIES or name in _ADDRESSES:
            return function(*args, **kwargs)
        if name == "_parse_to":  # How Module.to reads its arguments.
            device, *others = function(*args, **kwargs)
            return (GPU if is_held else device, *others)
        if name in _CONVERSIONS and isinstance(first, torch.Tensor):
            return self._convert(name, function, first, args[1:], kwargs)
        if name == "__deepcopy__" and first.is_leaf and first.grad is None:
            return self._deep_copy(first, memo=args[1])
        if name in _READS:
            self._check_devices(name, args, kwargs)
            self._check_known(name, args, kwargs)
            with torch._C._DisableTorchDispatch():
                return function(*args, **kwargs)
        return self._compute(name, function, args, kwargs)

    def run_operator(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        """Every operator that `call` has not vetted, such as TorchScript's and extensions'."""
        name = operator.__name__.partition(".")[0]
        is_harmless = operator.is_view or name in _QUERIES
        if not is_harmless and self._held_in(args, kwargs) and self._attempt.is_active:
            self._attempt.give_up(f"computes on the GPU from native code ({name})", WARM_UP)
        return operator(*args, **kwargs)

    def _convert(
        self, name: str, function: Function, tensor: torch.Tensor, args: Args, kwargs: Kwargs
    ) -> Any:
        is_held = self._storages.holds(tensor)
        if name == "type" and not args and not kwargs:
            return function(tensor).replace("torch.", "torch.cuda.")
        options = {key: value for key, value in kwargs.items() if value is not None}
        must_copy = options.pop("copy", False)
        if name == "cuda":
            self.is_gpu(options.pop("device", args[0] if args else None))
            device_args: Args = (GPU,)
        elif name == "type" and not (args and isinstance(args[0], torch.dtype)):
            self._attempt.give_up(
                "converts a tensor with a legacy type such as torch.cuda.FloatTensor",
                "use .to(device, dtype)",
            )
        elif name == "as_tensor":
            device_args = (options.pop("device", None), *args)
        else:
            device_args = ("cpu",) if name == "cpu" else args
        parse: Any = torch._C._nn._parse_to
        device, dtype, non_blocking, memory_format = parse(*device_args, **options)
        if self._held_in(device_args, options):
            device = GPU
        is_for_gpu = is_held if device is None else self.is_gpu(device)
        how = {
            "dtype": dtype or tensor.dtype,
            "memory_format": memory_format or torch.preserve_format,
        }
        if not is_held and not is_for_gpu:
            return function(tensor, *args, **kwargs)
        if not is_held:
            return self._copy_to_gpu(tensor, **how)
        if is_for_gpu and not must_copy and dtype in (None, tensor.dtype) and not memory_format:
            return tensor
        if is_for_gpu:
            return self._compute(name, torch.Tensor.to, (tensor,), how | {"copy": must_copy})
        if non_blocking:
            self._attempt.give_up("copies from the GPU to pinned memory", "drop non_blocking")
        return self._compute(
            name, torch.Tensor.to, (tensor,), how | {"device": device, "copy": True}
        )

    def _deep_copy(self, tensor: torch.Tensor, memo: dict[Any, Any]) -> torch.Tensor:
        """Of its whole storage, so that the copies of views are views too."""
        self._check_plain(tensor)
        copies, key = memo.setdefault(__name__, {}), key_of(tensor)
        if key not in copies:
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
            copies[key] = self._compute("deepcopy", torch.clone, (whole,), {})
        result = Layout.of(tensor).tensor(copies[key].untyped_storage())
        vars(result).update(deepcopy(vars(tensor), memo))
        return result

    def _compute(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        self._check_devices(name, args, kwargs)
        if name == "backward":  # Even on meta, autograd would start CUDA and threads.
            self._refuse(name)
        is_ours = isinstance(_get_current_dispatch_mode(), OperatorMode)
        if not is_ours or torch.jit.is_tracing() or is_called_by_the_compiler():  # type: ignore[no-untyped-call]
            self._attempt.give_up("compiles or traces a call on the GPU", WARM_UP)
        try:
            trial = self._try(name, function, args, kwargs)
            with torch._C._DisableTorchDispatch():
                return self._carry_out(name, function, args, kwargs, trial)
        except Exception:  # A GPU might not have raised it, so the load must not get to catch it.
            self._refuse(name)

    def _try(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Trial:
        for each in tensors_in(args, kwargs):
            self._check_plain(each)
        inputs = tensors_in(args[1:] if name in _COPIES_INTO else args, kwargs)
        scalars = {id(each) for each in inputs if not (each.dim() or self._storages.holds(each))}
        trial = Trial(function, args, kwargs, scalars)
        results, new = [e for e in leaves(trial.result) if e is not None], trial.new_tensors
        for each in new:
            self._check_plain(each)
        if not (
            (results or trial.written)
            and all(isinstance(each, torch.Tensor) for each in results)
            and all(each.is_meta for each in new)
            and (new or kwargs.get("device") is None)  # Or it may be a move, which meta hides.
        ):
            self._refuse(name)
        return trial

    def _carry_out(
        self, name: str, function: Function, args: Args, kwargs: Kwargs, trial: Trial
    ) -> Any:
        storages, new, device = self._storages, trial.new_tensors, kwargs.get("device")
        is_for_gpu = device is None or self.is_gpu(device)
        if not (is_for_gpu and all(map(storages.holds, trial.written))):  # It is a download.
            self._check_known(name, args, kwargs, is_exact=trial.is_exact)
            return function(*args, **kwargs)
        if not (trial.operators or new):  # It makes views.
            return function(*args, **kwargs)
        if trial.only_allocates and "empty" in name and kwargs.get("out") is None:
            return Layout.of(new[0]).tensor(storages.allocate(new[0].untyped_storage().nbytes()))
        if kwargs.get("out") is not None or not self._suits_the_host(trial):
            return self._recording.add(name, function, args, kwargs, trial)
        result = function(*args, **kwargs if device is None else kwargs | {"device": "cpu"})
        if new:
            result.data = self._copy_to_gpu(result.detach(), result.dtype)
        return result

    def _suits_the_host(self, trial: Trial) -> bool:
        """Whether it can give the same bits there, and would leave no more to be uploaded."""
        block_of, new = self._storages.block_of, trial.new_tensors
        most_bytes = max(SMALL_BYTES, sum(each.nbytes for each in trial.operands))
        return (
            trial.is_exact
            and not trial.only_allocates  # Meta has taken a short cut.
            and all(block_of(each).is_known for each in self._held_in(trial.operands, {}))
            and all(block_of(each).on_host is None for each in trial.written)
            and all(each is trial.result for each in new)
            and not (trial.operators and any(each.nbytes > most_bytes for each in new))
        )

    def _copy_to_gpu(
        self, source: torch.Tensor, dtype: Any, memory_format: Any = torch.preserve_format
    ) -> torch.Tensor:
        self._check_plain(source)
        if source.is_meta:
            self._attempt.give_up("copies a meta tensor, which has no values", "use to_empty")
        with torch._C._DisableTorchDispatch():
            twin = source.detach().to("meta", dtype, memory_format=memory_format)
            layout, size_bytes = Layout.of(twin), twin.untyped_storage().nbytes()
            is_tracked = source.requires_grad and torch.is_grad_enabled()
            if (layout.dtype, layout.strides) == (source.dtype, source.stride()) and not is_tracked:
                return layout.view(self._storages.allocate(size_bytes, source.data_ptr()))
            return layout.view(self._storages.allocate(size_bytes)).copy_(source)

    def _check_plain(self, tensor: torch.Tensor) -> None:
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if type(tensor) not in PLAIN_TYPES or not is_dense or tensor.is_conj() or tensor.is_neg():
            what = "uses a sparse, quantised, conjugated or subclassed tensor on the GPU"
            self._attempt.give_up(what, PRELOAD)

    def _check_devices(self, name: str, args: Args, kwargs: Kwargs) -> None:
        """A GPU takes the host's tensors only as numbers, indices, or to copy them."""
        holds = self._storages.holds
        others = [each for each in tensors_in(args, kwargs) if not holds(each)]
        may_mix = name in _COPIES_INTO or (name == "__getitem__" and holds(args[0]))
        if any(each.dim() for each in others) and not may_mix and kwargs.get("device") is None:
            what = f"mixes the host's tensors with the GPU's ({name})"
            self._attempt.give_up(what, "move them all first")

    def _check_known(self, name: str, args: Args, kwargs: Kwargs, is_exact: bool = True) -> None:
        blocks = map(self._storages.block_of, self._held_in(args, kwargs))
        if not (is_exact and all(block.is_known for block in blocks)):
            self._attempt.give_up(f"reads a value that the GPU computes ({name})", WARM_UP)

    def _held_in(self, args: Any, kwargs: Kwargs) -> list[torch.Tensor]:
        found = tensors_in(args, kwargs) if self._storages else []
        return list(filter(self._storages.holds, found))

    def _refuse(self, name: str) -> NoReturn:
        self._attempt.give_up(f"needs the GPU itself, or a value from it ({name})", WARM_UP)


class FunctionMode(TorchFunctionMode):
    def __init__(self, calls: TensorCalls) -> None:
        self._calls = calls

    def __torch_function__(
        self, function: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self._calls.call(function, args, kwargs or {})


def _name_of(function: Any) -> str:
    """A property's is its own, with "=" if it is being set."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") + "=" * (name == "__set__")
    return name
