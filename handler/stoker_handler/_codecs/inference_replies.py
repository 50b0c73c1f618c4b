"""Writing a prediction as a reply of the Open Inference Protocol."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import torch

from stoker_handler._codecs.arrays import to_array, to_numpy
from stoker_handler._codecs.inference_requests import (
    BYTES,
    DATATYPES,
    InferenceRequest,
    Tensor,
    place_in,
)
from stoker_handler._codecs.json_ import write_json
from stoker_handler._errors import BadInput, NotAcceptable

NAMES_OF_DATATYPES = {dtype: name for name, dtype in DATATYPES.items()}


def write_inference_reply(
    prediction: Any, request: InferenceRequest, model_name: str
) -> tuple[bytes, list[bytes]]:
    """The JSON, and the bytes of each binary output."""
    if isinstance(prediction, Iterator):
        raise NotAcceptable("The model streams its answer. Call it at /invocations.")
    named = name_outputs(prediction, [each.name for each in request.outputs or ()])
    outputs, binary = [], []
    for wanted in request.outputs or map(Tensor, named):
        if wanted.name not in named:
            raise BadInput(f"There is no output {wanted.name[:100]!r}, only {', '.join(named)}.")
        value = _as_tensor(named[wanted.name])
        is_tensor = isinstance(value, torch.Tensor)
        datatype = NAMES_OF_DATATYPES[value.dtype] if is_tensor else BYTES
        output: dict[str, Any] = {"name": wanted.name, "datatype": datatype}
        is_binary = wanted.parameters.binary_data
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            binary.append(_to_bytes(value))
            output["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            output["data"] = msgspec.Raw(write_json(value.ravel() if is_tensor else _texts(value)))
        outputs.append(output | {"shape": list(value.shape)})
    head = {"model_name": model_name, **({} if request.id is None else {"id": request.id})}
    return msgspec.json.encode(head | {"outputs": outputs}), binary


def name_outputs(prediction: Any, wanted: list[str]) -> dict[str, Any]:
    """Names decide, or the numbers in them. The order in which a caller asks never does."""
    is_list = isinstance(prediction, list) and bool(prediction)
    if is_list and all(isinstance(each, Mapping) for each in prediction):  # As pipelines give.
        names = dict.fromkeys(name for each in prediction for name in each)
        return {str(name): [each.get(name) for each in prediction] for name in names}
    if isinstance(prediction, Mapping):
        return {str(name): value for name, value in prediction.items() if value is not None}
    is_several = is_list and all(isinstance(each, torch.Tensor) for each in prediction)
    values = list(prediction) if is_several or isinstance(prediction, tuple) else [prediction]
    numbered = [f"output_{place}" for place in range(len(values))]
    is_bare = not (is_several or isinstance(prediction, tuple))
    own = getattr(prediction, "_fields", ["output"] if is_bare else numbered)
    named = dict(zip(own, values, strict=True))
    for name in wanted:
        is_alone = len(values) == len(wanted) == 1 and not hasattr(prediction, "_fields")
        place = place_in(name, is_alone=is_alone)
        if is_alone and not place:
            return {name: values[0]}
        if place is not None and place < len(values):
            named.setdefault(name, values[place])
    return named


def _as_tensor(value: Any) -> Any:
    """A tensor, or else an array of `bytes`, in which whatever is not text is JSON."""
    if not isinstance(value, torch.Tensor | bytes | bytearray | memoryview):
        with suppress(TypeError, ValueError):
            value = _to_tensor(value)
    if isinstance(value, torch.Tensor):
        if value.dtype not in NAMES_OF_DATATYPES:
            raise NotAcceptable(f"The protocol has no datatype for {value.dtype}.")
        return value.detach().cpu()
    shape = value.shape if isinstance(value, np.ndarray) else None
    items = value.ravel().tolist() if shape else value if isinstance(value, list) else [value]
    return np.array(list(map(_element, items)), object).reshape(shape or len(items))


def _to_tensor(value: Any) -> torch.Tensor:
    if type(value) is not list:
        return torch.tensor(to_numpy(value).copy())
    if not (value and all(isinstance(each, torch.Tensor) for each in value)):
        return torch.tensor(to_array(value, may_be_empty=True))
    if len({each.shape for each in value}) > 1:
        raise ValueError("its tensors differ in shape")
    return torch.stack(value)


def _element(item: Any) -> bytes:
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    return item.encode(errors="replace") if isinstance(item, str) else write_json(item)


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        flat = value.ravel().clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return b"".join(len(each).to_bytes(4, "little") + each for each in value.ravel())


def _texts(value: Any) -> list[str]:
    try:
        return [each.decode() for each in value.ravel()]
    except UnicodeDecodeError:
        raise NotAcceptable("An output's bytes are not text. Ask for it as binary data.") from None
