"""The SageMaker runtime's own routes, so that an AWS SDK can be pointed at a local container.

They answer as the platform would after calling /invocations. Any endpoint name will do, and
signatures are not checked.
"""

from collections.abc import Iterator

from flask import Blueprint
from werkzeug.datastructures import Headers

from stoker._logs import Log
from stoker.common import MB, Failure
from stoker.front.http import Answer, Connection, json_answer
from stoker.front.routes import _event_stream
from stoker.front.routes._invoker import Invoker, StreamBroken
from stoker.front.routes._responses import inference
from stoker.front.routes._trace_id import traced_request_id
from stoker_handler._for_server import (
    CLOSED_SESSION_ID,
    CUSTOM_ATTRIBUTES,
    NEW_SESSION,
    NEW_SESSION_ID,
    SESSION_ID,
)

# The API has no field for any other header, so a caller must not come to rely on one.
_RELAYED_HEADERS = CUSTOM_ATTRIBUTES, NEW_SESSION_ID, CLOSED_SESSION_ID
_HOSTS_OWN_ERRORS = {
    "bad_input": (400, "ValidationError"),
    "not_found": (400, "ValidationError"),
    "model_loading": (429, "ModelNotReadyException"),
}
_MOST_MESSAGE_CHARACTERS = 2048
# A handler's stream may be endless, and InvokeEndpoint has to hold all of it.
_MOST_GATHERED_BYTES = 100 * MB


def runtime_api_routes(invoker: Invoker, log: Log) -> Blueprint:
    routes = Blueprint("runtime_api", __name__, url_prefix="/endpoints/<name>")

    @routes.post("/invocations")
    @inference
    def invoke_endpoint(connection: Connection, name: str) -> Answer:
        try:
            return _whole_reply(connection, invoker.invoke(connection))
        except Failure as failure:  # Its TargetModel could not be loaded.
            request_id = traced_request_id(connection.request.headers, log)
            log.emit_failure(failure, request_id=request_id)
            return _load_error(failure, request_id)

    @routes.post("/invocations-response-stream")
    @inference
    def invoke_endpoint_with_response_stream(connection: Connection, name: str) -> Answer:
        headers = connection.request.headers
        headers["ACCEPT"] = headers.get("X-AMZN-SAGEMAKER-ACCEPT", "*/*")  # As SageMaker does.
        answer = invoker.invoke(connection)
        if answer.status >= 400:
            return _whole_reply(connection, answer)
        relayed = _relayed_headers(connection, answer, "X-Amzn-SageMaker-Content-Type")
        return Answer(
            200, [*relayed, ("Content-Type", _event_stream.CONTENT_TYPE)], _events(answer)
        )

    return routes


def _whole_reply(connection: Connection, answer: Answer) -> Answer:
    request_id = dict(answer.headers)["X-Request-Id"]
    try:
        pieces = _gather(answer, request_id)
    except StreamBroken as broken:
        return _model_error(broken.failure.status, broken.failure.body(request_id), request_id)
    if answer.status >= 400:
        return _model_error(answer.status, b"".join(pieces), request_id)
    return Answer(200, _relayed_headers(connection, answer, "Content-Type"), pieces)


def _gather(answer: Answer, request_id: str) -> list[bytes]:
    if isinstance(answer.body, list):
        return answer.body
    gathered = bytearray()
    for piece in answer.body:
        gathered += piece
        if len(gathered) > _MOST_GATHERED_BYTES:
            message = (
                f"The handler streamed over {_MOST_GATHERED_BYTES // MB} MB. "
                "Call InvokeEndpointWithResponseStream."
            )
            raise StreamBroken(Failure("handler_error", message), request_id)
    return [bytes(gathered[start : start + MB]) for start in range(0, len(gathered), MB)]


def _events(answer: Answer) -> Iterator[bytes]:
    try:
        for piece in answer.body:
            yield piece and _event_stream.payload_part(piece)
    except StreamBroken as broken:
        is_late = broken.failure.code == "deadline_exceeded"
        yield _event_stream.model_stream_error(
            "ModelInvocationTimeExceeded" if is_late else "StreamBroken",
            broken.failure.body(broken.request_id).decode(),
        )


def _relayed_headers(
    connection: Connection, answer: Answer, name_for_content_type: str
) -> list[tuple[str, str]]:
    given = Headers(answer.headers)
    # A container names a new session in the header by which callers name an old one.
    if connection.request.headers.get(SESSION_ID.upper()) == NEW_SESSION and SESSION_ID in given:
        given.setdefault(NEW_SESSION_ID, given[SESSION_ID])
    return [
        *((name, given[name]) for name in _RELAYED_HEADERS if name in given),
        (name_for_content_type, given.get("Content-Type", "application/octet-stream")),
        ("X-Amzn-RequestId", given["X-Request-Id"]),
        ("X-Amzn-Invoked-Production-Variant", "AllTraffic"),
    ]


def _load_error(failure: Failure, request_id: str) -> Answer:
    if failure.code not in _HOSTS_OWN_ERRORS:
        return _model_error(failure.status, failure.body(request_id), request_id)
    status, kind = _HOSTS_OWN_ERRORS[failure.code]
    return _aws_error(status, kind, {"Message": failure.message}, request_id)


def _model_error(status: int, body: bytes, request_id: str) -> Answer:
    """Whatever the container's status, the caller gets a 424, which no SDK retries."""
    text = body[: 4 * _MOST_MESSAGE_CHARACTERS].decode(errors="replace")[:_MOST_MESSAGE_CHARACTERS]
    side = "client" if status < 500 else "server"
    error = {
        "ErrorCode": "CLIENT_ERROR_FROM_MODEL" if status < 500 else "INTERNAL_FAILURE_FROM_MODEL",
        "Message": f'Received {side} error ({status}) from primary with message "{text}".',
        "OriginalStatusCode": status,
        "OriginalMessage": text,
    }
    return _aws_error(424, "ModelError", error, request_id)


def _aws_error(status: int, kind: str, error: object, request_id: str) -> Answer:
    answer = json_answer(status, error)
    answer.headers.extend([("X-Amzn-ErrorType", kind), ("X-Amzn-RequestId", request_id)])
    return answer
