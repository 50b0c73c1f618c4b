"""Trying a call on the meta device, to learn what it would do without computing anything."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.template.loading.deferral._layout import Layout, leaves, substitute, tensors_in
from stoker.template.loading.deferral._storages import key_of, names

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_UNINITIALISED = names("empty empty_like empty_strided new_empty new_empty_strided")
# These only place values, so that every device gives the same bits.
_COPIES = _UNINITIALISED | names("""
    _to_copy copy_ clone cat stack _unsafe_view repeat flip tril triu fill_ zero_ eye scalar_tensor
    zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full
""")
# So do these and all elementwise operators, with no floats. Libraries look into masks with them.
_EXACT_ON_INTEGERS = names("arange all any sum cumsum index")


def _attend(query: torch.Tensor, *others: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    need_weights, are_averaged = (*others[9:11], True, True)[:2]
    rows, length, heads = query.shape[0], query.shape[1], () if are_averaged else (others[3],)
    weights = query.new_empty(rows, *heads, length, length) if need_weights else None
    return query.new_empty(query.shape), weights


# The fused forms of torch's own attention layers, which meta lacks or foretells wrongly.
_MISSING_KERNELS: dict[str, Function] = {
    "_transformer_encoder_layer_fwd": lambda source, *_: source.new_empty(source.shape),
    "_native_multi_head_attention": _attend,
}


class OperatorMode(TorchDispatchMode):
    """Hands every operator to `run`."""

    def __init__(self, run: Callable[[Any, Args, Kwargs], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def _dispatch(
        self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})


# Set afterwards, or newer versions of torch wrap it, and take seconds to import their compiler.
OperatorMode.__torch_dispatch__ = OperatorMode._dispatch  # type: ignore[assignment,method-assign]


class Trial:
    """Raises if the call cannot be made without values. `twins` are the operands, on meta."""

    def __init__(self, function: Function, args: Args, kwargs: Kwargs, scalars: set[int]) -> None:
        """`scalars` has the id of each operand that is a number on the host, and can stay so."""
        self.operands = tensors_in(args, kwargs)
        self.operators: set[str] = set()  # All but views.
        self.is_exact = True
        self._written: set[int] = set()
        has_grad = torch.is_grad_enabled()
        # In inference mode, an operator that is made of others would not be taken apart.
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
            self.twins = [e.clone() if id(e) in scalars else _twin(e) for e in self.operands]
            twins = dict(zip(map(id, self.operands), self.twins, strict=True))
            args, kwargs = substitute((args, kwargs), lambda each: twins.get(id(each), each))
            if kwargs.get("device") is not None:
                kwargs["device"] = "meta"
            with OperatorMode(self._note):
                self.result = function(*args, **kwargs)

    @property
    def written(self) -> list[torch.Tensor]:
        pairs = zip(self.operands, self.twins, strict=True)
        return [operand for operand, twin in pairs if key_of(twin) in self._written]

    @property
    def new_tensors(self) -> list[torch.Tensor]:
        """The results that are not views of an operand."""
        given = set(map(key_of, self.twins))
        return [each for each in tensors_in(self.result) if key_of(each) not in given]

    @property
    def only_allocates(self) -> bool:
        return bool(self.operators) and self.operators <= _UNINITIALISED

    def _note(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        name = operator.__name__.partition(".")[0]
        result = _MISSING_KERNELS.get(name, operator)(*args, **kwargs)
        if _is_view(operator):
            return result
        self.operators.add(name)
        has_floats = any(map(_is_float, leaves(args, kwargs)))
        gives_floats = any(map(_is_float, leaves(result)))
        if name in _COPIES:  # What becomes of a float that no integer can hold is up to the device.
            is_exact = gives_floats or not has_floats or result.dtype is torch.bool
        else:
            is_listed = name in _EXACT_ON_INTEGERS or torch.Tag.pointwise in operator.tags
            is_exact = is_listed and not (has_floats or gives_floats)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.is_exact &= is_exact and not is_random and operator.namespace == "aten"
        # Batch norm changes its running statistics without declaring it, and so may an extension.
        writes_any = "batch_norm" in name or operator.namespace != "aten"
        for index, declared in enumerate(operator._schema.arguments):
            if writes_any or (declared.alias_info and declared.alias_info.is_write):
                given = args[index] if index < len(args) else kwargs.get(declared.name)
                self._written.update(map(key_of, tensors_in(given)))
        return result


@contextmanager
def without_importing_the_compiler() -> Iterator[None]:
    """Meta's kernels import it, which takes seconds, only to have it leave them alone."""

    def find_undisturbed(function: Any, name: str, default: Any) -> Any:
        return getattr(function, name, default if "torch._dynamo" in sys.modules else function)

    # That module looks for such a form of each kernel with getattr, before it makes one.
    vars(torch._compile)["getattr"] = find_undisturbed
    try:
        yield
    finally:
        del vars(torch._compile)["getattr"]


def _is_view(operator: Any) -> bool:
    """Whether it neither reads nor writes a value."""
    is_in_place = torch.Tag.inplace_view in operator.tags
    return bool(operator.is_view) or (
        is_in_place and not operator.__name__.startswith(("re", "set"))
    )


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")  # type: ignore[no-untyped-call]
    return Layout.of(tensor).tensor(storage)


def _is_float(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | complex)
