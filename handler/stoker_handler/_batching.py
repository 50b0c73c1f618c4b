"""Running requests through a handler's decode, predict and encode, alone or as a batch."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from stoker_handler._codecs.json_ import Lines
from stoker_handler._context import Context
from stoker_handler._dialects.foreign import as_refusal
from stoker_handler._dialects.instances import InstancesCodec
from stoker_handler._dialects.protocol import Handler
from stoker_handler._errors import BadInput
from stoker_handler._protocol import HandlerRequest, Result

_Requests = Sequence[HandlerRequest]
# Latecomers save a prediction, but hold up the batch while they are read. This caps the hold-up.
_MOST_READING_PER_PREDICTING = 2
# Callers that have just been answered often call again at once. One that misses the batch by a
# moment waits for two, so a batch waits a little for them, for as long as that fills it.
_MOST_WAITING_PER_BATCH, _MOST_WAITING_S = 0.25, 0.02
_BATCHES_BEFORE_WAITING_AGAIN = 8
_POLL_S = 0.0002


class Batcher:
    def __init__(self, handler: Handler, context: Context) -> None:
        self._handler = handler
        self._context = context
        is_on_vertex = bool(os.environ.get("AIP_PREDICT_ROUTE"))
        self._codec = InstancesCodec(handler) if is_on_vertex else handler
        self._last_prediction_s = self._last_batch_s = self._last_ended_at = 0.0
        self._expected_count = self._batches_until_waiting = 0

    def answer(self, requests: _Requests) -> list[Result]:
        """One result for each request, then for each latecomer. If it raises, none has one."""
        handler, context = self._handler, self._context
        if handler.always_batches or context.system_properties["batch_size"] > 1:
            return self._answer_batch(requests)
        (request,) = requests
        with context._viewing(requests):
            data = self._codec.decode(request, context)
            predict = self._predict_lines if type(data) is Lines else handler.predict
            return [self._codec.encode(predict(data, context), request, context)]

    def _answer_batch(self, requests: _Requests) -> list[Result]:
        """Only the prediction is shared. Each request is read, written and refused on its own."""
        handler, context, began_at = self._handler, self._context, time.monotonic()
        results: dict[HandlerRequest, Result] = {}
        data: dict[HandlerRequest, Any] = {}
        for request in self._with_latecomers(requests) if handler.takes_latecomers else requests:
            results[request] = b""  # Holds its place in the order.
            try:
                with context._viewing([request]):
                    data[request] = self._codec.decode(request, context)
            except Exception as error:
                results[request] = error
        started_at = time.monotonic()
        predicted = self._predict_together(data)
        self._last_prediction_s = time.monotonic() - started_at
        for request, predictions in predicted.items():
            try:
                with context._viewing([request]):
                    prediction = _gather(data[request], predictions)
                    results[request] = self._codec.encode(prediction, request, context)
            except Exception as error:
                results[request] = error
        self._last_ended_at = time.monotonic()
        self._last_batch_s = self._last_ended_at - began_at
        self._expected_count = len(results) + context._runtime.count_waiting()
        return list(results.values())

    def _with_latecomers(self, requests: _Requests) -> Iterator[HandlerRequest]:
        """The batch, and then those that arrive while the caller is reading it."""
        started_at, count, unread = time.monotonic(), 0, list(requests)
        on_time, size = len(unread), self._context.system_properties["batch_size"]
        runtime, patience_s = self._context._runtime, self._patience_s(started_at)
        while unread:
            yield from unread
            count += len(unread)
            if min(each.deadline_at for each in unread) < time.monotonic() + 2 * self._last_batch_s:
                patience_s = 0  # A fuller batch is not worth a missed deadline.
            reading_s = max(time.monotonic() - started_at, 1e-9) / count
            affordable = int(_MOST_READING_PER_PREDICTING * self._last_prediction_s / reading_s)
            free_slots = min(size, on_time + affordable) - count
            if free_slots > 0 and patience_s > 0 and count < self._expected_count:
                waited_s = self._await_callers(patience_s)
                patience_s, started_at = patience_s - waited_s, started_at + waited_s
            unread = list(runtime.admit_latecomers(free_slots) if free_slots > 0 else ())

    def _patience_s(self, now: float) -> float:
        self._batches_until_waiting -= 1
        patience_s = min(self._last_batch_s * _MOST_WAITING_PER_BATCH, _MOST_WAITING_S)
        is_under_load = now - self._last_ended_at < _MOST_WAITING_S
        return patience_s if is_under_load and self._batches_until_waiting <= 0 else 0.0

    def _await_callers(self, limit_s: float) -> float:
        """Gives how long it waited."""
        runtime, started_at = self._context._runtime, time.monotonic()
        while not runtime.count_waiting():
            runtime.enter_step("batch_wait")
            if time.monotonic() - started_at >= limit_s:
                self._batches_until_waiting = _BATCHES_BEFORE_WAITING_AGAIN
                break
            time.sleep(_POLL_S)
        return time.monotonic() - started_at

    def _predict_together(self, data: dict[HandlerRequest, Any]) -> dict[HandlerRequest, list[Any]]:
        """Each request's predictions: one, or one for each of its lines."""
        members = [
            (request, item)
            for request, value in data.items()
            for item in (value.records if type(value) is Lines else [value])
        ]
        size = max(len(data), self._context.system_properties["batch_size"])
        gathered: dict[HandlerRequest, list[Any]] = {request: [] for request in data}
        for start in range(0, len(members), size):
            requests, items = map(list, zip(*members[start : start + size], strict=True))
            with self._context._viewing(requests):
                predictions = self._handler.predict_batch(items, self._context)
            for request, prediction in zip(requests, predictions, strict=True):
                gathered[request].append(prediction)
        return gathered

    def _predict_lines(self, lines: Lines, context: Context) -> list[Any]:
        predictions = []
        for record, number in zip(*lines, strict=True):
            try:
                predictions.append(self._handler.predict(record, context))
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
