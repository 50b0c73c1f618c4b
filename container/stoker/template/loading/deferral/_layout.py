"""All of a tensor but its storage, so that one like it can be made on another device."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(tensor.dtype, *place, tensor.requires_grad, tensor.is_leaf)

    def view(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)

    def tensor(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """With autograd's flags too, by which torch chooses kernels and refuses changes."""
        tensor = self.view(storage)
        return tensor.requires_grad_(self.requires_grad) if self.is_leaf else put_in_a_graph(tensor)


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor


def put_in_a_graph(tensor: torch.Tensor) -> torch.Tensor:
    """As if it had been computed from a parameter. A backward pass through it raises."""
    with torch.enable_grad():
        _Computed.apply(tensor, torch.empty(0, device="cpu", requires_grad=True))  # type: ignore[no-untyped-call]
    return tensor


def leaves(values: Any, named: dict[str, Any] | None = None) -> list[Any]:
    """What is in a call's arguments or its result, however its lists and tuples are nested."""
    found = []
    for each in (values, *(named or {}).values()):
        is_nested = isinstance(each, list | tuple)
        found += [leaf for part in each for leaf in leaves(part)] if is_nested else [each]
    return found


def tensors_in(values: Any, named: dict[str, Any] | None = None) -> list[torch.Tensor]:
    """Each only once."""
    found = {id(each): each for each in leaves(values, named) if isinstance(each, torch.Tensor)}
    return list(found.values())


def substitute(value: Any, replacement: Callable[[Any], Any]) -> Any:
    """A copy of the nesting, with each leaf replaced."""
    if type(value) is dict:
        return {key: substitute(each, replacement) for key, each in value.items()}
    if isinstance(value, list | tuple):
        parts = [substitute(each, replacement) for each in value]
        return getattr(value, "_make", type(value))(parts)
    return replacement(value)
