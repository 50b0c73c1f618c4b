"""OpenAI's routes and errors. A worker reads the request and writes the reply."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec
from flask import Blueprint, Response

from stoker.common import Failure, Settings
from stoker.front.http import Answer, Connection, json_answer
from stoker.front.models import Models
from stoker.front.routes._invoker import Invoker, StreamBroken
from stoker.front.routes._responses import inference, json_response
from stoker_handler._for_server import TARGET_MODEL, Operation

_OPERATIONS: dict[str, Operation] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "complete",
    "/v1/embeddings": "embed",
}
OPENAI_PATHS = {*_OPERATIONS, "/v1/models"}
_OPENS_WITH_A_NAME = re.compile(r"`(\w+)`")


class _Outline(msgspec.Struct):
    model: Annotated[str, msgspec.Meta(min_length=1)]


def openai_routes(models: Models, invoker: Invoker, settings: Settings) -> Blueprint:
    routes = Blueprint("openai", __name__)

    @inference
    def invoke(connection: Connection, operation: Operation) -> Answer:
        pool = prepare = None  # A server's only model answers to any name: SageMaker's is empty.
        if settings.multi_model and TARGET_MODEL.upper() not in connection.request.headers:
            pool, prepare = invoker.find_by_body(connection, _model_in)
        answer = invoker.invoke(
            connection, pool, operation, prepare=prepare, explain=explain_to_openai
        )
        is_whole = isinstance(answer.body, list)
        return answer if is_whole else answer._replace(body=_with_error_event(answer.body))

    for path, operation in _OPERATIONS.items():
        routes.post(path, defaults={"operation": operation}, endpoint=operation)(invoke)

    @routes.get("/v1/models")
    def list_models() -> Response:
        names = models.names()
        data = list(map(describe_to_openai, names))
        return json_response({"object": "list", "data": data, "models": names})  # And KServe's.

    return routes


def describe_to_openai(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "stoker"}


def _model_in(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Outline).model
    except (ValueError, RecursionError) as error:
        raise Failure("bad_input", f"`model` must name one of the models: {error}.") from None


def explain_to_openai(failure: Failure, request_id: str) -> Answer:
    answer = json_answer(failure.status, _error_of(failure, request_id))
    answer.headers.append(("X-Request-Id", request_id))
    # Its clients repeat every 5xx twice, which would cost three workers. A 503 was never begun.
    if failure.status >= 500 and failure.status != 503:
        answer.headers.append(("X-Should-Retry", "false"))
    return answer


def _error_of(failure: Failure, request_id: str) -> object:
    error = msgspec.json.decode(failure.body(request_id))["error"]
    name = _OPENS_WITH_A_NAME.match(failure.message) if failure.status == 400 else None
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    return {"error": error | {"type": kind, "param": name and name[1]}}


def _with_error_event(events: Iterable[bytes]) -> Iterator[bytes]:
    try:
        yield from events
    except StreamBroken as broken:
        yield b"data: %b\n\n" % msgspec.json.encode(_error_of(broken.failure, broken.request_id))
