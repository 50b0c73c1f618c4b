"""Stoker's failures, as TorchServe would have put them. The log keeps Stoker's words."""

import re

from stoker.common import Failure, encodable
from stoker.front.http import Answer, json_answer
from stoker.torchserve import Refusal

_SEE_DOCS = "please refer to API document."
_INTERNAL = "InternalServerException"
_KINDS = {
    400: "BadRequestException",
    404: "ResourceNotFoundException",
    405: "MethodNotAllowedException",
    408: "RequestTimeoutException",
    503: "ServiceUnavailableException",
}
_RAISED = re.compile(r"(\S+|The handler) raised ")


def reworded(answer: Answer, failure: Failure) -> Answer:
    status, kind, message = _as_torchserves(failure)
    body = json_answer(status, {"code": status, "type": kind, "message": encodable(message)}).body
    return Answer(status, answer.headers, body)


def _as_torchserves(failure: Failure) -> tuple[int, str, str]:
    status, message = failure.status, failure.message
    if isinstance(failure, Refusal):
        return status, failure.kind, message
    if failure.code == "handler_error" and _RAISED.match(message):
        return 503, _INTERNAL, "Prediction failed"  # TorchServe told no caller the exception.
    if failure.code == "handler_error" and message.startswith("The handler"):
        return 503, _INTERNAL, f"Invalid model predict output. {message}"
    if "stage" in failure.details:  # The handler chose its status.
        return status, _INTERNAL, message
    match failure.code:
        case "unauthorized":
            said = "Token either incorrect, expired, or not provided correctly"
            return 400, "InvalidKeyException", f"Token Authorization failed. {said}"
        case "not_found":
            message = f"Requested resource is not found, {_SEE_DOCS} {message}"
        case "method_not_allowed":
            message = f"Requested method is not allowed, {_SEE_DOCS} {message}"
        case "worker_died":
            message = f"Worker died. {message}"
        case "payload_too_large":
            message = "The body is too large. Raise max_request_size in config.properties."
    return status, _KINDS.get(status, _INTERNAL), message
