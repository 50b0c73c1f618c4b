"""The first thing that a template, worker or monitor does: join up with the front."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from types import FrameType
from typing import NoReturn

from stoker.ipc import _wire as wire
from stoker.system import start_process_tree


class Channel:
    """A child's blocking end of its socket to the front."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.setblocking(True)  # Whatever gevent or the handler's default timeout say.
        self.reader = wire.Reader(FileIO(fd, closefd=False))
        self._unsent = bytearray()
        self._owner = os.getpid()  # A fork in native code runs no at-fork hook.
        self.lock = threading.Lock()  # To be held for sending, wherever a handler's thread may be.

    def stop_reading_ahead(self) -> None:
        """So that the socket is readable whenever there is a message. Call before any is due."""
        self.reader = wire.Reader(FileIO(self.socket.fileno(), closefd=False), buffer_bytes=1)

    def queue(self, message: wire.Message, body: bytes | bytearray = b"") -> None:
        """Send with the next flush, so that the front wakes once for several messages."""
        self.end_if_forked()
        self._unsent += wire.frame(message, len(body))
        if len(body) < wire.SMALL_BYTES:
            self._unsent += body
        else:
            self.flush()
            self.socket.sendall(body)

    def flush(self) -> None:
        if self._unsent:
            self.socket.sendall(self._unsent)
            self._unsent.clear()

    def send(self, message: wire.Message, body: bytes | bytearray = b"") -> None:
        self.queue(message, body)
        self.flush()

    def end_if_forked(self) -> None:
        """A fork of the handler's own that has come back into our code is no worker."""
        if os.getpid() != self._owner:
            _leave_as_a_script_would()


def descriptors_from_arguments() -> wire.Descriptors:
    fds = wire.Descriptors(*map(int, sys.argv[1:]))
    del sys.argv[1:]  # A handler may parse its command line.
    return fds


def attach(fds: wire.Descriptors) -> Channel:
    """Found a process tree, and send this process's output and stacks to the front."""
    for fd in fds:
        os.set_inheritable(fd, False)
    start_process_tree(fds.lifeline)
    for source, target in ((fds.stdout, 1), (fds.stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    faulthandler.enable(fds.stacks, all_threads=False)
    on_interrupt_signal(fds, lambda signum, frame: None)
    return Channel(fds.channel)


def on_interrupt_signal(
    fds: wire.Descriptors, handler: Callable[[int, FrameType | None], None]
) -> None:
    """Dump the stack on the signal, then call `handler`."""
    faulthandler.unregister(wire.INTERRUPT_SIGNAL)
    signal.signal(wire.INTERRUPT_SIGNAL, handler)
    # faulthandler writes from C, so a stack arrives even if native code never lets go of the GIL.
    faulthandler.register(wire.INTERRUPT_SIGNAL, fds.stacks, all_threads=False, chain=True)


def _leave_as_a_script_would() -> NoReturn:
    error = sys.exception()
    if isinstance(error, SystemExit):
        leave(error.code if isinstance(error.code, int) else int(error.code is not None))
    if error:
        traceback.print_exception(error)
    leave(1 if error else 0)


def leave(status: int) -> NoReturn:
    """Exit without waiting for the handler's threads or tearing torch down."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)
