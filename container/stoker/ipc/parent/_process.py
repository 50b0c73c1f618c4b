"""The front's handle on a process that it started: its channel, output, stack and end."""

import os
import select
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from signal import valid_signals
from typing import Any

import gevent
from gevent.monkey import get_original

from stoker.common import MB
from stoker.ipc import _wire as wire
from stoker.ipc._shared_state import SharedState, create_shared_state_file, read_record_mark
from stoker.ipc.parent._events import Event
from stoker.ipc.parent._output import Output, OutputParser, Text
from stoker.ipc.parent._pipe_readers import Inbox, Pipe
from stoker.ipc.parent._turns import give_way
from stoker.system import is_running, kill_process_tree

_posix_spawn = get_original("os", "posix_spawn")
_poll = get_original("select", "poll")
_STACK_DUMPS_KEPT_CHARS = 64 * 1024
_SIGNAL_WAIT_S = 0.4
_SIGNAL_GAP_S = 0.002
_ENDS_OF_A_STACK = (" in _run_module_as_main\n", " in _bootstrap\n", "  ...\n")
_EXIT_REPORT_WAIT_S = 0.25


class Process:
    """Made before the process is, so that the descriptors can be handed to it."""

    def __init__(
        self, on_output: Callable[[str, Output], None], poll_interval_s: float = 1.0
    ) -> None:
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.stack_dumps = ""
        self._on_output = on_output
        self._poll_interval_s = poll_interval_s
        self._has_exited = Event()
        self._has_dumped = Event()
        self._exit_watcher: Any = None
        self._unsent: deque[bytes] = deque()
        self._is_closed = self._is_signalling = self._is_signal_wanted = False

        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MB)
        self.reader = wire.Reader(Inbox(self._socket.fileno()))
        shared = create_shared_state_file()
        self.shared = SharedState(os.dup(shared))
        mark = read_record_mark(shared)
        self._parsers = {"stdout": OutputParser(mark), "stderr": OutputParser(mark)}
        self._outputs = [self._output_pipe(stream) for stream in self._parsers]
        self._has_printed = False
        self._unread_output = _poll()
        for pipe in self._outputs:
            self._unread_output.register(pipe.fd, select.POLLIN)
        self._stacks = Pipe(self._on_stack)
        lifeline, self._lifeline = os.pipe()
        stdout, stderr, stacks = (pipe.childs_end for pipe in (*self._outputs, self._stacks))
        self._childs_ends: Sequence[int] = wire.Descriptors(
            theirs.detach(), stdout, stderr, stacks, lifeline, shared
        )

    # Starting it.

    def spawn(self, module: str, environ: Mapping[str, str], python: str = sys.executable) -> None:
        """Run a module in a fresh interpreter, which nothing of gevent's reaches."""
        fds = wire.Descriptors(*self._childs_ends)
        for fd in fds:
            os.set_inheritable(fd, True)
        try:
            pid = _posix_spawn(
                python,
                [python, "-P", "-u", "-m", module, *map(str, fds)],
                environ,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, fds.stdout, 1),
                    (os.POSIX_SPAWN_DUP2, fds.stderr, 2),
                ],
                setsid=True,
                setsigmask=(),
                setsigdef=valid_signals(),
            )
        except OSError as error:
            self._on_output("stderr", Text(f"Cannot start {module}: {error}", None))
        else:
            self.identify(pid)
        finally:
            self._close_childs_ends()

    def fork_from(self, template: "Process") -> None:
        """Ask the template for a fork. If it cannot oblige, the channel is found closed."""
        with suppress(OSError):
            # It cannot block: each worker asks once, and there are fewer than the buffer holds.
            socket.send_fds(template._socket, [b"F"], self._childs_ends)
        self._close_childs_ends()

    def identify(self, pid: int) -> None:
        self.pid = pid
        gevent.spawn(self._poll, pid)
        # This fires for our own children, and for a worker that we adopt if its template dies.
        self._exit_watcher = watcher = gevent.get_hub().loop.child(pid, False)
        watcher.start(lambda: self.note_exit(os.waitstatus_to_exitcode(watcher.rstatus)))

    # Talking to it.

    def send(self, parts: Sequence[bytes]) -> None:
        """Never blocks."""
        if self._unsent:
            self._unsent += parts
            return
        if sum(map(len, parts)) <= wire.PIECE_BYTES:
            data = b"".join(parts)
            try:
                sent_bytes = os.write(self._socket.fileno(), data)
            except BlockingIOError:
                sent_bytes = 0
            except OSError:
                return  # It has died, and whoever reads its messages will find out.
            if sent_bytes == len(data):
                return
            parts = [data[sent_bytes:]]
        self._unsent += parts
        gevent.spawn(self._send_slowly)

    def messages(self) -> Iterator[wire.Message]:
        """Until the process ends."""
        with suppress(wire.ChannelClosed):
            while True:
                yield self.reader.message()

    def collect_output(self) -> None:
        """Log all that has been printed so far, even an unfinished line."""
        if self._has_printed or self._unread_output.poll(0):
            for pipe in self._outputs:
                pipe.drain()
            self._flush_parsers()

    def signal(self) -> None:
        """Make it dump its stack and look at its shared state.

        Only one is sent at a time. Real-time signals queue up, and a burst of them would nest
        until the small stack that faulthandler runs on overflowed.
        """
        if self._is_signalling:
            self._is_signal_wanted = True
        else:
            self._is_signalling = True
            self._send_signal()
            gevent.spawn(self._send_any_further_signals)

    def _send_signal(self) -> None:
        self._is_signal_wanted = False
        if self.pid and not self._has_exited.is_set():
            self.stack_dumps = ""
            self._has_dumped.clear()
            with suppress(OSError):
                os.kill(self.pid, wire.INTERRUPT_SIGNAL)

    def _send_any_further_signals(self) -> None:
        while True:
            self._has_dumped.wait(_SIGNAL_WAIT_S)
            gevent.sleep(_SIGNAL_GAP_S)
            if not self._is_signal_wanted:
                self._is_signalling = False
                return
            self._send_signal()

    def await_stack(self, limit_s: float) -> str:
        self._has_dumped.wait(limit_s)
        return self.stack_dumps

    # Ending it.

    def hang_up(self) -> None:
        """A process that is waiting for a message exits when it finds the channel closed."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def note_exit(self, exit_code: int | None) -> None:
        if not self._has_exited.is_set():
            self.exit_code = exit_code
            self._has_exited.set()
            self._has_dumped.set()
            # A descendant may hold the channel open. What is already in it can still be read.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def _poll(self, pid: int) -> None:
        """Notice an exit that nobody reports, as when the template is stopped or gone."""
        while not self._has_exited.wait(self._poll_interval_s):
            if not is_running(pid) and not self._has_exited.wait(_EXIT_REPORT_WAIT_S):
                self.note_exit(None)

    def await_exit(self, timeout_s: float) -> None:
        if self.pid:
            self._has_exited.wait(timeout_s)

    def kill(self) -> None:
        if self._is_closed:
            return
        if self.pid:
            kill_process_tree(self.pid)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def drain_output(self) -> None:
        self.collect_output()
        self._stacks.drain()

    def reap(self) -> None:
        """Return when the whole process tree has gone, however long that takes."""
        started_at = time.monotonic()
        while self.pid and kill_process_tree(self.pid):
            gevent.sleep(min(0.25, 0.001 + (time.monotonic() - started_at) / 4))
        self._is_closed = True
        self.note_exit(None)
        if self._exit_watcher:
            self._exit_watcher.stop()
            self._exit_watcher.close()
        for pipe in (*self._outputs, self._stacks):
            pipe.close()
        self._flush_parsers()
        self.reader.close()
        self.shared.close()
        self._socket.close()
        os.close(self._lifeline)

    def _send_slowly(self) -> None:
        with suppress(OSError):
            while self._unsent:
                self._socket.sendall(self._unsent[0])
                if len(self._unsent) > 1 and len(self._unsent[0]) > wire.SMALL_BYTES:
                    give_way()
                self._unsent.popleft()
        self._unsent.clear()

    def _output_pipe(self, stream: str) -> Pipe:
        def consume(data: bytes) -> None:
            self._has_printed = True
            for output in self._parsers[stream].feed(data):
                self._on_output(stream, output)

        return Pipe(consume)

    def _flush_parsers(self) -> None:
        self._has_printed = False
        for stream, parser in self._parsers.items():
            for output in parser.flush():
                self._on_output(stream, output)

    def _on_stack(self, data: bytes) -> None:
        self.stack_dumps = (self.stack_dumps + data.decode(errors="replace"))[
            -_STACK_DUMPS_KEPT_CHARS:
        ]
        if self.stack_dumps.endswith(_ENDS_OF_A_STACK):  # A dump is many small writes.
            self._has_dumped.set()

    def _close_childs_ends(self) -> None:
        for fd in self._childs_ends:
            os.close(fd)
        self._childs_ends = ()
