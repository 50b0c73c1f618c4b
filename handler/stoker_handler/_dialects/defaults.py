"""What stands in for the functions that a script leaves out. Each toolkit has its own subclass."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stoker_handler._codecs.batch_rows import BatchRows
from stoker_handler._codecs.inference_requests import NamedTensors
from stoker_handler._codecs.json_ import write_json
from stoker_handler._codecs.replies import write_reply
from stoker_handler._context import Context
from stoker_handler._dialects.script import Script
from stoker_handler._errors import RequestError, UnsupportedMediaType
from stoker_handler._layout import fetched_folder
from stoker_handler._media_types import BINARY, CSV, JSON, JSON_LINES_TYPES, bare_type
from stoker_handler._protocol import HandlerRequest

_LINE_TYPES = (CSV, *JSON_LINES_TYPES)
NUMBERS_DIFFER = (
    "Numbers in JSON or NPY were a tensor under AWS's PyTorch toolkit, and a list or an array "
    "under its Hugging Face toolkit."
)


class Defaults(ABC):
    dialect: str
    is_presumed = False  # Nothing showed for certain which toolkit the script was written for.
    is_in_doubt = False  # And the model uses transformers, so it may well have been either.
    reads_instances = False
    unpacks_tuples = True
    can_preload = False
    can_batch = False
    is_async = False
    task = ""  # Of the default model, if that is a pipeline.
    _readable: Sequence[str]
    _to_json = staticmethod(write_json)

    def __init__(self, folder: Path, script: Script) -> None:
        self.folder = folder
        self.model_dir = fetched_folder() or str(folder)
        self.calls_model = not script.keys() & {"predict_fn", "batch_predict_fn", "transform_fn"}
        if script.keys() & {"chat_fn", "embed_fn"}:
            self.calls_model &= bool(script.keys() & {"input_fn", "output_fn"})
        self.default_accept = os.environ.get("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT") or JSON

    @abstractmethod
    def preload(self) -> None:
        """Read the default model into host memory."""

    @abstractmethod
    def load(self, context: Context) -> Any:
        """The default model, on the context's device, whether or not it was preloaded."""

    @abstractmethod
    def read(self, request: HandlerRequest) -> Any:
        """The data for `predict_fn`, or Lines if it is to be called for each record."""

    @abstractmethod
    def take_tensors(self, tensors: NamedTensors) -> Any:
        """The data for `predict_fn`, from a request of the Open Inference Protocol."""

    def signature(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def predict(self, data: Any, model: Any) -> Any: ...

    @abstractmethod
    def predict_batch(self, items: list[Any], model: Any) -> list[Any]:
        """What `predict` would give for each item, in fewer calls of the model."""

    @abstractmethod
    def adopt(self, model: Any, context: Context) -> None:
        """Get ready to read for, and perhaps to call, a model that has just been loaded."""

    def write(self, prediction: Any, request: HandlerRequest) -> tuple[bytes, str]:
        count = request.record_count
        sent_type = "" if count is None else bare_type(request.header("Content-Type"))
        accept = request.header("Accept")
        batch = request.reply_plan if sent_type and type(request.reply_plan) is BatchRows else None
        if not accept or accept == "*/*":
            is_in_kind = sent_type in (_LINE_TYPES if batch else JSON_LINES_TYPES)
            accept = sent_type if is_in_kind else self.default_accept
            if isinstance(prediction, bytes):
                accept = BINARY
        if sent_type == "text/plain" and bare_type(accept) in (JSON, "text/plain"):
            accept = JSON_LINES_TYPES[0]  # One document would not pair with the lines.
        elif sent_type == "text/plain" and bare_type(accept) == CSV:
            # A pipeline puts a lone text's result in a list.
            prediction = [p[0] if isinstance(p, list) and len(p) == 1 else p for p in prediction]
        body, media_type = write_reply(
            prediction,
            accept,
            to_json=self._to_json,
            record_count=count,
            with_header=bool(batch.header) if batch else None,
        )
        if batch and count is not None and media_type in _LINE_TYPES:
            body = batch.align(body, count, is_headed=bool(batch.header) and media_type == CSV)
        return body, media_type

    def refuse_in_doubt(self, difference: str) -> None:
        """Call where the other toolkit would have answered too, but differently."""
        if self.is_in_doubt:
            raise RequestError(
                f"{difference} Nothing shows which this script was written for. Set the dialect "
                "(STOKER_DIALECT) to pytorch or huggingface."
            )

    def _unreadable(self, content_type: str | None) -> UnsupportedMediaType:
        what = f"Cannot read {content_type!r}" if content_type else "There is no Content-Type"
        text = f"{what}. Send one of: {', '.join(self._readable)}."
        if self.is_presumed and self.dialect == "pytorch":
            text += " With STOKER_DIALECT=huggingface, text and audio are read too."
        return UnsupportedMediaType(text)
