"""The budget for replies that the front holds while their callers read them."""

import time
from functools import partial

import gevent

from stoker._logs import Log
from stoker.common import MB, Failure, LogEvent, Settings, to_mb
from stoker.front.http import Connection
from stoker.front.models import Models
from stoker.host import Host
from stoker.ipc import wire

_SHARE_OF_FREE_MEMORY = 0.25
_LOOK_INTERVAL_S = 0.25


class HeldReplies:
    """While the budget is spent no job starts, so that no worker is killed for their memory."""

    def __init__(self, models: Models, host: Host, settings: Settings, log: Log) -> None:
        self._models = models
        self._settings = settings
        self._cgroup = host.cgroup
        self._log = log
        self._held: dict[Connection, tuple[int, float]] = {}  # Size and start, oldest first.
        self._held_bytes = 0
        self._limit_bytes = self._most_bytes = settings.max_queue_mb * MB
        self._is_full = False
        self._limit_due_at = 0.0
        self._watch: gevent.Greenlet | None = None

    def hold(self, connection: Connection, size_bytes: int) -> None:
        """Count this much, in place of any earlier part of the reply, until the reply has gone."""
        if connection.on_replied:
            self._release(connection)
        if size_bytes > wire.SMALL_BYTES:  # A smaller one goes straight into the socket.
            self._held[connection] = size_bytes, time.monotonic()
            self._held_bytes += size_bytes
            connection.on_replied = partial(self._release, connection)
            self._update()

    def refusal(self) -> Failure | None:
        if not self._is_full or self._settings.overload != "refuse":
            return None
        return Failure(
            "overloaded",
            f"{to_mb(self._held_bytes):g} MB of replies are waiting for callers to read them.",
            {"hint": "Their budget is max_queue_mb, or a quarter of the free memory."},
        )

    def _release(self, connection: Connection) -> None:
        connection.on_replied = None
        self._held_bytes -= self._held.pop(connection)[0]
        self._update()

    def _update(self) -> None:
        # One reply is always let through, however large.
        is_full = len(self._held) > 1 and self._held_bytes >= self._limit()
        if is_full != self._is_full:
            self._is_full = is_full
            self._models.set_paused(is_full)
            if is_full and not self._watch:
                self._watch = gevent.spawn(self._drop_overdue_readers)

    def _limit(self) -> float:
        if (now := time.monotonic()) >= self._limit_due_at:
            self._limit_due_at = now + _LOOK_INTERVAL_S
            share_bytes = (self._cgroup.free_bytes() + self._held_bytes) * _SHARE_OF_FREE_MEMORY
            self._limit_bytes = min(self._most_bytes, share_bytes)
        return self._limit_bytes

    def _drop_overdue_readers(self) -> None:
        """Or a few callers could keep everybody else out for as long as they liked."""
        deadline_s = self._settings.deadline_s
        while self._is_full:
            connection, (_, since) = next(iter(self._held.items()))
            if time.monotonic() - since >= deadline_s:
                message = f"The budget for replies was full, and this one was {deadline_s:g} s old."
                self._log.emit(LogEvent.CONNECTION_DROPPED, message=message)
                connection.evict()
                self._release(connection)
            else:
                gevent.sleep(_LOOK_INTERVAL_S)
                self._update()
