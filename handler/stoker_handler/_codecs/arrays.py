"""Arrays and tensors: from nested lists, and as NPY and safetensors. Nothing is ever pickled."""

import io
import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray

from stoker_handler._codecs.text import Body
from stoker_handler._errors import BadInput

_NUMBER_KINDS = "biuf"
_NPY_HEADER_LIMIT_BYTES = 10_000
_RAGGED = "The array is ragged: its rows differ in length or depth."
_NOT_NUMBERS = "The array holds something, such as null or text, that is not a number."


def holds_numbers(value: Any) -> bool:
    """Whether a JSON value is meant as a tensor, going by its first element."""
    while isinstance(value, list) and value:
        value = value[0]
    return value is None or isinstance(value, int | float | list)


def to_array(value: Any, *, may_be_empty: bool = False) -> NDArray[Any]:
    """A number, or nested lists of them, as an array of the type that holds them."""
    # Flattened here, since NumPy would make room for the longest string in every element.
    shape, items = [], [value]
    while (kinds := set(map(type, items))) == {list}:
        if len(lengths := set(map(len, items))) > 1:
            raise BadInput(_RAGGED)
        shape.append(lengths.pop())
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    if list in kinds:
        raise BadInput(_RAGGED)
    if kinds & {str, bytes, dict, type(None)}:
        raise BadInput(_NOT_NUMBERS)
    try:
        array = np.asarray(items if shape else value)
        array = array.reshape(*shape, *array.shape[1:]) if shape else array
    except ValueError:
        raise BadInput(_RAGGED) from None
    if array.dtype.kind not in _NUMBER_KINDS:
        raise BadInput(_NOT_NUMBERS)
    if not (array.size or may_be_empty):
        raise BadInput("The array is empty.")
    return array


def to_float32(value: Any) -> torch.Tensor:
    array = to_array(value)
    with np.errstate(over="ignore"):  # Before 1.24, NumPy would not raise anyway.
        rounded = array.astype(np.float32)
    if (infinite := np.isinf(rounded)).any() and np.isfinite(array[infinite]).any():
        raise BadInput("A number is too large for float32.")
    return torch.from_numpy(rounded)


def to_dtype(value: Any, dtype: torch.dtype, *, may_be_empty: bool = False) -> torch.Tensor:
    """Numbers as a tensor of that type, if they fit it."""
    numbers = to_array(value, may_be_empty=may_be_empty)
    name = str(dtype).removeprefix("torch.")
    if dtype is torch.uint64 and numbers.dtype.kind == "f":  # As large and small ones together are.
        with suppress(OverflowError, ValueError):
            unsigned = np.array(value, np.uint64)
            numbers = unsigned if np.array_equal(unsigned, numbers) else numbers
    if dtype.is_floating_point:
        exact = torch.from_numpy(numbers.astype(np.float64, copy=False))
        tensor = exact.to(dtype)
        fits = not (tensor.isinf() & exact.isfinite()).any()
    else:
        with np.errstate(invalid="ignore"):
            whole = numbers.astype(name)
        is_exact = numbers.dtype.kind != "f" or np.abs(numbers).max(initial=0) <= 2**53
        tensor, fits = torch.from_numpy(whole), is_exact and np.array_equal(whole, numbers)
    if not fits:
        raise BadInput(f"A number does not fit {name}.")
    return tensor


def convert(tensor: Any, dtype: torch.dtype | None) -> Any:
    """Floats become the type that a model takes, unless that would drop a fraction."""
    is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    if not (dtype and is_float) or tensor.dtype == dtype:
        return tensor
    converted = tensor.to(dtype)
    if dtype.is_floating_point:
        if (converted.isinf() & tensor.isfinite()).any():
            raise BadInput(f"A number is too large for the model's {dtype}.")
        return converted
    if not torch.equal(converted.to(tensor.dtype), tensor):
        return tensor
    exact_below = int(2 / torch.finfo(tensor.dtype).eps)
    if (tensor.abs() >= exact_below).any():
        raise BadInput(
            f"Whole numbers from {exact_below:,} on are rounded when they are read as "
            f"{tensor.dtype}. Send them as integers, in NPY or safetensors."
        )
    return converted


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise BadInput(f"An array of {array.dtype} cannot be made a tensor.") from None


def to_numpy(value: Any) -> NDArray[Any]:
    """Raises TypeError or ValueError for anything that only a pickle could hold."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = list(map(to_numpy, value))
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"a {type(value).__name__} of this kind is not an array")
    return array


def read_npy(body: Body) -> NDArray[Any]:
    stream = io.BytesIO(body[:_NPY_HEADER_LIMIT_BYTES])
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
    except Exception:  # The header is a Python literal, and its parser raises many things.
        raise BadInput("The body is not an NPY file, as numpy.save writes.") from None
    if dtype.hasobject:
        raise BadInput("The NPY file holds pickled objects, which are never loaded.")
    declared_bytes, sent_bytes = math.prod(shape) * dtype.itemsize, len(body) - stream.tell()
    if declared_bytes != sent_bytes or min(shape, default=1) < 0:
        raise BadInput(
            f"The NPY header declares {dtype} of shape {shape}, which is {declared_bytes} bytes, "
            f"but {sent_bytes} follow it."
        )
    if not sent_bytes:
        raise BadInput("The array is empty.")
    try:
        flat = np.frombuffer(body, dtype, offset=stream.tell())
        array = flat.reshape(shape, order="F" if is_fortran else "C")
    except (TypeError, ValueError) as error:
        raise BadInput(f"The NPY header is not usable: {error}.") from None
    return np.require(array, dtype.newbyteorder("="), ["C", "A", "W"])


def write_npy(value: Any) -> bytes:
    stream = io.BytesIO()
    np.save(stream, to_numpy(value), allow_pickle=False)
    return stream.getvalue()


def write_raw(value: Any) -> bytes:
    array = to_numpy(value)
    if array.dtype.kind == "U":  # It would come out as padded UTF-32.
        raise TypeError("an array of text has no raw values")
    return array.tobytes()


def read_safetensors(body: Body) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        # The library checks every declared size against the body before it allocates.
        tensors = load(bytes(body))
    except (SafetensorError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise BadInput(f"The body is not a usable safetensors file: {error}") from None
    if not tensors or not all(tensor.numel() for tensor in tensors.values()):
        raise BadInput("The safetensors file, or a tensor in it, is empty.")
    return tensors


def write_safetensors(value: Any) -> bytes:
    """A mapping keeps its names. Anything else is called `output`, or `output_0` and so on."""
    from safetensors.torch import save

    if isinstance(value, tuple):
        value = {f"output_{index}": item for index, item in enumerate(value)}
    named = value if isinstance(value, Mapping) else {"output": value}
    return save({str(name): _own_tensor(item) for name, item in named.items()})


def _own_tensor(value: Any) -> torch.Tensor:
    """safetensors refuses views, and tensors that share memory."""
    tensor = value if isinstance(value, torch.Tensor) else torch.tensor(to_numpy(value).copy())
    return tensor.detach().to("cpu", copy=True).contiguous()
