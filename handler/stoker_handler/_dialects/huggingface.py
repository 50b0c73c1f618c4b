"""The defaults of AWS's Hugging Face toolkit: plain values under `inputs`, and a pipeline."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker_handler import _media_types as types
from stoker_handler._codecs import arrays
from stoker_handler._codecs.batch_rows import BatchRows, start_batch_rows
from stoker_handler._codecs.csv_ import read_table
from stoker_handler._codecs.images import read_image
from stoker_handler._codecs.inference_requests import PARAMETERS, NamedTensors
from stoker_handler._codecs.json_ import Lines, read_json, read_json_lines, write_compact_json
from stoker_handler._codecs.text import numbered_lines, read_text
from stoker_handler._context import Context
from stoker_handler._dialects import pipelines
from stoker_handler._dialects.defaults import NUMBERS_DIFFER, Defaults
from stoker_handler._dialects.script import Script
from stoker_handler._errors import BadInput
from stoker_handler._layout import read_transformers_config
from stoker_handler._protocol import HandlerRequest

_COLUMNS = {"inputs", "question", "context"}


class HuggingFaceDefaults(Defaults):
    dialect = "huggingface"
    unpacks_tuples = False
    _readable = (
        types.JSON,
        types.JSON_LINES_TYPES[0],
        types.CSV,
        "text/plain",
        types.NPY,
        types.SAFETENSORS_TYPES[0],
        "image/*",
        "audio/*",
        types.BINARY,
    )
    _to_json = staticmethod(write_compact_json)

    def __init__(self, folder: Path, script: Script) -> None:
        super().__init__(folder, script)
        self.default_accept = types.JSON
        self._pipeline: Any = None
        if "model_fn" not in script:
            self.task = pipelines.task_of(Path(self.model_dir))
            self.can_batch = self.task in pipelines.BATCHED_TASKS
            # Quantised weights are unpacked on the device that will run them.
            config = read_transformers_config(Path(self.model_dir)) or {}
            self.can_preload = "quantization_config" not in config

    def preload(self) -> None:
        self._pipeline = pipelines.load_pipeline(self.task, self.model_dir, "cpu")

    def load(self, context: Context) -> Any:
        if self._pipeline is None:
            return pipelines.load_pipeline(self.task, self.model_dir, context.device)
        self._pipeline.model.to(context.device)
        self._pipeline.device = context.device
        return self._pipeline

    def adopt(self, model: Any, context: Context) -> None:
        """A pipeline moves its own inputs."""

    def read(self, request: HandlerRequest) -> Any:
        body, content_type = request.body, request.header("Content-Type")
        media_type = types.bare_type(content_type)
        if types.is_json(media_type):
            value = read_json(body, content_type)
            if self.is_in_doubt and arrays.holds_numbers(value):
                self.refuse_in_doubt(NUMBERS_DIFFER)
            return value
        if media_type in types.JSON_LINES_TYPES:
            lines = read_json_lines(body, content_type, start_batch_rows(request))
            request.record_count = len(lines.records)
            return lines
        if media_type == types.CSV:
            rows = self._read_rows(body, content_type, start_batch_rows(request))
            request.record_count = len(rows)
            return {"inputs": rows}
        if media_type == "text/plain":
            text, batch = read_text(body, content_type), start_batch_rows(request)
            if not (batch and batch.splits_by_line(text)):
                return {"inputs": text}
            # Among line feeds, a carriage return is part of somebody's sentence.
            text = text.replace("\r\n", "\n").replace("\r", " ") if "\n" in text else text
            texts = dict(numbered_lines(text, batch))
            request.record_count = len(texts)
            return Lines([{"inputs": each} for each in texts.values()], list(texts))
        if media_type == types.NPY:
            self.refuse_in_doubt(NUMBERS_DIFFER)
            return arrays.read_npy(body)
        if media_type in types.SAFETENSORS_TYPES:
            return arrays.read_safetensors(body)
        if types.is_image_type(media_type):
            return {"inputs": read_image(body)}
        if media_type.startswith("audio/") or media_type == types.BINARY:
            return {"inputs": bytes(body)}
        raise self._unreadable(content_type)

    def take_tensors(self, tensors: NamedTensors) -> Any:
        return as_inputs(tensors) if self.calls_model else dict(tensors)

    def _read_rows(
        self, body: bytearray, content_type: str | None, batch: BatchRows | None
    ) -> list[Any]:
        header, rows = read_table(body, content_type, batch)
        names = [name.strip() for name in header.fields]
        names = [name.lower() if name.lower() in _COLUMNS else name for name in names]
        records: list[Any] = []
        if _COLUMNS & set(names) and len(set(names)) == len(names):
            named = (dict(zip(names, row.fields, strict=True)) for row in rows)
            records = [record.get("inputs", record) for record in named]
        if not records:
            may_be_later = batch and batch.layout != "None" and not batch.told("columns")
            advice = " SageMaker sends it in a file's first request alone." if may_be_later else ""
            raise BadInput(
                f"Line {header.line} must be a header that names `inputs`, or `question` and "
                f"`context`, once each, and rows must follow it.{advice}"
            )
        return records

    def predict(self, data: Any, model: Any) -> Any:
        return pipelines.call_pipeline(model, data)

    def predict_batch(self, items: list[Any], model: Any) -> list[Any]:
        return pipelines.call_in_batches(model, items)


def as_inputs(tensors: NamedTensors) -> dict[str, Any]:
    parameters = {PARAMETERS: tensors.pop(PARAMETERS)} if PARAMETERS in tensors else {}
    named = {name: _as_plain(value) for name, value in tensors.items()}
    return {"inputs": named.popitem()[1] if len(named) == 1 else named} | parameters


def _as_plain(value: Any) -> Any:
    """As a pipeline takes it: an array, or text, or the bytes of an image or a sound."""

    def decode(element: bytes) -> str | bytes:
        with suppress(UnicodeDecodeError):
            return element.decode()
        return element

    if value.dtype != object:
        return arrays.to_numpy(value)
    elements = list(map(decode, value.ravel()))
    return elements[0] if len(elements) == 1 else elements
