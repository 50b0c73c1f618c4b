"""One model's replies that the front holds while their callers read them."""

import time
from collections.abc import Callable

import gevent

from stoker._logs import Log
from stoker.common import MB, Failure, LogEvent, to_mb
from stoker.machine import Budget
from stoker.pool.io._invocation import Invocation

_LOOK_INTERVAL_S = 0.25
# A stream may get this far ahead of its reader, so that a slow one need not hold up a worker.
_MOST_AHEAD_BYTES, _LEAST_AHEAD_BYTES = 64 * MB, 1 * MB
_PIECE_OVERHEAD_BYTES = 64


class HeldReplies:
    """While the budget is spent nothing begins, so that no worker is killed for their memory."""

    def __init__(
        self, budget: Budget, deadline_s: float, log: Log, set_paused: Callable[[bool], None]
    ) -> None:
        self._budget = budget
        self._deadline_s = deadline_s
        self._log = log
        self._set_paused = set_paused
        self._held: dict[Invocation, tuple[int, float]] = {}  # Size and start, oldest first.
        self.is_full = False
        self._watch: gevent.Greenlet | None = None

    def add(self, invocation: Invocation, piece: bytes, count: int = 1) -> None:
        """A count of -1 gives back the room of a piece that has been sent."""
        if count < 0 and invocation not in self._held:
            return
        size_bytes, since = self._held.get(invocation) or (0, time.monotonic())
        change_bytes = count * (len(piece) + _PIECE_OVERHEAD_BYTES)
        self._held[invocation] = size_bytes + change_bytes, since
        if size_bytes + change_bytes <= 0:
            del self._held[invocation]
        self._budget.add(self, max(change_bytes, -size_bytes))
        self._update()

    def release(self, invocation: Invocation) -> None:
        if invocation in self._held:
            self._budget.add(self, -self._held.pop(invocation)[0])
            self._update()

    def is_ahead(self, invocation: Invocation, was_ahead: bool) -> bool:
        """Whether a stream must wait for its reader. It then waits until half has been read."""
        size_bytes = self._held.get(invocation, (0,))[0] * (1 + was_ahead)
        # Half of the room is left for others.
        return size_bytes > _LEAST_AHEAD_BYTES and size_bytes > min(
            _MOST_AHEAD_BYTES, self._budget.room_bytes(self)
        )

    def has_room_for(self, size_bytes: int) -> bool:
        return self._budget.could_hold(size_bytes)

    def refusal(self) -> Failure:
        held_mb = to_mb(self._budget.held_by(self))
        return Failure(
            "overloaded",
            f"{held_mb:g} MB of replies are waiting for callers to read them.",
            {
                "hint": "Have callers read their replies sooner, or raise max_queue_mb. Unread "
                "replies may take that much, or a quarter of the free memory if that is less."
            },
        )

    def _update(self) -> None:
        # One reply is always let through, if the machine can hold it at all.
        is_full = len(self._held) > 1 and self._budget.room_bytes(self) <= 0
        if is_full != self.is_full:
            self.is_full = is_full
            self._set_paused(is_full)
            if is_full and not self._watch:
                self._watch = gevent.spawn(self._drop_overdue_readers)

    def _drop_overdue_readers(self) -> None:
        """Or a few callers could keep everybody else out for as long as they liked."""
        while self.is_full:
            invocation, (_, since) = next(iter(self._held.items()))
            if time.monotonic() - since >= self._deadline_s and invocation.drop_caller:
                message = (
                    f"A caller had not read its reply after {self._deadline_s:g} s, and the "
                    "memory was needed for others. Have callers read sooner, or raise "
                    "max_queue_mb."
                )
                self._log.emit(LogEvent.CONNECTION_DROPPED, message=message)
                invocation.drop_caller()
                self.release(invocation)
            else:
                gevent.sleep(_LOOK_INTERVAL_S)
                self._update()
