"""Vertex AI's `instances` and `predictions`, around a handler that knows nothing of them."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stoker_handler._codecs.arrays import holds_numbers
from stoker_handler._codecs.json_ import Lines, read_json, write_json
from stoker_handler._context import Context
from stoker_handler._dialects.protocol import Handler
from stoker_handler._errors import BadInput
from stoker_handler._media_types import BINARY, JSON, JSON_LINES_TYPES, bare_type
from stoker_handler._protocol import HandlerRequest, Result

_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")
_NO_PLACE_FOR_PARAMETERS = (
    "`parameters` can reach this model only in an instance that is an object."
)


class InstancesCodec:
    """Each instance is given to the handler as the body of a request."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def decode(self, request: HandlerRequest, context: Context) -> Any:
        handler, body = self._handler, None
        if request.operation == "instances" and not handler.reads_instances:
            with suppress(BadInput):  # rawPredict passes any body on.
                body = read_json(request.body)
        if not (isinstance(body, dict) and "instances" in body):
            return handler.decode(request, context)
        if not (isinstance(instances := body["instances"], list) and instances):
            raise BadInput("`instances` must be a list with something in it.")
        parameters = body.get("parameters")
        if handler.reads_rows and holds_numbers(instances) and not parameters:
            lines = b"\n".join(map(write_json, instances))
            request.reply_plan = _part_of(request, lines, JSON_LINES_TYPES[0], JSON_LINES_TYPES[0])
            return handler.decode(request.reply_plan, context)
        request.reply_plan, request.record_count, items = [], len(instances), []
        for number, instance in enumerate(instances, 1):
            try:
                part = _part_of(request, *self._body_of(instance, parameters), "*/*")
                request.reply_plan.append(part)
                items.append(handler.decode(part, context))
                if handler.dialect == "torchserve" and part.header("Content-Type") == JSON:
                    items[-1] = _as_row(read_json(part.body), items[-1])
                if parameters and part.header("Content-Type") != JSON:
                    if not isinstance(items[-1], dict):
                        raise BadInput(_NO_PLACE_FOR_PARAMETERS)
                    items[-1].setdefault("parameters", parameters)
            except BadInput as error:
                error.args = (f"Instance {number}: {error}",)
                raise
        return Lines(items, range(1, len(items) + 1))

    def encode(self, prediction: Any, request: HandlerRequest, context: Context) -> Result:
        plan = request.reply_plan
        if isinstance(plan, HandlerRequest):
            predictions: Sequence[bytes] = self._body(prediction, plan, context).splitlines()
            if len(predictions) != plan.record_count:
                raise ValueError(
                    f"{plan.record_count} instances got {len(predictions)} predictions"
                )
        elif isinstance(plan, list):
            bodies = (self._body(*pair, context) for pair in zip(prediction, plan, strict=True))
            predictions = list(map(_as_json, bodies, plan))
        else:
            return self._handler.encode(prediction, request, context)
        request.set_reply_header("Content-Type", JSON)
        return b'{"predictions": [%b]}' % b", ".join(predictions)

    def _body_of(self, instance: Any, parameters: Any) -> tuple[bytes, str]:
        if isinstance(instance, dict) and instance.keys() == {"b64"}:
            data = _from_base64(instance)
            return data, "image/x-image" if data.startswith(_IMAGE_STARTS) else BINARY
        wants_inputs = self._handler.dialect in ("huggingface", "endpoints")
        if wants_inputs and not (isinstance(instance, dict) and "inputs" in instance):
            instance = {"inputs": instance}
        if parameters:
            if not isinstance(instance, dict):
                raise BadInput(_NO_PLACE_FOR_PARAMETERS)
            instance = {"parameters": parameters} | instance
        return write_json(instance), JSON

    def _body(self, prediction: Any, part: HandlerRequest, context: Context) -> bytes:
        result = self._handler.encode(prediction, part, context)
        if isinstance(result, Exception):
            raise result
        return b"".join(result) if isinstance(result, Iterator) else bytes(result)


def _as_row(instance: Any, as_a_body: dict[str, Any]) -> dict[str, Any]:
    """On Vertex AI, an instance's keys are those of a TorchServe handler's row."""
    if not isinstance(instance, dict):
        return as_a_body
    row = {
        key: _from_base64(value) if isinstance(value, dict) and value.keys() == {"b64"} else value
        for key, value in instance.items()
    }
    return row if row.keys() & {"data", "body"} else as_a_body | row


def _from_base64(value: dict[str, Any]) -> bytes:
    try:
        return base64.b64decode(value["b64"], validate=True)
    except (TypeError, ValueError):
        raise BadInput("An instance's `b64` is not base64.") from None


def _part_of(
    request: HandlerRequest, body: bytes, content_type: str, accept: str
) -> HandlerRequest:
    headers = request.headers | {"CONTENT-TYPE": content_type, "ACCEPT": accept}
    return replace(
        request,
        body=bytearray(body),
        headers=headers,
        reply_headers={},
        reply_plan=None,
        record_count=None,
    )


def _as_json(body: bytes, part: HandlerRequest) -> bytes:
    types = (value for name, value in part.reply_headers.items() if name.lower() == "content-type")
    if bare_type(next(types, None)) != "text/plain":
        with suppress(BadInput):
            return write_json(read_json(body))
    with suppress(UnicodeDecodeError):
        return write_json(body.decode())
    return write_json({"b64": base64.b64encode(body).decode()})
