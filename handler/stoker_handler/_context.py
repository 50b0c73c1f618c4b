"""The context that handler functions may take: TorchServe's members, and Stoker's own."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import inf
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Any

from stoker_handler._calls import Call, current_call, is_for_another_request, is_in_a_call
from stoker_handler._errors import SessionNotFound, TooManySessions
from stoker_handler._metrics import Metrics
from stoker_handler._protocol import (
    CUSTOM_ATTRIBUTES,
    UNKNOWN_SESSION,
    HandlerRequest,
    Runtime,
    Session,
    sequence_header,
)
from stoker_handler._torchserve_parts import ChunkSocket, Headers, RequestProcessor

if TYPE_CHECKING:
    import torch

_NO_REQUEST = (
    "This context belongs to no request here. A thread or task that outlives a request, or serves "
    "many, must be handed the context that each request's own function was given."
)
_WHOSE = (
    "This task or thread was started by one request, and has used the context of another. Pass it "
    "its own request's context, and not one that is stored, as in `self.context`. If it serves "
    "many requests, read their headers and sessions before you hand them to it."
)


class Context:
    """Each call gets one of its own, for its request. All of them share their other members."""

    __slots__ = ("__dict__", "__weakref__", "_call")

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
        self.cl_socket = ChunkSocket(lambda *chunk: self._runtime.send_chunk(*chunk))
        self.stopping_criteria = None
        self.header_key_sequence_id = sequence_header("id", os.environ)
        self.header_key_sequence_start = sequence_header("start", os.environ)
        self.header_key_sequence_end = sequence_header("end", os.environ)
        self.preloaded: Any = None
        self._device = device
        self._runtime = Runtime()
        self._stand_in = HandlerRequest("", bytearray(), {})  # For a unit test's sessions.
        self._call: Call | None = None

    @property
    def device(self) -> "torch.device":
        """Where the model belongs."""
        import torch

        return torch.device(self._device)

    @property
    def request_id(self) -> str | None:
        """The id that the log and any error give this request."""
        return requests[0].id if (requests := self._requests) else None

    @property
    def custom_attributes(self) -> str | None:
        """The caller's CustomAttributes. Assign to it to send some back."""
        return None if self._is_loading else self._request(0).header(CUSTOM_ATTRIBUTES)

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
        self._runtime.note_deadline_check()
        call = current_call(self._call)
        if not (call and all(map(self._runtime.is_cancelled, call.requests))):
            return False
        for request in call.requests:
            request.saw_cancellation = True
        return True

    def shield(self) -> AbstractContextManager[None]:
        """A `with` block that is never interrupted. Entering one says that state must be kept."""
        return self._runtime.shield()

    def open_session(self) -> dict[Any, Any]:
        """Open a session for this caller, and give its dict. The reply carries its id."""
        request = self._request_with_session()
        if not (request.opened_session or (request.session and request.session.is_sequence)):
            if request.is_streaming:
                raise RuntimeError("Open the session before the first chunk, which carries its id.")
            if request.no_room_for_session:
                raise TooManySessions(request.no_room_for_session)
            request.opened_session = self._runtime.open_session()
        if (data := self.session) is None:
            raise RuntimeError("A request cannot open a session again once it has closed it.")
        return data

    @property
    def session(self) -> dict[Any, Any] | None:
        """The dict of the session that this request has opened, or that its caller named."""
        if (session := self._session) and session.data is None:
            session.data = self._runtime.read_session(session)
        return session.data if session else None

    @property
    def session_id(self) -> str | None:
        return session.id if (session := self._session) else None

    def close_session(self) -> None:
        """End the session, if there is one."""
        if session := self._session:
            session.is_closed = True

    @property
    def _session(self) -> Session | None:
        request = self._request_with_session()
        if not (session := request.opened_session or request.session) or session.is_closed:
            return None
        if not (session.key or session.is_new):
            raise SessionNotFound(UNKNOWN_SESSION)
        return session

    def _request_with_session(self) -> HandlerRequest:
        if (call := current_call(self._call)) and call.is_batch:
            raise RuntimeError("A batch has no one session. Use it in input_fn or output_fn.")
        if call and call.is_over:
            raise RuntimeError(
                "This context's request is over, and so its session is closed to it."
            )
        return self._stand_in if self._is_loading else self._request(0)

    def _for(self, call: Call) -> "Context":
        own = object.__new__(type(self))
        object.__setattr__(own, "__dict__", self.__dict__)
        object.__setattr__(own, "_call", call)
        return own

    def _resume(self, request: HandlerRequest) -> None:
        self.__dict__.update(request.attributes)

    def _keep_requests_apart(self) -> None:
        object.__setattr__(self, "__class__", _ConcurrentContext)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is set for one request of a batch is put back when its turn comes again."""
        object.__setattr__(self, name, value)
        call = current_call(getattr(self, "_call", None))
        if call and len(call.requests) == 1 and name in self.__dict__:
            call.requests[0].attributes[name] = value

    @property
    def _requests(self) -> Sequence[HandlerRequest]:
        return call.requests if (call := current_call(self._call)) else ()

    @property
    def _is_loading(self) -> bool:
        """Or checking its health. With no request on another thread, there may be a mistake."""
        return not (self._requests or is_in_a_call()) and current_thread() is main_thread()

    def _request(self, index: int) -> HandlerRequest:
        if not (requests := self._requests):
            raise IndexError(_NO_REQUEST)
        return requests[index]

    @property
    def _assigned(self) -> dict[str, Any]:
        return call.assigned if (call := current_call(self._call)) else {}

    # TorchServe's members keep TorchServe's names and argument order.

    @property
    def request_ids(self) -> Any:
        ids = {index: request.id for index, request in enumerate(self._requests)}
        return self._assigned.get("request_ids", ids or None)

    @request_ids.setter
    def request_ids(self, value: dict[int, str] | None) -> None:
        self._assigned["request_ids"] = value

    def get_request_id(self, idx: int = 0) -> str | None:
        return (self.request_ids or {}).get(idx)

    @property
    def request_processor(self) -> Any:
        processors = [RequestProcessor(request) for request in self._requests]
        return self._assigned.get("request_processor", processors or None)

    @request_processor.setter
    def request_processor(self, value: list[RequestProcessor] | None) -> None:
        self._assigned["request_processor"] = value

    def get_sequence_id(self, idx: int) -> str | None:
        return self._request(idx).header(self.header_key_sequence_id)

    def get_request_header(self, idx: int, key: str) -> Any:
        return RequestProcessor(self._request(idx)).get_request_property(key)

    def get_all_request_header(self, idx: int) -> Headers:
        return RequestProcessor(self._request(idx)).get_request_properties()

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self._request(idx).set_reply_header(key, value)

    def get_response_headers(self, idx: int) -> dict[str, str]:
        return self._request(idx).reply_headers

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> str | None:
        return self._request(idx).reply_header("Content-Type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if not self._is_loading:  # A function handler is called at load too.
            RequestProcessor(self._request(idx)).report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for idx in range(len(self._requests)):
            self.set_response_status(code, phrase, idx)

    def get_response_status(self, idx: int) -> tuple[int, str]:
        return self._request(idx).status, self._request(idx).phrase


class _ConcurrentContext(Context):
    """Where requests run side by side, what one of them sets on a context is its own."""

    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(Context, name) or not self._requests:
            object.__setattr__(self, name, value)
        else:
            self._request(0).attributes[name] = value

    def __getattribute__(self, name: str) -> Any:
        call = None if hasattr(Context, name) else current_call(self._call)
        if call and name in call.requests[0].attributes:
            return self._request(0).attributes[name]
        return object.__getattribute__(self, name)

    def _resume(self, request: HandlerRequest) -> None:
        pass

    def _request(self, index: int) -> HandlerRequest:
        if self._call and is_for_another_request(self._call):
            raise RuntimeError(_WHOSE)
        return super()._request(index)
