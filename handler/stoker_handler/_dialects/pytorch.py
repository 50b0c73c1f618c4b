"""The defaults of AWS's PyTorch toolkit: bodies become tensors, and the model is called on them."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stoker_handler import _media_types as types
from stoker_handler._codecs import arrays
from stoker_handler._codecs.batch_rows import start_batch_rows
from stoker_handler._codecs.csv_numbers import read_numbers
from stoker_handler._codecs.images import image_to_tensor, read_image
from stoker_handler._codecs.inference_requests import PARAMETERS, NamedTensors
from stoker_handler._codecs.json_ import Lines, read_json, read_json_lines
from stoker_handler._context import Context
from stoker_handler._dialects.arguments import Arguments, Call, fit, places_of
from stoker_handler._dialects.defaults import NUMBERS_DIFFER, Defaults
from stoker_handler._dialects.model_files import ModelFile, find_model_file
from stoker_handler._dialects.pipelines import call_pipeline
from stoker_handler._dialects.script import Script
from stoker_handler._dialects.snapshots import snapshot
from stoker_handler._dialects.tensor_batches import TensorBatcher
from stoker_handler._errors import BadInput
from stoker_handler._protocol import HandlerRequest

_WANTS_INDICES = re.compile(r"argument #\d 'indices'|tensors used as indices must be")
_REFUSES_FLOATS = re.compile(r"\b(Float|float)(Tensor|Type|32)?\b")
_WANTS_WEIGHTS_TYPE = re.compile(r"[Tt]ype\b")
# How torch, its exported programs and AOTInductor say that an input does not fit the model.
_MISFITS = re.compile(
    r"shapes cannot be multiplied|size mismatch|must match the size of|is invalid for input of size"
    r"|[Ee]xpected (\dD|input|more than)|Dimension out of range|index out of range in self"
    r"|must have the same dtype|expected (m1 and m2|scalar type)|Input type \(|Guard failed"
    r"|argument #\d 'indices'|Kernel size can't be greater|Output size is too small"
    r"|forward\(\) (is missing|missing|got an unexpected|expected a|takes)|kwarg keyword mismatch"
    r"|Trying to flatten user inputs|Unknown keyword argument|input_handles\[|dtype mismatch"
    r"|which is not in the valid range|Expected a value of type|got multiple values"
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
        self._conversions: dict[object, tuple[torch.dtype, ...]] = {}
        self._arguments: Arguments | None = None
        self._read_numbers: Callable[[Any], Any] = arrays.to_float32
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
            self._arguments = self._file.arguments(model) if self._file else None
            form = self._arguments.lone_tensor if self._arguments else torch.Tensor
            if form is torch.Tensor and self._float_type is torch.float64:
                form = torch.float64
            self._read_numbers = partial(fit, form=form) if form else _as_lists

    def read(self, request: HandlerRequest) -> Any:
        return self._to_device(self._decode(request))

    def take_tensors(self, tensors: NamedTensors) -> Any:
        return tensors if self.calls_model else self._to_device(dict(tensors))

    def signature(self) -> dict[str, Any]:
        return self._file.signature if self._file else {}

    def _decode(self, request: HandlerRequest) -> Any:
        body, content_type = request.body, request.header("Content-Type")
        media_type = types.bare_type(content_type)
        if types.is_json(media_type):
            value = read_json(body, content_type)
            if not arrays.holds_numbers(value):
                return value
            self.refuse_in_doubt(NUMBERS_DIFFER)
            if self._arguments and not self._arguments.lone_tensor:
                return value
            return self._read_numbers(value)
        if media_type in types.JSON_LINES_TYPES:
            lines = read_json_lines(body, content_type, start_batch_rows(request))
            request.record_count = len(lines.records)
            if not lines.records:
                return lines
            # Any row of numbers decides, so that text in the first one is refused like the rest.
            first = next((each for each in lines.records if _is_row(each)), lines.records[0])
            return _stack(lines, self._read_numbers) if arrays.holds_numbers(first) else lines
        if media_type == types.CSV:
            numbers = read_numbers(body, content_type, start_batch_rows(request))
            request.record_count = len(numbers)
            return self._read_numbers(numbers) if len(numbers) else Lines([], ())
        if media_type == types.NPY:
            self.refuse_in_doubt(NUMBERS_DIFFER)
            return arrays.to_tensor(arrays.read_npy(body))
        if media_type in types.SAFETENSORS_TYPES:
            return arrays.read_safetensors(body)
        if types.is_image_type(media_type):
            self.refuse_in_doubt(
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
                return self._call_function(model, data)
        call = self._bind(data, model)
        try:
            try:
                return self._forward(call, model)
            except RuntimeError as error:
                # TorchScript declares no tensor's type. The caller's spelling may tell it.
                if not (self._arguments and _REFUSES_FLOATS.search(_reason_of(error))):
                    raise
                as_written = self._arguments.bind(data, as_written=True)
                if _types_in(as_written) == _types_in(call):
                    raise
            return self._forward(as_written, model)
        except Exception as error:
            if _MISFITS.search(reason := _reason_of(error)):
                raise BadInput(f"The model cannot take {_describe(call)}: {reason}") from error
            raise

    def predict_batch(self, items: list[Any], model: Any) -> list[Any]:
        return self._batcher.predict(items, lambda data: snapshot(self.predict(data, model)))

    def _call_function(self, function: Any, data: Any) -> Any:
        if type(data) is not NamedTensors:
            return call_pipeline(function, data)
        named = self._to_device(dict(data))
        parameters = named.pop(PARAMETERS, {})
        inputs = named.popitem()[1] if len(named) == 1 else named
        return call_pipeline(function, {"inputs": inputs, PARAMETERS: parameters})

    def _bind(self, data: Any, model: Any) -> Call:
        if self._arguments:
            return self._arguments.bind(data)
        if type(data) is not NamedTensors and not self._file:
            return (data,), {}  # A script's own `input_fn` may give anything.
        if not isinstance(data, Mapping):
            return (fit(data, torch.Tensor),), {}
        named = {name: fit(each, torch.Tensor) for name, each in data.items() if name != PARAMETERS}
        parameters = data.get(PARAMETERS) or {}
        if parameters and (self._file or named.keys() & parameters):
            raise BadInput("The model does not take these parameters.")
        declared = () if self._file else inspect.signature(model.forward).parameters
        if named.keys() & declared:
            return (), named | parameters
        if (places := places_of(named)) and max(places) < len(places):
            return tuple(places[place] for place in sorted(places)), parameters
        if len(named) == 1 and not places:
            return tuple(named.values()), parameters
        return (), named | parameters

    def _forward(self, call: Call, model: Any) -> Any:
        """Floats are converted only once the model has complained of their type.

        One that takes them as they are may make ids of them, which 16 bits would round.
        """
        if self._device:
            positional, named = call
            call = tuple(map(self._to_device, positional)), self._to_device(named)
        kinds = _types_in(call)
        # Among several, a price that happens to be whole could be taken for the ids.
        has_several_floats = sum(kind.is_floating_point for kind in kinds) > 1
        key = frozenset(kinds), has_several_floats
        wanted = self._conversions.get(key, ())
        invoke = partial(self._file.call, model) if self._file else model
        while True:
            fitted = _convert(call, wanted) if wanted else call
            if key not in self._conversions:  # It may change its input before it complains.
                fitted = _map_tensors(fitted, torch.clone)
            try:
                with torch.no_grad():
                    prediction = invoke(*fitted[0], **fitted[1])
            except (RuntimeError, IndexError, ValueError) as error:
                dtype = self._type_asked_for(error)
                is_unclear = dtype is torch.int64 and has_several_floats
                if dtype is None or is_unclear or dtype in wanted or set(kinds) <= {dtype}:
                    raise
                wanted = (*wanted, dtype)
            else:
                self._conversions[key] = wanted
                return prediction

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


def _types_in(data: Any) -> tuple[torch.dtype, ...]:
    kinds: list[torch.dtype] = []
    _map_tensors(data, lambda tensor: kinds.append(tensor.dtype))
    return tuple(kinds)


def _convert(data: Any, wanted: tuple[torch.dtype, ...]) -> Any:
    """Whole numbers are taken out first, while they are still exact."""
    for dtype in sorted(wanted, key=lambda each: each.is_floating_point):
        data = _map_tensors(data, partial(arrays.convert, dtype=dtype))
    return data


def _as_lists(numbers: Any) -> Any:
    """Unrounded, until the arguments show which types they take."""
    return arrays.to_array(numbers).tolist()


def _is_row(record: Any) -> bool:
    return isinstance(record, list) and bool(record) and arrays.holds_numbers(record)


def _stack(lines: Lines, read: Callable[[Any], Any]) -> Any:
    """Lines of numbers are the rows of one tensor, as in CSV."""
    with suppress(BadInput):
        return read(lines.records)
    first = None
    for record, number in zip(*lines, strict=True):
        try:
            shape = tuple(read(record).shape)
        except BadInput as error:
            raise BadInput(f"Line {number}: {error}") from None
        if shape != (first := shape if first is None else first):
            raise BadInput(
                f"Line {number} has shape {shape}, but line {lines.numbers[0]} has {first}."
            )
    return read(lines.records)


def _map_tensors(data: Any, convert: Any) -> Any:
    if isinstance(data, torch.Tensor):
        return convert(data)
    if type(data) in (list, tuple):
        return type(data)(_map_tensors(each, convert) for each in data)
    if isinstance(data, dict):
        mapped = {name: _map_tensors(value, convert) for name, value in data.items()}
        return NamedTensors(mapped) if type(data) is NamedTensors else mapped
    return data


def _describe(call: Call) -> str:
    def describe(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
        return f"a {type(value).__name__}"

    named = (f"{name[:100]} as {describe(value)}" for name, value in call[1].items())
    return ", ".join([*map(describe, call[0]), *named]) or "{}"
