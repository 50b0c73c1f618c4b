"""TorchServe's handlers: a function or a class that takes a list of requests and returns a list."""

import importlib
import importlib.util
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from stoker_handler._awaiting import is_async, resolved
from stoker_handler._codecs.bodies import TEXT, contents_of, write_body
from stoker_handler._codecs.forms import FORM_TYPES, Field, by_name, form_fields, query_fields
from stoker_handler._codecs.json_ import read_json
from stoker_handler._codecs.text import read_text
from stoker_handler._context import Context
from stoker_handler._dialects.foreign import as_refusal
from stoker_handler._dialects.open_inference import cannot_take_tensors, read_as_json
from stoker_handler._dialects.user_modules import add_to_path, import_entry
from stoker_handler._errors import HandlerNotFound, LoadError, NoSuchFunction, RequestError
from stoker_handler._layout import list_files, read_model_config
from stoker_handler._media_types import BINARY, JSON, bare_type
from stoker_handler._protocol import FIELD_HEADER, OPENAI_FUNCTIONS, HandlerRequest, Result
from stoker_handler._remedies import naming_remedies

_BUILT_IN = (
    "base_handler",
    "image_classifier",
    "image_segmenter",
    "object_detector",
    "text_classifier",
    "dali_image_classifier",
)

_log = logging.getLogger("stoker")


class TorchServeHandler:
    dialect = "torchserve"
    can_preload = reads_rows = False
    always_batches = True

    def __init__(self, folder: Path, manifest: dict[str, Any], context: Context) -> None:
        context.model_name = manifest["model"].get("modelName") or context.model_name
        context.model_yaml_config = read_model_config(folder, manifest)
        context.system_properties["limit_max_image_pixels"] = _is_on("TS_LIMIT_MAX_IMAGE_PIXELS")
        self._decodes = _is_on("TS_DECODE_INPUT_REQUEST")
        self.reads_instances = bool(os.environ.get("TS_SERVICE_ENVELOPE"))
        _log.info(
            "JSON and text reach the handler %s. TS_DECODE_INPUT_REQUEST=%s changes that.",
            *(("decoded", "false") if self._decodes else ("as a bytearray", "true")),
        )
        add_to_path(folder, folder / "code")
        module_name, _, function_name = str(manifest["model"]["handler"]).partition(":")
        module = _import(Path(module_name).name.removesuffix(".py"), folder)
        self.path = module.__file__
        self._entry = getattr(module, function_name or "handle", None) or _only_class(module)
        self._handle: Callable[[Any, Context], Any] = self._entry
        self.is_async = is_async(getattr(self._entry, "handle", self._entry))

    def batch_size(self, requested: int | None) -> int:
        return 1 if self.is_async else requested or 1  # As with TorchServe's asyncCommunication.

    def preload(self, context: Context) -> None:
        """`initialize` reads the weights and moves them to the device in one step."""

    def load(self, context: Context) -> None:
        context._runtime.enter_step("initialize")
        with naming_remedies():
            if inspect.isclass(self._entry):
                instance: Any = self._entry()
                self._handle = instance.handle
                resolved(getattr(instance, "initialize", lambda context: None)(context))
            else:
                resolved(self._entry(None, context))
            if envelope := os.environ.get("TS_SERVICE_ENVELOPE"):
                self._handle = _in_envelope(envelope, self._handle)

    def check_health(self, context: Context) -> None:
        """TorchServe's handlers have no health check of their own."""

    def predict(self, data: Any, context: Context) -> Any:
        return self.predict_batch([data], context)[0]

    def predict_batch(self, rows: list[Any], context: Context) -> list[Any]:
        count = len(rows)
        try:
            outputs = resolved(self._handle(rows, context))
        except Exception as error:
            if refusal := as_refusal(error):
                raise refusal from error
            raise
        if hasattr(outputs, "aclose"):
            outputs = [outputs]
        if not isinstance(outputs, list) or len(outputs) != count:
            what = f"{len(outputs)} items" if isinstance(outputs, list) else type(outputs).__name__
            raise RequestError(
                f"The handler must return a list with an item for each of its {count} requests, "
                f"but returned {what}."
            )
        return list(map(resolved, outputs)) if self.is_async else outputs

    def signature(self) -> dict[str, Any]:
        return {}

    def decode(self, request: HandlerRequest, context: Context) -> dict[str, Any]:
        if request.operation in OPENAI_FUNCTIONS:
            raise NoSuchFunction(OPENAI_FUNCTIONS[request.operation])
        if request.operation == "infer":
            if os.environ.get("TS_SERVICE_ENVELOPE") != "kservev2":
                raise cannot_take_tensors("A TorchServe handler without the kservev2 envelope")
            return {"body": read_as_json(request)}
        context._runtime.enter_step("handle")
        content_type = request.header("Content-Type") or ""
        is_form = bare_type(content_type) in FORM_TYPES
        sent = (
            form_fields(request.body, content_type)
            if is_form
            else [(request.header(FIELD_HEADER) or "body", Field(request.body, content_type))]
        )
        fields = by_name(query_fields(request.query) + sent if request.query else sent)
        request.field_types = {name: bare_type(each.content_type) for name, each in fields.items()}
        return {name: self._value_of(field) for name, field in fields.items()}

    def encode(self, output: Any, request: HandlerRequest, context: Context) -> Result:
        # Only an async generator is a stream. TorchServe refused a plain one, and so must we.
        if isinstance(output := contents_of(output), Iterator) and not hasattr(output, "aclose"):
            return RequestError(f"The handler's result cannot be sent: a {type(output).__name__}.")
        is_binary = isinstance(output, bytes | torch.Tensor)
        content_type = BINARY if is_binary else TEXT if isinstance(output, str) else JSON
        try:
            return write_body(output, request, content_type)
        except (TypeError, ValueError) as error:
            return RequestError(f"The handler's result cannot be sent: {error}.")

    def _value_of(self, field: Field) -> Any:
        if self._decodes:
            media_type = bare_type(field.content_type)
            with suppress(RequestError):  # What cannot be decoded is the handler's to judge.
                if media_type == JSON:
                    return read_json(field.value, field.content_type)
                if media_type.startswith("text"):
                    return read_text(field.value, field.content_type)
        return field.value


