"""The context that handler functions may take: TorchServe's members, and Stoker's own."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

from stoker_handler._metrics import Metrics
from stoker_handler._protocol import CUSTOM_ATTRIBUTES, HandlerRequest, Runtime
from stoker_handler._torchserve_parts import ChunkSocket, Headers, RequestProcessor

if TYPE_CHECKING:
    import torch

_T = TypeVar("_T")


class Context:
    """One object for the life of a worker. Its request members describe the call in progress."""

    def __init__(self, model_dir: str = ".", *, device: str = "cpu") -> None:
        self.model_name = "model"
        self.manifest: dict[str, Any] | None = None
        self.model_yaml_config: dict[str, Any] = {}
        self.system_properties: dict[str, Any] = {
            "model_dir": model_dir,
            # A worker sees only its own GPUs, so its first is always number 0.
            "gpu_id": 0 if device == "cuda" else None,
            "batch_size": 1,
            "server_name": "MMS",
            "server_version": "0.12.0",
            "limit_max_image_pixels": True,
        }
        self.metrics = Metrics(self, lambda *metric: self._runtime.record_metric(*metric))
        self.cl_socket = ChunkSocket(self._send_chunk)
        self.stopping_criteria = None
        self.header_key_sequence_id = _sequence_header("id")
        self.header_key_sequence_start = _sequence_header("start")
        self.header_key_sequence_end = _sequence_header("end")
        self.preloaded: Any = None
        self._device = device
        self._runtime = Runtime()
        self._requests: Sequence[HandlerRequest] = ()
        # What a handler has put in place of a request member, and the requests that it holds for.
        self._assigned: dict[str, tuple[Sequence[HandlerRequest], Any]] = {}

    @property
    def device(self) -> "torch.device":
        """Where the model belongs."""
        import torch

        return torch.device(self._device)

    @property
    def request_id(self) -> str | None:
        """The id that the log and any error give this request."""
        return self._requests[0].id if self._requests else None

    @property
    def custom_attributes(self) -> str | None:
        """The caller's CustomAttributes. Assign to it to send some back."""
        return self._requests[0].header(CUSTOM_ATTRIBUTES) if self._requests else None

    @custom_attributes.setter
    def custom_attributes(self, value: str) -> None:
        self.set_response_header(0, CUSTOM_ATTRIBUTES, value)

    @property
    def remaining_s(self) -> float:
        """Seconds until the deadline; infinite outside a request."""
        self._runtime.note_deadline_check()
        deadline_at = min((request.deadline_at for request in self._requests), default=inf)
        return max(0.0, deadline_at - time.monotonic())

    @property
    def cancelled(self) -> bool:
        """Whether nobody is waiting for the answer any more."""
        requests, runtime = self._requests, self._runtime
        runtime.note_deadline_check()
        is_cancelled = bool(requests) and all(map(runtime.is_cancelled, requests))
        return is_cancelled or runtime.is_thread_cancelled()

    def shield(self) -> AbstractContextManager[None]:
        """Put off cancellation until a `with` block ends. A worker can still be killed in one."""
        return self._runtime.shield()

    def _viewing(self, requests: Sequence[HandlerRequest]) -> "_View":
        """For a `with` block, within which the request members describe these."""
        return _View(self, requests)

    def _send_chunk(self, request_id: str, chunk: bytes) -> None:
        for request in self._requests:
            if request.id == request_id:
                self._runtime.send_chunk(request, chunk)

    def _unless_assigned(self, name: str, value: _T) -> _T:
        requests, assigned = self._assigned.get(name, (None, value))
        return assigned if requests is self._requests else value

    # TorchServe's members keep TorchServe's names and argument order.

    @property
    def request_ids(self) -> dict[int, str] | None:
        ids = {index: request.id for index, request in enumerate(self._requests)}
        return self._unless_assigned("request_ids", ids or None)

    @request_ids.setter
    def request_ids(self, value: dict[int, str] | None) -> None:
        self._assigned["request_ids"] = self._requests, value

    def get_request_id(self, idx: int = 0) -> str | None:
        return (self.request_ids or {}).get(idx)

    @property
    def request_processor(self) -> list[RequestProcessor] | None:
        processors = [RequestProcessor(request) for request in self._requests]
        return self._unless_assigned("request_processor", processors or None)

    @request_processor.setter
    def request_processor(self, value: list[RequestProcessor] | None) -> None:
        self._assigned["request_processor"] = self._requests, value

    def get_sequence_id(self, idx: int) -> str | None:
        return self._requests[idx].header(self.header_key_sequence_id)

    def get_request_header(self, idx: int, key: str) -> Any:
        return RequestProcessor(self._requests[idx]).get_request_property(key)

    def get_all_request_header(self, idx: int) -> Headers:
        return RequestProcessor(self._requests[idx]).get_request_properties()

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self._requests[idx].set_reply_header(key, value)

    def get_response_headers(self, idx: int) -> dict[str, str]:
        return self._requests[idx].reply_headers

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> str | None:
        return self._requests[idx].reply_header("Content-Type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if self._requests:  # A function handler is called at load too.
            RequestProcessor(self._requests[idx]).report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for idx in range(len(self._requests)):
            self.set_response_status(code, phrase, idx)

    def get_response_status(self, idx: int) -> tuple[int, str]:
        return self._requests[idx].status, self._requests[idx].phrase


def _sequence_header(part: str) -> str:
    default = f"ts_request_sequence_{part}"
    return os.environ.get(default.upper(), default)


class _View:
    """Several times cheaper than a contextmanager, and every request pays for it."""

    def __init__(self, context: Context, requests: Sequence[HandlerRequest]) -> None:
        self._context, self._earlier, context._requests = context, context._requests, requests

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: object) -> None:
        self._context._requests = self._earlier
