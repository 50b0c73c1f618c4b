"""SageMaker's inference.py: calling its functions in order, and the defaults where it has none."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stoker_handler._codecs.forms import FORM_TYPES, read_form
from stoker_handler._codecs.json_ import Lines, write_json
from stoker_handler._codecs.replies import write_item
from stoker_handler._codecs.text import read_text
from stoker_handler._context import Context
from stoker_handler._dialects.defaults import Defaults
from stoker_handler._dialects.foreign import as_refusal
from stoker_handler._dialects.script import Script
from stoker_handler._errors import BadInput
from stoker_handler._media_types import CSV, JSON, preferred_type
from stoker_handler._missing_packages import naming_missing_packages
from stoker_handler._protocol import HandlerRequest, Result

_DEFAULT_BATCH_SIZE = 32
# Latecomers save a prediction, but hold up the batch while they are read. This caps the hold-up.
_MOST_READING_PER_PREDICTING = 2


class ScriptHandler:
    def __init__(self, script: Script, defaults: Defaults) -> None:
        self.dialect = defaults.dialect
        self._script = script
        self._defaults = defaults
        self._model: Any = None
        self._last_prediction_s = 0.0

    @property
    def can_preload(self) -> bool:
        loads_itself = "model_fn" in self._script or "pre_model_fn" in self._script
        return "preload_fn" in self._script or (self._defaults.can_preload and not loads_itself)

    def batch_size(self, requested: int | None) -> int:
        if "batch_predict_fn" in self._script:
            return requested or _DEFAULT_BATCH_SIZE
        return (requested or 1) if not self._script and self._defaults.can_batch else 1

    def preload(self, context: Context) -> None:
        with naming_missing_packages():
            if "preload_fn" in self._script:
                context.preloaded = self._call("preload_fn", context, self._defaults.model_dir)
            else:
                self._defaults.preload()

    def load(self, context: Context) -> None:
        model_dir = self._defaults.model_dir
        with naming_missing_packages():
            if "pre_model_fn" in self._script:
                self._call("pre_model_fn", context, model_dir)
            if "model_fn" in self._script:
                self._model = self._call("model_fn", context, model_dir)
            else:
                self._model = self._defaults.load(context)
            self._defaults.adopt(self._model, context)
            if "model_warmup_fn" in self._script:
                self._call("model_warmup_fn", context, model_dir, self._model)

    def check_health(self, context: Context) -> None:
        if "health_fn" not in self._script:
            return
        verdict = self._call("health_fn", context, self._model)
        if verdict is not None and not verdict:
            raise RuntimeError(f"health_fn returned {verdict!r}")

    def handle(self, requests: Sequence[HandlerRequest], context: Context) -> Sequence[Result]:
        is_batching = len(requests) > 1 or context.system_properties["batch_size"] > 1
        if is_batching or "batch_predict_fn" in self._script:
            return self._handle_batch(requests, context)
        (request,) = requests
        if "transform_fn" in self._script:
            arguments = (*_body_and_type(request), self._accept_of(request))
            output = self._call("transform_fn", context, self._model, *arguments)
            return [self._to_result(output, request)]
        data = self._read(request, context)
        predict = self._predict_lines if type(data) is Lines else self._predict
        return [self._write(predict(data, context), request, context)]

    def _handle_batch(self, requests: Sequence[HandlerRequest], context: Context) -> list[Result]:
        """Only the prediction is shared. Each request is read, written and refused on its own."""
        results: dict[HandlerRequest, Result] = {}
        data: dict[HandlerRequest, Any] = {}
        for request in self._with_latecomers(requests, context):
            results[request] = b""  # Holds its place in the order.
            context._requests = [request]
            try:
                data[request] = self._read(request, context)
            except Exception as error:
                results[request] = error
        started_at = time.monotonic()
        predicted = self._predict_together(data, context)
        self._last_prediction_s = time.monotonic() - started_at
        for request, predictions in predicted.items():
            context._requests = [request]
            try:
                prediction = _gather(data[request], predictions)
                results[request] = self._write(prediction, request, context)
            except Exception as error:
                results[request] = error
        return list(results.values())

    def _with_latecomers(
        self, requests: Sequence[HandlerRequest], context: Context
    ) -> Iterator[HandlerRequest]:
        """The batch, and then those that arrive while the caller is reading it."""
        started_at, count, unread = time.monotonic(), 0, list(requests)
        on_time = len(unread)
        while unread:
            yield from unread
            count += len(unread)
            reading_s = max(time.monotonic() - started_at, 1e-9) / count
            affordable = int(_MOST_READING_PER_PREDICTING * self._last_prediction_s / reading_s)
            free_slots = min(context.system_properties["batch_size"], on_time + affordable) - count
            unread = list(context._runtime.admit_latecomers(free_slots)) if free_slots > 0 else []

    def _predict_together(
        self, data: dict[HandlerRequest, Any], context: Context
    ) -> dict[HandlerRequest, list[Any]]:
        """Each request's predictions: one, or one for each of its lines."""
        members = [
            (request, item)
            for request, value in data.items()
            for item in (value.records if type(value) is Lines else [value])
        ]
        size = max(len(data), context.system_properties["batch_size"])
        gathered: dict[HandlerRequest, list[Any]] = {request: [] for request in data}
        for start in range(0, len(members), size):
            requests, items = map(list, zip(*members[start : start + size], strict=True))
            context._requests = requests
            predictions = self._predict_batch(items, context)
            for request, prediction in zip(requests, predictions, strict=True):
                gathered[request].append(prediction)
        return gathered

    def _predict_batch(self, items: list[Any], context: Context) -> Sequence[Any]:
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

    def _read(self, request: HandlerRequest, context: Context) -> Any:
        if "input_fn" not in self._script:
            context._runtime.enter_step("input_fn")
            return self._defaults.read(request)
        try:
            return self._call("input_fn", context, *_body_and_type(request))
        except BadInput:
            raise
        except ValueError as error:
            refusal = BadInput(str(error))
            refusal.is_inferred = True
            raise refusal from error

    def _predict(self, data: Any, context: Context) -> Any:
        if "predict_fn" in self._script:
            return self._call("predict_fn", context, data, self._model)
        context._runtime.enter_step("predict_fn")
        return self._defaults.predict(data, self._model)

    def _predict_lines(self, lines: Lines, context: Context) -> list[Any]:
        predictions = []
        for record, number in zip(*lines, strict=True):
            try:
                predictions.append(self._predict(record, context))
            except Exception as error:
                _name_line(error, number)
                raise
        return predictions

    def _write(self, prediction: Any, request: HandlerRequest, context: Context) -> Result:
        if "output_fn" in self._script:
            output = self._call("output_fn", context, prediction, self._accept_of(request))
            return self._to_result(output, request)
        if isinstance(prediction, Iterator):
            return self._to_result(prediction, request)
        context._runtime.enter_step("output_fn")
        body, content_type = self._defaults.write(prediction, request)
        request.set_reply_header("Content-Type", content_type)
        return body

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
        # The Hugging Face toolkit sent a tuple as a JSON array, and its callers take that apart.
        return len(output) > 1 and (
            self._defaults.unpacks_tuples or isinstance(output[0], bytes | bytearray | Iterator)
        )


