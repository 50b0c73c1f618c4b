"""SageMaker's inference.py: calling its functions in order, and the defaults where it has none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stoker_handler._awaiting import resolved
from stoker_handler._codecs.bodies import contents_of, write_body
from stoker_handler._codecs.forms import FORM_TYPES, by_name, form_fields
from stoker_handler._codecs.inference_requests import InferenceRequest, NamedTensors
from stoker_handler._codecs.json_ import read_json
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
from stoker_handler._errors import BadInput, NoSuchFunction, RequestError, UnsupportedMediaType
from stoker_handler._layout import is_from_the_hub
from stoker_handler._media_types import CSV, JSON, bare_type, preferred_type
from stoker_handler._open_inference import SAGEMAKER_TYPE
from stoker_handler._protocol import OPENAI_FUNCTIONS, HandlerRequest, Result
from stoker_handler._remedies import naming_remedies

_DEFAULT_BATCH_SIZE = 32
_OWN_CODECS = {"input_fn", "output_fn", "transform_fn"}


class ScriptHandler:
    def __init__(self, script: Script, defaults: Defaults) -> None:
        self.dialect = defaults.dialect
        self.path = script.path
        self._script = script
        self._defaults = defaults
        self._model: Any = None
        self.reads_instances = defaults.reads_instances
        self.reads_rows = self.dialect == "pytorch" and not script.keys() & _OWN_CODECS
        self.always_batches = "batch_predict_fn" in script

    @property
    def can_preload(self) -> bool:
        loads_itself = "model_fn" in self._script or "pre_model_fn" in self._script
        return "preload_fn" in self._script or (self._defaults.can_preload and not loads_itself)

    @property
    def is_async(self) -> bool:
        return self._script.is_async or self._defaults.is_async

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
            if self._defaults.is_presumed:
                self._reconsider_dialect()
            self._defaults.adopt(self._model, context)
            if self._defaults.calls_model and context.device.type == "cuda":
                check_ids_on_the_gpu()
            if "model_warmup_fn" in self._script:
                self._call("model_warmup_fn", context, model_dir, self._model)

    def _reconsider_dialect(self) -> None:
        """The load may have imported transformers. Only that toolkit called a pipeline."""
        defaults, script = self._defaults, self._script
        if defaults.calls_model and "input_fn" not in script and is_pipeline(self._model):
            self._defaults = HuggingFaceDefaults(defaults.folder, script)
            self.dialect, self.reads_rows = self._defaults.dialect, False
        elif "transformers" in script.imports() or is_from_the_hub(defaults.folder):
            defaults.is_in_doubt = True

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
        return list(map(resolved, predictions)) if self.is_async else predictions

    def signature(self) -> dict[str, Any]:
        return self._defaults.signature() if self._defaults.calls_model else {}

    def decode(self, request: HandlerRequest, context: Context) -> Any:
        if request.operation in OPENAI_FUNCTIONS:
            raise NoSuchFunction(OPENAI_FUNCTIONS[request.operation])
        script = self._script
        is_left_to_us = has_sagemakers_type(request) and not script.reads_bodies
        if request.operation == "infer" or is_left_to_us:
            if "transform_fn" in script:
                raise cannot_take_tensors("A transform_fn")
            context._runtime.enter_step("input_fn")
            if "input_fn" in script:
                return self._offer_tensors(read_tensors(request), context)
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

    def _offer_tensors(self, tensors: NamedTensors, context: Context) -> Any:
        """An input_fn may scale what it reads, so it is never passed over."""
        refusal = BadInput(
            "The script's input_fn does not take a dict of named tensors. Call it at /invocations."
        )
        try:
            data = self._call("input_fn", context, tensors, SAGEMAKER_TYPE)
        except (RequestError, MemoryError):
            raise
        except Exception as error:
            refusal.is_inferred = True
            raise refusal from error
        if data is None:
            raise refusal
        return self._defaults.take_tensors(data) if data is tensors else data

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
            if "output_fn" in self._script:
                prediction = _value_in(self._call("output_fn", context, prediction, JSON))
            return write_tensors(prediction, request, request.model_name or context.model_name)
        if "output_fn" in self._script:
            output = self._call("output_fn", context, prediction, self._accept_of(request))
            return self._to_result(output, request)
        prediction = contents_of(prediction)
        if "transform_fn" in self._script or isinstance(prediction, Iterator):
            return self._to_result(prediction, request)
        context._runtime.enter_step("output_fn")
        body, content_type = self._defaults.write(prediction, request)
        request.set_reply_header("Content-Type", content_type)
        return body

    def _read_as_hugging_face(self, request: HandlerRequest) -> Any:
        """Text or sound, which only one of the toolkits could read, so no choice is made."""
        defaults = self._defaults
        is_for_script = self.dialect == "pytorch" and not defaults.calls_model
        is_readable = bare_type(request.header("Content-Type")).startswith(("text/", "audio/"))
        if defaults.is_in_doubt and is_for_script and is_readable:
            with suppress(RequestError):
                return HuggingFaceDefaults(defaults.folder, self._script).read(request)
        return None

    def _call(self, name: str, context: Context, *arguments: Any) -> Any:
        context._runtime.enter_step(name)
        try:
            if name in self._script.takes_context:
                return resolved(self._script[name](*arguments, context))
            return resolved(self._script[name](*arguments))
        except Exception as error:
            is_about_reply = name == "output_fn" or (
                name == "transform_fn" and f" {arguments[2]} " not in str(error)
            )
            if context._requests and (refusal := as_refusal(error, is_about_reply=is_about_reply)):
                raise refusal from error
            raise

    def _accept_of(self, request: HandlerRequest) -> str:
        accept = request.headers.get("ACCEPT")
        return self._defaults.default_accept if not accept or accept == "*/*" else accept

    def _to_result(self, output: Any, request: HandlerRequest) -> Result:
        if isinstance(output, tuple) and self._is_body_and_type(output):
            output, content_type = output[:2]
            request.set_reply_header("Content-Type", content_type)
        return write_body(output, request, preferred_type(self._accept_of(request)))

    def _is_body_and_type(self, output: tuple[Any, ...]) -> bool:
        if len(output) < 2:
            return False
        if not isinstance(output[1], str | None):
            if self._defaults.unpacks_tuples and not self._defaults.is_in_doubt:
                raise TypeError("A returned tuple must be a body and its content type.")
            return False
        if isinstance(output[0], bytes | bytearray | memoryview | Iterator):
            return True
        if self._defaults.is_in_doubt and bare_type(output[1]) != JSON:
            return True  # A JSON array would not be of the type that it names.
        self._defaults.refuse_in_doubt(
            "A returned tuple was a body and its type under AWS's PyTorch toolkit, and a JSON "
            "array under its Hugging Face toolkit."
        )
        return self._defaults.unpacks_tuples


def _value_in(output: Any) -> Any:
    """What an output_fn has written as JSON, or has left for Stoker to write."""
    is_typed = isinstance(output, tuple) and len(output) > 1 and isinstance(output[1], str)
    output = contents_of(output[0] if is_typed else output)
    if isinstance(output, str | bytes):
        with suppress(BadInput):
            return read_json(output.encode() if isinstance(output, str) else output)
    return output


def _body_and_type(request: HandlerRequest) -> tuple[str | bytearray, str | None]:
    """Text only for these two types, spelt just so: scripts call `.decode()` on anything else."""
    content_type = request.header("Content-Type")
    if content_type in (JSON, CSV):
        return read_text(request.body), content_type
    if content_type and content_type.startswith(FORM_TYPES):
        bodies = []
        with suppress(BadInput):  # A script can be left to read any other form itself.
            bodies = [each for each in form_fields(request.body, content_type) if each[0] == "body"]
        if bodies:
            return by_name(bodies)["body"].value, content_type
    return request.body, content_type
