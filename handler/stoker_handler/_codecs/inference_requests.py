"""Reading a request of the Open Inference Protocol, with its binary tensor extension."""

import math
import re
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch

from stoker_handler._codecs.arrays import to_dtype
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
PARAMETERS = "parameters"
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_MOST_EMPTY_CELLS = 2**24  # No bytes vouch for the other axes of an empty tensor.
_NUMBERED = re.compile(r"(.*__|(?:in|out)put_?)(\d{1,3})", re.IGNORECASE)


class NamedTensors(dict[str, Any]):
    """A tensor for each name, or for BYTES an array of `bytes`. And any `parameters`, as a dict."""


class _Parameters(msgspec.Struct, forbid_unknown_fields=True):
    """Those that the protocol itself gives a meaning."""

    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    content_type: Literal["np", "str"] = "np"  # MLServer's clients mark plain tensors so.
    timeout: float = 0
    priority: int = 0
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    classification: int = 0
    shared_memory_region: str | None = None
    shared_memory_byte_size: int = 0
    shared_memory_offset: int = 0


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


def place_in(name: str, *, is_alone: bool = False) -> int | None:
    """The number in a name such as INPUT__1 or output_1. Alone, the second may count from 1."""
    match = _NUMBERED.fullmatch(name)
    return int(match[2]) if match and (match[1].endswith("__") or not is_alone) else None


def read_inference_request(body: Body, json_bytes: int) -> tuple[NamedTensors, InferenceRequest]:
    """The inputs, and the rest of the request."""
    sent, for_the_model = _without_nulls(read_json(body[:json_bytes]) if body else {}), {}
    if isinstance(sent, dict) and isinstance(parameters := sent.get(PARAMETERS), dict):
        names = [name for name in parameters if name not in _Parameters.__struct_fields__]
        for_the_model = {name: parameters.pop(name) for name in names}
    try:
        request = msgspec.convert(sent, InferenceRequest)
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
            if each.name == PARAMETERS:
                raise BadInput("that name is kept for the request's parameters.")
            tensors[each.name], rest = _read_input(each, rest[:size_bytes]), rest[size_bytes:]
        except BadInput as error:
            raise BadInput(f"The input {each.name[:100]!r}: {error}") from None
    if for_the_model:
        tensors[PARAMETERS] = for_the_model
    request.inputs = None
    return tensors, request


def _without_nulls(value: Any) -> Any:
    """Typed clients write null for each member that they have not set."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    members = ((name, item) for name, item in value.items() if item is not None)
    return {name: item if name == "data" else _without_nulls(item) for name, item in members}


def _read_input(given: _Input, data: memoryview) -> Any:
    is_binary, count = given.parameters.binary_data_size is not None, math.prod(given.shape)
    if is_binary == (given.data is not None):
        raise BadInput("it must have either `data` or `binary_data_size`.")
    if not count and math.prod(filter(None, given.shape)) > _MOST_EMPTY_CELLS:
        raise BadInput("it is empty, and its other axes are too long.")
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
    elif not count:
        flat = torch.empty(0, dtype=dtype)
    elif dtype is torch.bool:
        flat = torch.frombuffer(bytearray(data), dtype=torch.uint8) != 0
    else:
        flat = torch.frombuffer(bytearray(data), dtype=dtype)
    if len(flat) != count:
        raise BadInput(f"its shape has {count} elements, but its data has {len(flat)}.")
    return flat.reshape(given.shape)


def _from_numbers(data: Any, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    tensor = to_dtype(data, dtype, may_be_empty=True)
    if tensor.ndim > 1 and tensor.numel() and list(tensor.shape) != shape:
        raise BadInput(f"its data is nested as {list(tensor.shape)}, which is not its shape.")
    return tensor.ravel()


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
