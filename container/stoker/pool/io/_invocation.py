"""One request's passage through the pool, as the greenlet that serves its caller sees it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gevent.hub import Waiter

from stoker.common import MB, Failure
from stoker.pool.policy import Request
from stoker_handler._protocol import Operation

# A stream may get this far ahead of its reader before it is paused.
_STREAM_BUFFER_BYTES = 1 * MB
_STREAM_BUFFER_PARTS = 1024

Head = tuple[int, dict[str, str]]  # A reply's status and headers.


@dataclass(slots=True)
class Part:
    """A whole reply, or one chunk of a stream."""

    pieces: list[bytes]
    size_bytes: int
    is_last: bool
    head: Head | None = None  # With the first part.


@dataclass(slots=True, eq=False)
class Invocation:
    request: Request
    headers: dict[str, str]  # For the handler, with names in upper case.
    query: str = ""
    operation: Operation = "invoke"
    model_name: str = ""  # As its route named it.
    body: list[bytes] = field(default_factory=list)
    body_bytes: int = 0
    status: int = 0
    reply_headers: dict[str, str] = field(default_factory=dict)
    reply_bytes: int = 0
    has_ended: bool = False
    resume: Callable[[], None] | None = None  # Set while its stream is paused.
    _parts: deque[Part | Failure] = field(default_factory=deque)
    _buffered_bytes: int = 0
    _taker: Any = None

    def put(self, part: Part | Failure) -> None:
        self.store(part)
        if self._taker:
            self._taker.hub.loop.run_callback(self.wake)

    def store(self, part: Part | Failure) -> None:
        """Like `put`, but whoever waits for the part waits on until `wake`."""
        self._parts.append(part)
        if isinstance(part, Part):
            self.has_ended = part.is_last
            self._buffered_bytes += part.size_bytes
            self.reply_bytes += part.size_bytes
        else:
            self.has_ended = True

    def wake(self) -> None:
        """Only the hub may call this."""
        if self._taker and self._parts:
            taker, self._taker = self._taker, None
            taker.switch(None)

    def take(self) -> Part | Failure:
        """Wait for the next part. The scheduler sees to it that one comes by the deadline."""
        if not self._parts:
            self._taker = Waiter()
            self._taker.get()
        part = self._parts.popleft()
        if isinstance(part, Part):
            self._buffered_bytes -= part.size_bytes
        if self.resume and not self.is_full and not self.has_ended:
            self.resume()
        return part

    @property
    def is_full(self) -> bool:
        parts = len(self._parts)
        return self._buffered_bytes > _STREAM_BUFFER_BYTES or parts > _STREAM_BUFFER_PARTS
