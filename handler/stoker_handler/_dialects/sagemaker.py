"""SageMaker's inference.py: calling its functions in order, and the defaults where it has none."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stoker_handler._codecs.forms import FORM_TYPES, read_form
from stoker_handler._codecs.inference_requests import InferenceRequest
from stoker_handler._codecs.json_ import write_json
from stoker_handler._codecs.replies import write_item
from stoker_handler._codecs.text import read_text
from stoker_handler._context import Context
from stoker_handler._dialects.checked_ids import check_ids_on_the_gpu
from stoker_handler._dialects.defaults import Defaults
from stoker_handler._dialects.foreign import as_refusal
from stoker_handler._dialects.huggingface import HuggingFaceDefaults
from stoker_handler._dialects.open_inference import (
    cannot_take_tensors,
    has_sagemakers_type,
    read_tensors,
    write_tensors,
)
from stoker_handler._dialects.pipelines import is_pipeline
from stoker_handler._dialects.script import Script
from stoker_handler._errors import BadInput, RequestError, UnsupportedMediaType
from stoker_handler._media_types import CSV, JSON, bare_type, preferred_type
from stoker_handler._protocol import HandlerRequest, Result
from stoker_handler._remedies import naming_remedies

_DEFAULT_BATCH_SIZE = 32
_OWN_CODECS = {"input_fn", "output_fn", "transform_fn"}


class ScriptHandler:
    takes_latecomers = True

    def __init__(self, script: Script, defaults: Defaults) -> None:
        self.dialect = defaults.dialect
        self.path = script.path
        self._script = script
        self._defaults = defaults
        self._model: Any = None
        # It may be one that reads and writes that protocol itself.
        self._reads_v2 = "transform_fn" in script or script.mentions("input_fn", "(?i)triton")
        self.reads_rows = self.dialect == "pytorch" and not script.keys() & _OWN_CODECS
        self.always_batches = "batch_predict_fn" in script

    @property
    def can_preload(self) -> bool:
        loads_itself = "model_fn" in self._script or "pre_model_fn" in self._script
        return "preload_fn" in self._script or (self._defaults.can_preload and not loads_itself)

    def batch_size(self, requested: int | None) -> int:
        if "batch_predict_fn" in self._script:
            return requested or _DEFAULT_BATCH_SIZE
        return (requested or 1) if not self._script and self._defaults.can_batch else 1

    def preload(self, context: Context) -> None:
        with naming_remedies():
            if "preload_fn" in self._script:
                context.preloaded = self._call("preload_fn", context, self._defaults.model_dir)
            else:
                self._defaults.preload()

    def load(self, context: Context) -> None:
        model_dir = self._defaults.model_dir
        with naming_remedies():
            if "pre_model_fn" in self._script:
                self._call("pre_model_fn", context, model_dir)
            if "model_fn" in self._script:
                self._model = self._call("model_fn", context, model_dir)
            else:
                self._model = self._defaults.load(context)
            if self._defaults.is_guessed and "input_fn" not in self._script:
                self._reconsider_dialect()
            self._defaults.adopt(self._model, context)
            if self._defaults.calls_model and context.device.type == "cuda":
                check_ids_on_the_gpu()
            if "model_warmup_fn" in self._script:
                self._call("model_warmup_fn", context, model_dir, self._model)

    def _reconsider_dialect(self) -> None:
        """Only the Hugging Face toolkit's defaults could call a pipeline."""
        if self._defaults.calls_model and is_pipeline(self._model):
            self._defaults = HuggingFaceDefaults(self._defaults.folder, self._script)
            self.dialect, self.reads_rows = self._defaults.dialect, False

    def check_health(self, context: Context) -> None:
        if "health_fn" not in self._script:
            return
        verdict = self._call("health_fn", context, self._model)
        if verdict is not None and not verdict:
            raise RuntimeError(f"health_fn returned {verdict!r}")

    def predict_batch(self, items: list[Any], context: Context) -> Sequence[Any]:
        if "batch_predict_fn" not in self._script:
            context._runtime.enter_step("predict_fn")
            return self._defaults.predict_batch(items, self._model)
        count = len(items)
        predictions: Sequence[Any] = self._call("batch_predict_fn", context, items, self._model)
        if isinstance(predictions, Mapping | str | bytes):
            raise TypeError(f"batch_predict_fn gave a {type(predictions).__name__}, not a list")
        if len(predictions) != count:
            raise ValueError(f"batch_predict_fn gave {len(predictions)} results for {count} items")
        return predictions

    def signature(self) -> dict[str, Any]:
        return self._defaults.signature() if self._defaults.calls_model else {}

    def decode(self, request: HandlerRequest, context: Context) -> Any:
        if request.operation == "infer" or (has_sagemakers_type(request) and not self._reads_v2):
            if "transform_fn" in self._script:
                raise cannot_take_tensors("A transform_fn")
            context._runtime.enter_step("input_fn")
            return self._defaults.take_tensors(read_tensors(request))
        if "transform_fn" in self._script:
            return *_body_and_type(request), self._accept_of(request)
        if "input_fn" not in self._script:
            context._runtime.enter_step("input_fn")
            try:
                return self._defaults.read(request)
            except (BadInput, UnsupportedMediaType):
                if not (data := self._read_as_hugging_face(request)):
                    raise
                return data
        try:
            return self._call("input_fn", context, *_body_and_type(request))
        except BadInput:
            raise
        except ValueError as error:
            refusal = BadInput(str(error))
            refusal.is_inferred = True
            raise refusal from error

    def predict(self, data: Any, context: Context) -> Any:
        if "transform_fn" in self._script:
            return self._call("transform_fn", context, self._model, *data)
        if "predict_fn" in self._script:
            return self._call("predict_fn", context, data, self._model)
        context._runtime.enter_step("predict_fn")
        return self._defaults.predict(data, self._model)

    def encode(self, prediction: Any, request: HandlerRequest, context: Context) -> Result:
        if type(request.reply_plan) is InferenceRequest:
            context._runtime.enter_step("output_fn")
            return write_tensors(prediction, request, request.model_name or context.model_name)
        if "output_fn" in self._script:
            output = self._call("output_fn", context, prediction, self._accept_of(request))
            return self._to_result(output, request)
        if "transform_fn" in self._script or isinstance(prediction, Iterator):
            return self._to_result(prediction, request)
        context._runtime.enter_step("output_fn")
        body, content_type = self._defaults.write(prediction, request)
        request.set_reply_header("Content-Type", content_type)
        return body

    def _read_as_hugging_face(self, request: HandlerRequest) -> Any:
        """Text or sound for a script that may, after all, have been written for that toolkit."""
        defaults = self._defaults
        is_in_doubt = defaults.is_guessed and self.dialect == "pytorch" and not defaults.calls_model
        content_type = bare_type(request.header("Content-Type"))
        if (
            is_in_doubt
            and "transformers" in sys.modules
            and content_type.startswith(("text/", "audio/"))
        ):
            with suppress(RequestError):
                return HuggingFaceDefaults(defaults.folder, self._script).read(request)
        return None

    def _call(self, name: str, context: Context, *arguments: Any) -> Any:
        context._runtime.enter_step(name)
        try:
            if name in self._script.takes_context:
                return self._script[name](*arguments, context)
            return self._script[name](*arguments)
        except Exception as error:
            is_about_reply = name == "output_fn" or (
                name == "transform_fn" and f" {arguments[2]} " not in str(error)
            )
            if context._requests and (refusal := as_refusal(error, is_about_reply=is_about_reply)):
                raise refusal from error
            raise

    def _accept_of(self, request: HandlerRequest) -> str:
        accept = request.header("Accept")
        return self._defaults.default_accept if not accept or accept == "*/*" else accept

    def _to_result(self, output: Any, request: HandlerRequest) -> Result:
        if isinstance(output, tuple) and self._is_body_and_type(output):
            output, content_type = output[:2]
            request.set_reply_header("Content-Type", content_type)
            if content_type == JSON and hasattr(output, "tolist"):
                return write_json(output)
        elif not (request.reply_headers and request.reply_header("Content-Type")):
            request.set_reply_header("Content-Type", preferred_type(self._accept_of(request)))
        return _to_chunks(output) if isinstance(output, Iterator) else write_item(output)

    def _is_body_and_type(self, output: tuple[Any, ...]) -> bool:
        if len(output) < 2 or isinstance(output[0], bytes | bytearray | Iterator):
            return len(output) > 1
        self._defaults.note_doubt(
            "A returned tuple was a body and its type under AWS's PyTorch toolkit, and a JSON "
            "array under its Hugging Face toolkit."
        )
        return self._defaults.unpacks_tuples


def _body_and_type(request: HandlerRequest) -> tuple[str | bytearray, str | None]:
    """Text only for these two types, spelt just so: scripts call `.decode()` on anything else."""
    content_type = request.header("Content-Type")
    if content_type in (JSON, CSV):
        return read_text(request.body), content_type
    if content_type and content_type.startswith(FORM_TYPES):
        with suppress(BadInput, KeyError):  # A script can be left to read any other form itself.
            return read_form(request.body, content_type)["body"].value, content_type
    return request.body, content_type


def _to_chunks(items: Iterator[Any]) -> Iterator[bytes]:
    """Text and bytes go out as they are. Anything else is a line of JSON."""
    try:
        for item in items:
            is_raw = isinstance(item, str | bytes | bytearray)
            yield bytes(write_item(item)) if is_raw else write_json(item) + b"\n"
    finally:
        getattr(items, "close", lambda: None)()
