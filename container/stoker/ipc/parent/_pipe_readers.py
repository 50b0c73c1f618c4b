"""Reading from a child, and moving large bodies, without blocking the front."""

import os
from collections.abc import Callable
from contextlib import suppress
from io import RawIOBase
from typing import Any

import gevent
from gevent.hub import Waiter

# Small, because a flood of short lines costs far more to log than to read.
_READ_BYTES = 8 * 1024
_PIPE_CAPACITY_BYTES = 64 * 1024


class Pipe:
    """The reading end of a pipe, emptied whenever it has anything."""

    def __init__(self, consume: Callable[[bytes], None]) -> None:
        self.fd, self.childs_end = os.pipe()
        os.set_blocking(self.fd, False)
        self._consume = consume
        self._watcher = gevent.get_hub().loop.io(self.fd, 1)
        self._watcher.start(self._read)

    def drain(self) -> None:
        for _ in range(_PIPE_CAPACITY_BYTES // _READ_BYTES):
            if not self._read():
                return

    def close(self) -> None:
        self.drain()
        self._watcher.stop()
        self._watcher.close()
        os.close(self.fd)

    def _read(self) -> bool:
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            self._consume(data)
        else:
            self._watcher.stop()
        return bool(data)


class Inbox(RawIOBase):
    """Waits before each read, which also gives other greenlets a turn during a large body."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._watcher = gevent.get_hub().loop.io(fd, 1)
        self._watcher.priority = 1  # A worker that is kept waiting keeps everybody waiting.
        self._waiter: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            self._waiter = Waiter()
            if not self._watcher.active:
                self._watcher.start(self._on_readable)
            try:
                self._waiter.get()
            finally:
                self._waiter = None
            with suppress(BlockingIOError):
                return os.readv(self._fd, [buffer])

    def close(self) -> None:
        if not self.closed:
            self._watcher.stop()
            self._watcher.close()
        super().close()

    def _on_readable(self) -> None:
        if self._waiter:
            self._waiter.switch(None)
        else:
            self._watcher.stop()
