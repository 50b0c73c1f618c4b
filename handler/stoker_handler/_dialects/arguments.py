"""Giving a request's values to the arguments that a saved model declares.

The *form* of an argument is one of:

- a dtype, or `torch.Tensor` for a tensor whose type is not known;
- `int`, `float`, `bool` or `str`;
- a list or a tuple of forms, or a dict of them, in which `...` stands for any other items;
- None, for what is passed on as it is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import torch

from stoker_handler._codecs import arrays
from stoker_handler._codecs.inference_requests import PARAMETERS, place_in
from stoker_handler._errors import BadInput

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Arguments:
    forms: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    positional_count: int = 0  # An exported program takes each only as it was passed at export.
    # Its metadata names each tensor, not each argument. This gives the arguments from those names.
    regroup: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def lone_tensor(self) -> Any:
        """The form of the only argument that must be given, if that is a tensor."""
        forms = [form for name, form in self.forms.items() if name not in self.defaults]
        return forms[0] if len(forms) == 1 and _is_tensor(forms[0]) else None

    def bind(self, data: Any, *, as_written: bool = False) -> Call:
        """With `as_written`, integers stay so in tensors of no known type. Else they are floats."""
        named = self._name(data)
        unknown = [repr(str(name)[:100]) for name in named if name not in self.forms]
        missing = [name for name in self.forms if name not in named and name not in self.defaults]
        if unknown or missing:
            fault = f"has no argument {unknown[0]}" if unknown else f"needs {missing[0]}"
            raise BadInput(f"The model {fault}. It takes {', '.join(self.forms)}.")
        values = {}
        for name, form in self.forms.items():
            try:
                is_left_out = name in self.defaults and named.get(name) is None
                values[name] = (
                    self.defaults[name] if is_left_out else fit(named[name], form, as_written)
                )
            except BadInput as error:
                raise BadInput(f"The model's argument {name}: {error}") from None
        return tuple(map(values.pop, list(values)[: self.positional_count])), values

    def _name(self, data: Any) -> dict[Any, Any]:
        names = list(self.forms)
        first = next((name for name in names if name not in self.defaults), (*names, "input")[0])
        if not isinstance(data, Mapping):
            return {first: data}
        named, parameters = dict(data), {}
        if PARAMETERS not in names and isinstance(named.get(PARAMETERS), dict):
            parameters = named.pop(PARAMETERS)
        if len(named) == 1 and "inputs" not in names and isinstance(named.get("inputs"), dict):
            named = named["inputs"]
        named = self.regroup(named)
        if isinstance(self.forms.get(first), dict) and not isinstance(named.get(first), dict):
            others = {name: named.pop(name) for name in names if name != first and name in named}
            named = {first: named, **others}
        elif not named.keys() & names:
            places = places_of(named)
            if places and max(places) < len(names):
                named = {names[place]: value for place, value in places.items()}
            elif len(named) == 1 and not places:
                named = {first: next(iter(named.values()))}
        if twice := named.keys() & parameters:
            raise BadInput(f"{min(twice)[:100]!r} is both an input and a parameter.")
        return named | parameters


def places_of(named: Mapping[str, Any]) -> dict[int, Any]:
    """The values by their places among the arguments, if each name gives a place of its own."""
    places = {
        place: value
        for name, value in named.items()
        if (place := place_in(str(name), is_alone=len(named) == 1)) is not None
    }
    return places if len(places) == len(named) else {}


def fit(value: Any, form: Any, as_written: bool = False) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = _decode(value)
    if form is None or (value is None and not _is_tensor(form)):
        return value
    if _is_tensor(form):
        return _to_tensor(value, None if form is torch.Tensor else form, as_written)
    if isinstance(form, dict):
        if not isinstance(value, Mapping) or not (... in form or value.keys() == form.keys()):
            keys = "" if ... in form else f" with the keys {', '.join(map(str, form))}"
            raise BadInput(f"It must be an object{keys}.")
        order = value if ... in form else form
        return {key: fit(value[key], form.get(key, form.get(...)), as_written) for key in order}
    if isinstance(form, list | tuple):
        if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
            raise BadInput("It must be a list.")
        forms = [form[0]] * len(value) if ... in form else form
        if len(forms) != len(value):
            raise BadInput(f"It must have {len(forms)} items, not {len(value)}.")
        items = (fit(*pair, as_written) for pair in zip(value, forms, strict=True))
        return getattr(form, "_make", type(form))(items)
    return _to_scalar(value, form)


def _is_tensor(form: Any) -> bool:
    return form is torch.Tensor or isinstance(form, torch.dtype)


def _to_tensor(value: Any, dtype: torch.dtype | None, as_written: bool) -> Any:
    if isinstance(value, bytes) and value:
        value = torch.frombuffer(bytearray(value), dtype=torch.uint8)
    if isinstance(value, torch.Tensor):
        return arrays.convert(value, dtype)
    if dtype:
        return arrays.to_dtype(value, dtype)
    if as_written and (array := arrays.to_array(value)).dtype.kind != "f":
        return torch.from_numpy(array)
    return arrays.to_float32(value)


def _to_scalar(value: Any, kind: type) -> Any:
    value = value.ravel().tolist() if isinstance(value, torch.Tensor) else value
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"{error}.") from None


def _decode(elements: Any) -> list[str]:
    try:
        return [each.decode() for each in elements.ravel()]
    except UnicodeDecodeError:
        raise BadInput("Its bytes are not text.") from None
