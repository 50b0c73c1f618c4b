"""The Open Inference Protocol's messages, to and from the bodies of its binary extension. No I/O.

Whether shapes, datatypes and sizes agree is for the worker to judge, as it does over HTTP.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from stoker.grpc._refusal import Refusal, refuse_too_many

# Each datatype's field of `contents`, and its letter for `struct`.
_LAYOUTS = {
    "BOOL": ("bool_contents", "?"),
    "INT8": ("int_contents", "b"),
    "INT16": ("int_contents", "h"),
    "INT32": ("int_contents", "i"),
    "INT64": ("int64_contents", "q"),
    "UINT8": ("uint_contents", "B"),
    "UINT16": ("uint_contents", "H"),
    "UINT32": ("uint_contents", "I"),
    "UINT64": ("uint64_contents", "Q"),
    "FP16": ("", "e"),
    "FP32": ("fp32_contents", "f"),
    "FP64": ("fp64_contents", "d"),
    "BYTES": ("bytes_contents", ""),
}
_VALUES_AT_ONCE = 2**16  # As objects, they take many times their size on the wire.
# Triton's client adds it to requests of a stream. Here each has one reply, which is the final one.
_NOT_FOR_THE_MODEL = "triton_enable_empty_final_response"


def write_request(request: Any) -> list[bytes]:
    """The JSON, and then each input's bytes."""
    tensors = request.inputs, request.outputs
    refuse_too_many(*map(len, (*tensors, request.raw_input_contents, request.parameters)))
    refuse_too_many(*(len(each.parameters) for group in tensors for each in group))
    raws = list(request.raw_input_contents)
    if not raws:
        raws = list(map(_from_contents, request.inputs))
    elif len(raws) != len(request.inputs) or any(x.contents.ListFields() for x in request.inputs):
        raise Refusal(400, "raw_input_contents needs one item for each input, and no `contents`.")
    head = {
        "id": request.id,
        "parameters": _values(request.parameters) | {"binary_data_output": True},
        "inputs": [
            {
                "name": each.name,
                "datatype": each.datatype,
                "shape": list(each.shape),
                "parameters": _values(each.parameters) | {"binary_data_size": len(raw)},
            }
            for each, raw in zip(request.inputs, raws, strict=True)
        ],
        "outputs": [
            {"name": each.name, "parameters": _values(each.parameters) | {"binary_data": True}}
            for each in request.outputs
        ],
    }
    return [msgspec.json.encode(head), *raws]


class _Output(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] = {}
    data: Any = None  # From TorchServe's kservev2 envelope, which writes only JSON.


class _Reply(msgspec.Struct):
    outputs: list[_Output]


def read_reply(body: bytes, json_bytes: int) -> dict[str, Any]:
    """The fields of a reply that hold its outputs."""
    outputs, raws, start = [], [], json_bytes
    try:
        for each in msgspec.json.decode(body[:json_bytes], type=_Reply).outputs:
            outputs.append({"name": each.name, "datatype": each.datatype, "shape": each.shape})
            if each.data is None:
                raws.append(body[start : (start := start + each.parameters["binary_data_size"])])
            else:
                raws.append(_pack(each.datatype, list(_flattened(each.data))))
    except (ValueError, LookupError, TypeError, OverflowError, struct.error) as error:
        raise Refusal(500, f"The handler's reply is not a list of tensors: {error}.") from None
    return {"outputs": outputs, "raw_output_contents": raws}


def _values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name in parameters
        for _, value in parameters[name].ListFields()
        if name != _NOT_FOR_THE_MODEL
    }


def _from_contents(tensor: Any) -> bytes:
    field, _ = _LAYOUTS.get(tensor.datatype, ("", ""))
    about = f"The input {tensor.name[:100]!r}, of the datatype {tensor.datatype[:100]!r},"
    if any(given.name != field for given, _ in tensor.contents.ListFields()):
        raise Refusal(400, f"{about} must be in {field or 'raw_input_contents'}.")
    try:
        return _pack(tensor.datatype, getattr(tensor.contents, field)) if field else b""
    except struct.error:
        raise Refusal(400, f"{about} has a value that is out of range.") from None


def _pack(datatype: str, values: Sequence[Any]) -> bytes:
    letter, packed = _LAYOUTS[datatype][1], bytearray()
    for start in range(0, len(values), _VALUES_AT_ONCE):
        part = values[start : start + _VALUES_AT_ONCE]
        if letter:
            packed += struct.pack(f"<{len(part)}{letter}", *part)
        else:
            packed += b"".join(len(x).to_bytes(4, "little") + x for x in map(_as_bytes, part))
    return bytes(packed)


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    return value.encode() if isinstance(value, str) else msgspec.json.encode(value)


def _flattened(data: Any) -> Iterator[Any]:
    if not isinstance(data, list):
        yield data
        return
    for item in data:
        yield from _flattened(item)
