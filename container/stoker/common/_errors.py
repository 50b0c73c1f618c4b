"""What can go wrong, as callers and operators are told of it."""

import errno
from dataclasses import dataclass, field
from typing import Any

import msgspec

from stoker_handler._for_server import shortened

# SageMaker relays no more of an error's body than this.
_BODY_LIMIT_BYTES = 2048

STATUS_BY_CODE = {
    "bad_input": 400,
    "context_length_exceeded": 400,
    "unauthorized": 401,
    "session_not_found": 400,
    "not_found": 404,
    "method_not_allowed": 405,
    "not_acceptable": 406,
    "request_timeout": 408,
    "already_loaded": 409,
    "session_lost": 410,
    "payload_too_large": 413,
    "unsupported_media_type": 415,
    "cancelled": 499,  # Only ever logged: the caller has left.
    "handler_error": 500,
    "worker_died": 500,
    "gpu_error": 500,
    "internal_error": 500,
    "load_failed": 500,
    "unavailable": 503,
    "model_loading": 503,
    "overloaded": 503,
    "too_many_sessions": 503,
    "deadline_exceeded": 504,
    "out_of_memory": 507,
}


class StartError(Exception):
    """The server cannot start. The text names the cause and the remedy."""


class NoRoom(StartError):
    """The disk is too full."""

    errno = errno.ENOSPC


@dataclass(eq=False)
class Failure(Exception):
    """Why a request gets no result. `details` go to the log. The caller gets only a diagnosis."""

    code: str
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    status: int = 0

    def __post_init__(self) -> None:
        self.status = self.status or STATUS_BY_CODE[self.code]

    def body(self, request_id: str) -> bytes:
        limit_chars = _BODY_LIMIT_BYTES
        while True:
            message = encodable(shortened(self.message, limit_chars))
            error = {"code": self.code, "message": message, "request_id": request_id}
            if "diagnosis" in self.details:  # So that a caller can choose to retry, or to shrink.
                error |= {name: self.details[name] for name in ("diagnosis", "hint")}
            body = msgspec.json.encode({"error": error})
            if len(body) <= _BODY_LIMIT_BYTES or not limit_chars:
                return body
            limit_chars = limit_chars * 7 // 8


def encodable(text: str) -> str:
    """The text with any lone surrogates spelt out, since UTF-8 cannot carry them."""
    return text.encode(errors="backslashreplace").decode()
