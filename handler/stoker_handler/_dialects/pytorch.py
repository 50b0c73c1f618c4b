"""The defaults of AWS's PyTorch toolkit: bodies become tensors, and the model is called on them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stoker_handler import _media_types as types
from stoker_handler._codecs import arrays
from stoker_handler._codecs.csv_numbers import read_numbers
from stoker_handler._codecs.images import image_to_tensor, read_image
from stoker_handler._codecs.inference_requests import NamedTensors
from stoker_handler._codecs.json_ import Lines, read_json, read_json_lines
from stoker_handler._context import Context
from stoker_handler._dialects.defaults import NUMBERS_DIFFER, Defaults
from stoker_handler._dialects.model_files import ModelFile, find_model_file
from stoker_handler._dialects.pipelines import call_pipeline
from stoker_handler._dialects.script import Script
from stoker_handler._dialects.tensor_batches import TensorBatcher
from stoker_handler._errors import BadInput
from stoker_handler._protocol import HandlerRequest

_WANTS_INDICES = re.compile(r"argument #\d 'indices'|tensors used as indices must be")
_NUMBERED_INPUT = re.compile(r".*__(\d{1,3})")  # Triton's way to name an argument by its place.
_WANTS_WEIGHTS_TYPE = re.compile(r"[Tt]ype\b")
# How torch, its exported programs and AOTInductor say that an input does not fit the model.
_MISFITS = re.compile(
    r"shapes cannot be multiplied|size mismatch|must match the size of|is invalid for input of size"
    r"|[Ee]xpected (\dD|input|more than)|Dimension out of range|index out of range in self"
    r"|must have the same dtype|expected (m1 and m2|scalar type)|Input type \(|Guard failed"
    r"|argument #\d 'indices'|Kernel size can't be greater|Output size is too small"
    r"|forward\(\) (is missing|missing|got an unexpected|expected a|takes)|kwarg keyword mismatch"
    r"|Trying to flatten user inputs|Unknown keyword argument|input_handles\[|dtype mismatch"
    r"|which is not in the valid range"
)


class PyTorchDefaults(Defaults):
    dialect = "pytorch"
    can_batch = True
    _readable = (
        types.JSON,
        types.JSON_LINES_TYPES[0],
        types.CSV,
        types.NPY,
        types.SAFETENSORS_TYPES[0],
        "image/*",
        types.BINARY,
    )

    def __init__(self, folder: Path, script: Script) -> None:
        super().__init__(folder, script)
        self._file: ModelFile | None = None
        if "model_fn" not in script:
            self._file = find_model_file(folder, script.path)
            self.can_preload = self._file.can_preload
        self._device: torch.device | None = None  # None on a CPU, where nothing needs moving.
        self._float_type: torch.dtype | None = None
        # Learnt from the model's complaints: the types that it wants in place of those sent.
        self._conversions: dict[frozenset[torch.dtype], tuple[torch.dtype, ...]] = {}
        self._batcher = TensorBatcher()

    def preload(self) -> None:
        assert self._file
        self._file.preload()

    def load(self, context: Context) -> Any:
        assert self._file
        return self._file.load(context.device)

    def adopt(self, model: Any, context: Context) -> None:
        self._device = None if context.device.type == "cpu" else context.device
        if self.calls_model and isinstance(model, torch.nn.Module):
            model.to(context.device)
            with suppress(NotImplementedError):  # An exported program's mode is fixed.
                model.eval()
            kinds = {each.dtype for each in model.parameters() if each.is_floating_point()}
            if len(kinds) == 1 and not (self._file and self._file.declares_types):
                self._float_type = kinds.pop()

    def read(self, request: HandlerRequest) -> Any:
        return self._to_device(self._decode(request))

    def take_tensors(self, tensors: NamedTensors) -> Any:
        if not self.calls_model:
            return self._to_device(dict(tensors))
        for name, value in tensors.items():
            if not isinstance(value, torch.Tensor):
                raise BadInput(f"The input {name[:100]!r} is BYTES, which only a predict_fn takes.")
        return tensors.popitem()[1] if len(tensors) == 1 else tensors

    def signature(self) -> dict[str, Any]:
        return self._file.signature if self._file else {}

    def _decode(self, request: HandlerRequest) -> Any:
        body, content_type = request.body, request.header("Content-Type")
        media_type = types.bare_type(content_type)
        if types.is_json(media_type):
            value = read_json(body, content_type)
            if not arrays.holds_numbers(value):
                return value
            self.note_doubt(NUMBERS_DIFFER)
            return arrays.to_float32(value)
        if media_type in types.JSON_LINES_TYPES:
            lines = read_json_lines(body, content_type, every_line_counts=self._every_line_counts)
            request.record_count = len(lines.records)
            # Any row of numbers decides, so that text in the first one is refused like the rest.
            first = next((each for each in lines.records if _is_row(each)), lines.records[0])
            return _stack(lines) if arrays.holds_numbers(first) else lines
        if media_type == types.CSV:
            numbers = read_numbers(body, content_type, every_line_counts=self._every_line_counts)
            request.record_count = len(numbers)
            return arrays.to_float32(numbers)
        if media_type == types.NPY:
            self.note_doubt(NUMBERS_DIFFER)
            return arrays.to_tensor(arrays.read_npy(body))
        if media_type in types.SAFETENSORS_TYPES:
            return arrays.read_safetensors(body)
        if types.is_image_type(media_type):
            self.note_doubt(
                "An image is a tensor in the pytorch dialect, and a Pillow image under `inputs` "
                "in the huggingface dialect."
            )
            return image_to_tensor(read_image(body))
        if media_type == types.BINARY:
            return bytes(body)
        raise self._unreadable(content_type)

    def predict(self, data: Any, model: Any) -> Any:
        if not (self._file or isinstance(model, torch.nn.Module)):
            with torch.no_grad():
                return call_pipeline(model, data)
        data = self._to_arguments(data)
        try:
            return self._forward(data, model)
        except Exception as error:
            if _MISFITS.search(reason := _reason_of(error)):
                raise BadInput(f"The model cannot take {_describe(data)}: {reason}") from error
            raise

    def predict_batch(self, items: list[Any], model: Any) -> list[Any]:
        return self._batcher.predict(items, lambda data: self.predict(data, model))

    def _to_arguments(self, data: Any) -> Any:
        """A script's own `input_fn` may give anything. Only a file's model must have tensors."""
        if isinstance(data, torch.Tensor | NamedTensors) or not self._file:
            return data
        if isinstance(data, bytes) and data:
            return torch.frombuffer(bytearray(data), dtype=torch.uint8)
        if not isinstance(data, Mapping):
            return arrays.to_float32(data) if isinstance(data, list | str | bytes) else data
        named = {
            name: value if isinstance(value, torch.Tensor) else arrays.to_float32(value)
            for name, value in data.items()
        }
        return named.popitem()[1] if len(named) == 1 else named

    def _forward(self, data: Any, model: Any) -> Any:
        """Floats are converted only once the model has complained of their type.

        One that takes them as they are may make ids of them, which 16 bits would round.
        """
        data = self._to_device(data)
        kinds = _types_in(data)
        wanted = self._conversions.get(kinds, ())
        while True:
            fitted = _fit(data, wanted) if wanted else data
            if kinds not in self._conversions:  # It may change its input before it complains.
                fitted = _map_tensors(fitted, torch.clone)
            try:
                with torch.no_grad():
                    prediction = self._call(model, fitted)
            except (RuntimeError, IndexError, ValueError) as error:
                dtype = self._type_asked_for(error)
                if dtype is None or dtype in wanted or kinds <= {dtype}:
                    raise
                wanted = (*wanted, dtype)
            else:
                self._conversions[kinds] = wanted
                return prediction

    def _call(self, model: Any, data: Any) -> Any:
        if type(data) is NamedTensors:
            numbered = [_NUMBERED_INPUT.fullmatch(name) for name in data]
            if all(numbered):
                order = sorted((int(each[1]), each[0]) for each in numbered if each)
                return model(*(data[name] for _, name in order))
            if not self._file:
                return model(**data)
        return self._file.call(model, data) if self._file else model(data)

    def _type_asked_for(self, error: Exception) -> torch.dtype | None:
        reason = _reason_of(error)
        if _WANTS_INDICES.search(reason):
            return torch.int64
        return self._float_type if _WANTS_WEIGHTS_TYPE.search(reason) else None

    def _to_device(self, data: Any) -> Any:
        if self._device is None:
            return data
        if hasattr(data, "to"):  # Also a tokenizer's output, a packed sequence or a graph.
            return data.to(self._device)
        return _map_tensors(data, lambda tensor: tensor.to(self._device))


def _reason_of(error: Exception) -> str:
    """TorchScript puts its own traceback first, and the error last."""
    return str(error).strip().rpartition("\nRuntimeError: ")[2]


def _types_in(data: Any) -> frozenset[torch.dtype]:
    values = data.values() if isinstance(data, dict) else [data]
    return frozenset(each.dtype for each in values if isinstance(each, torch.Tensor))


def _fit(data: Any, wanted: tuple[torch.dtype, ...]) -> Any:
    """Whole numbers are taken out first, while they are still exact."""
    for dtype in sorted(wanted, key=lambda each: each.is_floating_point):
        data = _map_tensors(data, partial(arrays.convert, dtype=dtype))
    return data


def _is_row(record: Any) -> bool:
    return isinstance(record, list) and bool(record) and arrays.holds_numbers(record)


def _stack(lines: Lines) -> torch.Tensor:
    """Lines of numbers are the rows of one tensor, as in CSV."""
    with suppress(BadInput):
        return arrays.to_float32(lines.records)
    first = None
    for record, number in zip(*lines, strict=True):
        try:
            shape = tuple(arrays.to_float32(record).shape)
        except BadInput as error:
            raise BadInput(f"Line {number}: {error}") from None
        if shape != (first := shape if first is None else first):
            raise BadInput(
                f"Line {number} has shape {shape}, but line {lines.numbers[0]} has {first}."
            )
    return arrays.to_float32(lines.records)


def _map_tensors(data: Any, convert: Any) -> Any:
    if isinstance(data, torch.Tensor):
        return convert(data)
    if isinstance(data, dict):
        mapped = {k: convert(v) if isinstance(v, torch.Tensor) else v for k, v in data.items()}
        return NamedTensors(mapped) if type(data) is NamedTensors else mapped
    return data


def _describe(data: Any) -> str:
    if isinstance(data, torch.Tensor):
        return f"{str(data.dtype).removeprefix('torch.')} of shape {tuple(data.shape)}"
    if isinstance(data, dict):
        return ", ".join(f"{name} as {_describe(value)}" for name, value in data.items()) or "{}"
    return f"a {type(data).__name__}"
