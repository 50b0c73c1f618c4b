"""One caller's connection, and the request that is on it."""

import fcntl
import os
import select
import socket
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gevent
from gevent.hub import Waiter
from gevent.monkey import get_original

from stoker.front.http._requests import HttpRequest
from stoker.ipc import wire

_PIPELINED_LOOK_S = 0.02
_poll = get_original("select", "poll")


class Connection:
    request: HttpRequest  # The one in hand.
    arrived_at: float

    def __init__(self, sock: socket.socket, evictable: "dict[Connection, None]") -> None:
        self.socket = sock
        self.opened_at = time.monotonic()
        self.was_evicted = False
        self.on_replied: Callable[[], None] | None = None  # Whether or not the reply got through.
        self._evictable = evictable
        self._fd = sock.fileno()
        self._loop = gevent.get_hub().loop
        # It stays on from one request to the next, which saves two system calls on each.
        self._watcher = self._loop.io(self._fd, 1)
        self._timer: Any = None
        self._waiter: Any = None
        self._on_hang_up: Callable[[], None] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether it has been answered, and kept open for a request that has not come."""
        return self._waiter is not None and hasattr(self, "request")

    def receive(self) -> bytes:
        """The start of the next request. SageMaker documents no limit on how long that may take."""
        while True:
            self._waiter = Waiter()
            self._watch()
            self._waiter.get()
            try:
                return os.read(self._fd, wire.SMALL_BYTES)
            except BlockingIOError:
                continue

    def send(self, data: bytes) -> None:
        try:
            sent_bytes = os.write(self._fd, data)
        except BlockingIOError:
            sent_bytes = 0
        if sent_bytes < len(data):
            self._send_slowly(memoryview(data)[sent_bytes:])

    def _send_slowly(self, data: memoryview) -> None:
        """Raise TimeoutError only if the caller reads nothing at all, however slow it is."""
        while data:
            unread = fcntl.ioctl(self._fd, termios.TIOCOUTQ, bytes(4))
            try:
                data = data[self.socket.send(data) :]
            except TimeoutError:
                if fcntl.ioctl(self._fd, termios.TIOCOUTQ, bytes(4)) == unread:
                    raise

    def allow_eviction(self) -> None:
        self._evictable.pop(self, None)
        self._evictable[self] = None

    def prevent_eviction(self) -> None:
        self._evictable.pop(self, None)

    def evict(self) -> None:
        self.prevent_eviction()
        self.was_evicted = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def watch(self, on_hang_up: Callable[[], None]) -> None:
        """While the caller waits for an answer, keep its connection, and say if it leaves."""
        self._evictable.pop(self, None)
        self._on_hang_up = on_hang_up
        self._watch()

    def stop_watching(self) -> None:
        if self._on_hang_up:
            self._on_hang_up = self._evictable[self] = None
            if self._timer:
                self._timer.stop()

    def close(self) -> None:
        self.prevent_eviction()
        for watcher in filter(None, (self._watcher, self._timer)):
            watcher.stop()
            watcher.close()
        self.socket.close()

    def _watch(self) -> None:
        if not self._watcher.active:
            self._watcher.start(self._on_readable)

    def _on_readable(self) -> None:
        if self._waiter:
            waiter, self._waiter = self._waiter, None
            waiter.switch(None)
            return
        self._watcher.stop()
        if self._on_hang_up is None:
            return
        poll = _poll()
        poll.register(self._fd, select.POLLRDHUP)
        if poll.poll(0):
            self._on_hang_up()
        else:  # A pipelined request. The socket will stay readable, so look now and then.
            self._timer = self._timer or self._loop.timer(_PIPELINED_LOOK_S)
            self._timer.start(self._watch)
