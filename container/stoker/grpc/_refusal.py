"""Errors as gRPC's callers get them, from the front's statuses and bodies."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import msgspec
from grpc import StatusCode

# As TorchServe has them.
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    409: StatusCode.ABORTED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    416: StatusCode.OUT_OF_RANGE,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# TorchServe's own errors, which have other statuses over gRPC than over HTTP.
_STATUSES_BY_TYPE = {
    "InvalidKeyException": 403,
    "ModelNotFoundException": 500,
    "ModelVersionNotFoundException": 500,
}
# Clients may drop trailers of over 8 KB, and escaping can triple a message.
_MOST_MESSAGE_BYTES = 2048
_MOST_PARTS = 10_000


@dataclass(eq=False)
class Refusal(Exception):
    status: int  # HTTP's.
    message: str

    def __post_init__(self) -> None:
        self.message = self.message.encode()[:_MOST_MESSAGE_BYTES].decode(errors="ignore")

    @classmethod
    def from_reply(cls, status: int, body: bytes, request_id: str | None) -> Self:
        """The body is in the shape of its route's protocol, or is whatever a handler wrote."""
        message = body[:_MOST_MESSAGE_BYTES].decode(errors="replace") or f"Status {status}."
        with suppress(ValueError, RecursionError):
            match msgspec.json.decode(body):
                case {"type": str(kind), "message": str(text)}:
                    status, message = _STATUSES_BY_TYPE.get(kind, status), text
                case {"error": {"message": str(text)} | str(text)} | {"message": str(text)}:
                    message = text
        return cls(status, f"{message} (request {request_id})" if request_id else message)

    @property
    def code(self) -> StatusCode:
        usual = StatusCode.FAILED_PRECONDITION if self.status < 500 else StatusCode.INTERNAL
        return _CODES.get(self.status, usual)

    @property
    def is_denial(self) -> bool:
        """Whether it is the caller that is refused, and not one of its requests."""
        return self.status in (401, 403)


def refuse_too_many(*counts: int) -> None:
    """Each takes two bytes on the wire, but hundreds here, and time that all calls share."""
    if sum(counts) > _MOST_PARTS:
        raise Refusal(400, f"The request has over {_MOST_PARTS} inputs, outputs or parameters.")
