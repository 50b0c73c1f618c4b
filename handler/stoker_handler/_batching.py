"""Running requests through a handler's decode, predict and encode, alone or as a batch."""

from collections.abc import Iterable
from typing import Any

from stoker_handler._calls import Call
from stoker_handler._codecs.json_ import Lines
from stoker_handler._context import Context
from stoker_handler._dialects.foreign import as_refusal
from stoker_handler._dialects.instances import InstancesCodec
from stoker_handler._dialects.protocol import Handler
from stoker_handler._dialects.snapshots import snapshot
from stoker_handler._errors import BadInput
from stoker_handler._protocol import HandlerRequest, Result


class Batcher:
    def __init__(self, handler: Handler, context: Context) -> None:
        self._handler = handler
        self._context = context
        self._instances = InstancesCodec(handler)

    @property
    def is_async(self) -> bool:
        return self._handler.is_async

    def answer(self, requests: Iterable[HandlerRequest]) -> list[Result]:
        """One result for each request. If it raises, none has one.

        Each request is read before the next is asked for, so more may arrive meanwhile.
        """
        handler = self._handler
        if handler.always_batches or self._context.system_properties["batch_size"] > 1:
            return self._answer_batch(requests)
        (request,) = requests
        with Call([request]) as call:
            context = self._context._for(call)
            codec = self._instances if request.operation == "instances" else handler
            data = codec.decode(request, context)
            predict = self._predict_lines if type(data) is Lines else handler.predict
            return [codec.encode(predict(data, context), request, context)]

    def _answer_batch(self, requests: Iterable[HandlerRequest]) -> list[Result]:
        """Only the prediction is shared. Each request is read, written and refused on its own."""
        results: dict[HandlerRequest, Result] = {}
        data: dict[HandlerRequest, Any] = {}
        for request in requests:
            results[request] = b""  # Holds its place in the order.
            try:
                with Call([request]) as call:
                    data[request] = self._instances.decode(request, self._context._for(call))
            except Exception as error:
                results[request] = error
        for request, predictions in self._predict_together(data).items():
            try:
                with Call([request]) as call:
                    context = self._context._for(call)
                    context._resume(request)
                    prediction = _gather(data[request], predictions)
                    results[request] = self._instances.encode(prediction, request, context)
            except Exception as error:
                results[request] = error
        return list(results.values())

    def _predict_together(self, data: dict[HandlerRequest, Any]) -> dict[HandlerRequest, list[Any]]:
        """Each request's predictions: one, or one for each of its lines."""
        members = [
            (request, item)
            for request, value in data.items()
            for item in (value.records if type(value) is Lines else [value])
        ]
        size = max(len(data), self._context.system_properties["batch_size"])
        gathered: dict[HandlerRequest, list[Any]] = {request: [] for request in data}
        is_in_parts = len(members) > size
        for start in range(0, len(members), size):
            requests, items = map(list, zip(*members[start : start + size], strict=True))
            with Call(requests, size > 1 or self._handler.dialect != "torchserve") as call:
                predictions = self._handler.predict_batch(items, self._context._for(call))
            for request, prediction in zip(requests, predictions, strict=True):
                gathered[request].append(snapshot(prediction) if is_in_parts else prediction)
        return gathered

    def _predict_lines(self, lines: Lines, context: Context) -> list[Any]:
        predictions = []
        for record, number in zip(*lines, strict=True):
            try:
                predictions.append(snapshot(self._handler.predict(record, context)))
            except Exception as error:
                _name_line(error, number)
                raise
        return predictions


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
