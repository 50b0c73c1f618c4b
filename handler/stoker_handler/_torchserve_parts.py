"""The objects that hang off TorchServe's context. Names and argument order are TorchServe's."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker_handler._protocol import HandlerRequest

_Record = Callable[[str, float, str, bool], None]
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


@dataclass
class Metric:
    _record: _Record
    metric_name: str
    unit: str
    is_counter: bool

    def add_or_update(self, value: float, dimension_values: Any = (), request_id: str = "") -> None:
        self._record(self.metric_name, value, self.unit, self.is_counter)

    def update(self, value: float, request_id: str = "", dimensions: Any = ()) -> None:
        self.add_or_update(value)


class Metrics:
    """`context.metrics`. Dimensions are accepted and dropped."""

    def __init__(self, record: _Record) -> None:
        self._record = record
        self._cached: dict[str, Metric] = {}

    def add_metric(
        self,
        name: str,
        value: float,
        unit: str,
        idx: Any = None,
        dimensions: Any = (),
        metric_type: Any = "counter",
    ) -> None:
        self.add_metric_to_cache(name, unit, (), metric_type).add_or_update(value)

    def add_counter(self, name: str, value: float, idx: Any = None, dimensions: Any = ()) -> None:
        self.add_metric(name, value, "count")

    def add_error(self, name: str, value: float, dimensions: Any = ()) -> None:
        self.add_metric(name, value, "")

    def add_percent(
        self,
        name: str,
        value: float,
        idx: Any = None,
        dimensions: Any = (),
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, "percent", metric_type=metric_type)

    def add_time(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "ms",
        dimensions: Any = (),
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, unit, metric_type=metric_type)

    def add_size(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "MB",
        dimensions: Any = (),
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, unit, metric_type=metric_type)

    def add_metric_to_cache(
        self, metric_name: str, unit: str, dimension_names: Any = (), metric_type: Any = "counter"
    ) -> Metric:
        metric = Metric(self._record, metric_name, unit, _is_counter(metric_type))
        self._cached[metric_name] = metric
        return metric

    def get_metric(self, metric_name: str, metric_type: Any = "counter") -> Metric:
        """A metric that TorchServe's metrics.yaml would have declared is made on first use."""
        known = self._cached.get(metric_name)
        return known or self.add_metric_to_cache(metric_name, "", (), metric_type)


def _is_counter(metric_type: Any) -> bool:
    return bool(getattr(metric_type, "value", metric_type) == "counter")
