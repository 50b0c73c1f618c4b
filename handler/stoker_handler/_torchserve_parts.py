"""The objects that hang off TorchServe's context. Names and argument order are TorchServe's."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker_handler._protocol import HandlerRequest

# TorchServe tells a handler which route was called through headers of its own.
_HEADERS_BY_OPERATION = {
    "predict": {"EXPLAIN": "False"},
    "explain": {"EXPLAIN": "True"},
    "describe": {"DESCRIBE": "True"},
}


class Headers(dict[str, Any]):
    """Finds a name in any case, since the spelling that was sent does not reach a worker."""

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if key.lower() == name.lower():
                return value
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return self.get(str(name)) is not None

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


@dataclass
class RequestProcessor:
    _request: HandlerRequest

    def get_request_property(self, key: str) -> Any:
        value = self._headers().get(key.upper())
        return self._fields().get(key) if value is None else value

    def get_request_properties(self) -> Headers:
        headers = {
            name.title().replace("Sagemaker", "SageMaker"): value
            for name, value in self._headers().items()
        }
        return Headers({**self._fields(), **headers})

    def add_response_property(self, key: str, value: str) -> None:
        self._request.set_reply_header(key, value)

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        self._request.status, self._request.phrase = code, reason_phrase or ""

    def get_response_header(self, key: str) -> str | None:
        return self._request.reply_header(key)

    def get_response_headers(self) -> dict[str, str]:
        return self._request.reply_headers

    def get_response_status_code(self) -> int:
        return self._request.status

    def get_response_status_phrase(self) -> str:
        return self._request.phrase

    def _headers(self) -> dict[str, str]:
        return self._request.headers | _HEADERS_BY_OPERATION.get(self._request.operation, {})

    def _fields(self) -> dict[str, dict[str, str]]:
        types = self._request.field_types or {}
        return {name: {"content-type": content_type} for name, content_type in types.items()}


class ChunkSocket:
    """Takes the frames that `send_intermediate_predict_response` writes for TorchServe's front."""

    def __init__(self, send_chunk: Callable[[str, bytes], None]) -> None:
        self._send_chunk = send_chunk

    def sendall(self, frame: bytes | bytearray) -> None:
        stream = io.BytesIO(frame)

        def number() -> int:
            return int.from_bytes(stream.read(4), "big", signed=True)

        def sized() -> bytes:
            return stream.read(number())

        status, message = number(), sized()
        if status >= 400:
            raise RuntimeError(f"An intermediate response failed: {message.decode()}")
        while (id_bytes := number()) > 0:
            request_id = stream.read(id_bytes).decode()
            # The type, status, phrase and headers were copied from the request: it has them.
            sized(), number(), sized()
            for _ in range(2 * number()):
                sized()
            self._send_chunk(request_id, sized())