def _body_and_type(request: HandlerRequest) -> tuple[str | bytearray, str | None]:
    """Text only for these two types, spelt just so: scripts call `.decode()` on anything else."""
    content_type = request.header("Content-Type")
    if content_type in (JSON, CSV):
        return read_text(request.body), content_type
    if content_type and content_type.startswith(FORM_TYPES):
        with suppress(BadInput, KeyError):  # A script can be left to read any other form itself.
            return read_form(request.body, content_type)["body"].value, content_type
    return request.body, content_type


def _gather(data: Any, predictions: list[Any]) -> Any:
    """One request's prediction, from those of its items."""
    for index, prediction in enumerate(predictions):
        if isinstance(prediction, Exception):
            if type(data) is Lines:
                _name_line(prediction, data.numbers[index])
            raise as_refusal(prediction) or prediction
    return predictions if type(data) is Lines else predictions[0]


def _name_line(error: Exception, number: int) -> None:
    if isinstance(error, BadInput):
        raise BadInput(f"Line {number}: {error}") from error
    error.add_note(f"The record was on line {number} of the body.")


def _to_chunks(items: Iterator[Any]) -> Iterator[bytes]:
    """Text and bytes go out as they are. Anything else is a line of JSON."""
    try:
        for item in items:
            is_raw = isinstance(item, str | bytes | bytearray)
            yield bytes(write_item(item)) if is_raw else write_json(item) + b"\n"
    finally:
        getattr(items, "close", lambda: None)()