def _import(name: str, folder: Path) -> ModuleType:
    """A built-in is tried only if the archive has no such file, so import errors are not hidden."""
    is_own = any((place / f"{name}.py").is_file() for place in (folder, folder / "code"))
    if not is_own and name in _BUILT_IN:
        return import_entry(f"ts.torch_handler.{name}", folder)
    if not is_own and not importlib.util.find_spec(name.partition(".")[0]):
        raise HandlerNotFound(
            f"Sought the manifest's handler as {name}.py and among the built-in ones "
            f"({', '.join(_BUILT_IN)}); found {list_files(folder)}."
        )
    return import_entry(name, folder)


def _only_class(module: ModuleType) -> Any:
    """The class that handles requests. TorchServe allowed no other; helper classes do no harm."""
    classes = {
        kind
        for kind in vars(module).values()
        if inspect.isclass(kind) and kind.__module__ == module.__name__ and hasattr(kind, "handle")
    }
    leaves = [kind for kind in classes if not classes & set(kind.__subclasses__())]
    if len(leaves) != 1:
        raise LoadError(
            f"{module.__file__} must define the function that the manifest names, `handle`, or one "
            f"class with a `handle` method; found {sorted(kind.__name__ for kind in leaves)}."
        )
    return leaves[0]


def _in_envelope(name: str, handle: Callable[[Any, Context], Any]) -> Any:
    if not importlib.util.find_spec(module_name := f"ts.torch_handler.request_envelope.{name}"):
        raise LoadError(f"TorchServe has no service envelope called {name!r}.")
    envelope = _only_class(importlib.import_module(module_name))
    return envelope(lambda rows, context: resolved(handle(rows, context))).handle


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "true").strip().lower() == "true"
