"""What passes between the server and a handler's context. Not for handler authors."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal

CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
# The name under which a TorchServe handler gets a body that is no form, if that is not `body`.
FIELD_HEADER = "X-Stoker-Field"
SESSION_ID = "X-Amzn-SageMaker-Session-Id"
NEW_SESSION_ID = "X-Amzn-SageMaker-New-Session-Id"
CLOSED_SESSION_ID = "X-Amzn-SageMaker-Closed-Session-Id"
NEW_SESSION = "NEW_SESSION"  # In place of an id, it names none.
UNKNOWN_SESSION = "No session has that id: it was closed, has expired or never was. Open a new one."
KV_CACHE_TOKENS = "STOKER_KV_CACHE_TOKENS"
MAIN_MODULE = "STOKER_MAIN_MODULE"
TARGET_MODEL = "X-Amzn-SageMaker-Target-Model"
# A batch transform's default payload, and its limit on all the payloads in flight together.
DEFAULT_PAYLOAD_MB, MOST_PAYLOAD_MB = 6, 100
# Which kind of route a request came by: SageMaker's, three of TorchServe's, the Open Inference
# Protocol's, Vertex AI's or three of OpenAI's.
Operation = Literal[
    "invoke", "predict", "explain", "describe", "infer", "instances", "chat", "complete", "embed"
]
OPENAI_FUNCTIONS = {"chat": "chat_fn", "complete": "chat_fn", "embed": "embed_fn"}

# A whole reply, the chunks of a stream, or the error of one request in a batch.
Result = bytes | Iterator[bytes] | Exception


@dataclass(slots=True, eq=False)
class Session:
    """A session, as one request has used it."""

    id: str
    key: str  # The server's name for it, which no caller knows. Empty if it has no such session.
    is_sequence: bool = False  # TorchServe's or Triton's, which callers open.
    is_new: bool = False  # This request has opened it.
    is_closed: bool = False
    data: dict[Any, Any] | None = None  # Once the handler has asked for it.


class WholeBody(bytes):
    """As a stream's first chunk, it is the whole reply, and no stream."""


@dataclass(slots=True, eq=False)
class HandlerRequest:
    """One request, and the status and headers that its reply will have."""

    id: str
    body: bytearray
    headers: dict[str, str]  # Names are in upper case.
    deadline_at: float = inf  # On time.monotonic().
    deadline_s: float = inf  # What a stream gets afresh after each chunk.
    query: str = ""
    operation: Operation = "invoke"
    model_name: str = ""  # As its route named it.
    slot: int = -1  # Where the front flags it as cancelled, until it is over. -1 with no caller.
    session: Session | None = None  # The one that its caller named.
    no_room_for_session: str = ""  # Why it may not open one.
    opened_session: Session | None = None
    status: int = 200
    phrase: str = ""
    reply_headers: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)  # The handler's, set on its context.
    # What a dialect learnt from reading the body.
    record_count: int | None = None
    field_types: dict[str, str] | None = None
    reply_plan: Any = None  # What its protocol needs to know to write the reply.
    # Kept where a batch may be tried again: torch.frombuffer, say, lets a handler change `body`.
    body_as_sent: bytes = b""
    takes_turns: bool = True  # Its generator may run between the chunks of its batch's others.
    is_streaming: bool = False  # Its status and headers have been sent.
    is_over: bool = False
    was_cancelled: bool = False  # Once it is over.
    saw_cancellation: bool = False  # The handler has been told, so its answer may be cut short.

    def start_over(self) -> None:
        self.body, self.status, self.reply_headers = bytearray(self.body_as_sent), 200, {}
        self.opened_session = None

    def header(self, name: str) -> str | None:
        return self.headers.get(name.upper())

    def reply_header(self, name: str) -> str | None:
        wanted = name.lower()
        return next((v for key, v in self.reply_headers.items() if key.lower() == wanted), None)

    def set_reply_header(self, name: str, value: str) -> None:
        for existing in self.reply_headers:
            if existing.lower() == name.lower():
                name = existing
        self.reply_headers[name] = value


class Runtime:
    """What a context needs from the server. This base class stands for having no server."""

    def enter_step(self, name: str) -> None:
        """Count time from now against the function called `name`."""

    def is_cancelled(self, request: HandlerRequest) -> bool:
        return False

    def note_deadline_check(self) -> None:
        """The handler has looked whether it should stop, so it may stop by itself."""

    def shield(self) -> AbstractContextManager[None]:
        return nullcontext()

    def send_chunk(self, request_id: str, chunk: bytes) -> None:
        """Send part of a reply now. The request's result then becomes the last chunk."""

    def record_metric(self, name: str, value: float, unit: str, is_counter: bool) -> None:
        """Publish one of the handler's own measurements."""

    def open_session(self) -> Session:
        return Session(secrets.token_hex(16), "", is_new=True, data={})

    def read_session(self, session: Session) -> dict[Any, Any]:
        return {}


def sequence_header(part: str, environ: Mapping[str, str]) -> str:
    """TorchServe's header for a sequence's `id`, `start` or `end`, which users may rename."""
    name = f"ts_request_sequence_{part}"
    return environ.get(name.upper()) or environ.get(f"TS_HEADER_KEY_SEQUENCE_{part.upper()}", name)
