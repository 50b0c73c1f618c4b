"""One request's passage through the front, from its route to its reply."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gevent.hub import Waiter

from stoker.common import Failure
from stoker.ipc import wire
from stoker.pool.policy import Request
from stoker_handler._for_server import Operation


@dataclass(slots=True, eq=False, kw_only=True)
class Invocation(Request):
    headers: dict[str, str]  # For the handler, with names in upper case.
    query: str = ""
    operation: Operation = "invoke"
    model_name: str = ""  # As its route named it.
    body: list[bytes] = field(default_factory=list)
    slot: int = -1  # On the shared state of its worker.
    status: int = 0
    reply_headers: dict[str, str] | None = None
    reply_bytes: int = 0
    # What its caller has still to be sent. Once `has_ended`, nothing is added.
    pieces: deque[bytes] = field(default_factory=deque)
    has_ended: bool = False
    failure: Failure | None = None
    drop_caller: Callable[[], None] | None = None
    _waiter: Any = None

    @property
    def is_reply_held(self) -> bool:
        """Whether its reply counts against the budget. A small one goes straight to its socket."""
        return self.is_streaming or self.reply_bytes > wire.SMALL_BYTES

    def wait(self) -> None:
        """For more pieces, or the end. The scheduler sees to it that one comes by the deadline."""
        self._waiter = Waiter()
        self._waiter.get()

    def wake(self) -> None:
        """Only the hub may call this."""
        if waiter := self._waiter:
            self._waiter = None
            waiter.switch(None)
