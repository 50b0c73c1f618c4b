"""Reading a request of the Open Inference Protocol, with its binary tensor extension."""

import math
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import numpy as np
import torch

from stoker_handler._codecs.arrays import to_array
from stoker_handler._codecs.json_ import read_json
from stoker_handler._codecs.text import Body
from stoker_handler._errors import BadInput
from stoker_handler._open_inference import NO_INPUTS

DATATYPES = {
    "BOOL": torch.bool,
    **{f"UINT{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
}
BYTES = "BYTES"
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class NamedTensors(dict[str, Any]):
    """A tensor for each name, or for BYTES an array of `bytes`."""


class _Parameters(msgspec.Struct):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str | None = None


class Tensor(msgspec.Struct):
    name: str
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class _Input(Tensor, kw_only=True):
    shape: Annotated[list[_Size], msgspec.Meta(max_length=32)]
    datatype: str
    data: Any = None


class InferenceRequest(msgspec.Struct):
    id: str | None = None
    inputs: list[_Input] | None = None
    outputs: list[Tensor] | None = None
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


def read_inference_request(body: Body, json_bytes: int) -> tuple[NamedTensors, InferenceRequest]:
    """The inputs, and the rest of the request."""
    try:
        request = msgspec.convert(read_json(body[:json_bytes]) if body else {}, InferenceRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"This is not an inference request: {error}.") from None
    if not request.inputs:
        raise BadInput(NO_INPUTS)
    for each in (*request.inputs, *(request.outputs or ())):
        if each.parameters.classification or each.parameters.shared_memory_region:
            raise BadInput("Stoker has neither the classification nor the shared memory extension.")
    declared_bytes = sum(each.parameters.binary_data_size or 0 for each in request.inputs)
    if declared_bytes != (sent_bytes := len(body) - json_bytes):
        raise BadInput(
            f"The inputs declare {declared_bytes} bytes, but {sent_bytes} follow the JSON."
        )
    tensors, rest = NamedTensors(), memoryview(body)[json_bytes:]
    for each in request.inputs:
        size_bytes = each.parameters.binary_data_size or 0
        try:
            if each.name in tensors:
                raise BadInput("it is given twice.")
            tensors[each.name], rest = _read_input(each, rest[:size_bytes]), rest[size_bytes:]
        except BadInput as error:
            raise BadInput(f"The input {each.name[:100]!r}: {error}") from None
    request.inputs = None
    return tensors, request


def _read_input(given: _Input, data: memoryview) -> Any:
    is_binary, count = given.parameters.binary_data_size is not None, math.prod(given.shape)
    if is_binary == (given.data is not None):
        raise BadInput("it must have either `data` or `binary_data_size`.")
    if not count:
        raise BadInput("it is empty.")
    flat: Any
    if given.datatype == BYTES:
        flat = np.array(_split_bytes(data) if is_binary else _encode_texts(given.data), object)
    elif not (dtype := DATATYPES.get(given.datatype)):
        raise BadInput(f"its datatype must be one of {', '.join(DATATYPES)} and {BYTES}.")
    elif not is_binary:
        flat = _from_numbers(given.data, dtype, given.shape)
    elif len(data) != count * dtype.itemsize:
        raise BadInput(
            f"its shape and datatype take {count * dtype.itemsize} bytes, not {len(data)}."
        )
    elif dtype is torch.bool:
        flat = torch.frombuffer(bytearray(data), dtype=torch.uint8) != 0
    else:
        flat = torch.frombuffer(bytearray(data), dtype=dtype)
    if len(flat) != count:
        raise BadInput(f"its shape has {count} elements, but its data has {len(flat)}.")
    return flat.reshape(given.shape)


def _from_numbers(data: Any, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    numbers = to_array(data)
    if dtype is torch.uint64 and numbers.dtype.kind == "f":  # As large and small ones together are.
        with suppress(OverflowError, ValueError):
            unsigned = np.array(data, np.uint64)
            numbers = unsigned if np.array_equal(unsigned, numbers) else numbers
    if numbers.ndim > 1 and list(numbers.shape) != shape:
        raise BadInput(f"its data is nested as {list(numbers.shape)}, which is not its shape.")
    if dtype.is_floating_point:
        exact = torch.from_numpy(numbers.astype(np.float64).ravel())
        tensor = exact.to(dtype)
        fits = not (tensor.isinf() & exact.isfinite()).any()
    else:
        with np.errstate(invalid="ignore"):
            whole = numbers.astype(str(dtype).removeprefix("torch.")).ravel()
        is_exact = numbers.dtype.kind != "f" or np.abs(numbers).max() <= 2**53
        tensor, fits = torch.from_numpy(whole), is_exact and np.array_equal(whole, numbers.ravel())
    if not fits:
        raise BadInput("it has a number that does not fit its datatype.")
    return tensor


def _split_bytes(data: memoryview) -> list[bytes]:
    """Each element follows its length."""
    elements, start = [], 0
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        if end > len(data):
            raise BadInput("an element runs past the end of its bytes.")
        elements.append(bytes(data[start + 4 : end]))
        start = end
    return elements


def _encode_texts(data: Any) -> list[bytes]:
    if isinstance(data, list):
        return [element for item in data for element in _encode_texts(item)]
    if not isinstance(data, str):
        raise BadInput("its data must be strings.")
    return [data.encode(errors="replace")]
