"""Forking on the front's orders."""

import os
import select
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from stoker.ipc import Channel, leave, wire
from stoker.template.loading import fork


@dataclass
class Forker:
    """Forks whenever the front sends descriptors, and reports how each fork ends."""

    _fds: wire.Descriptors
    _channel: Channel
    _run_in_fork: Callable[[wire.Descriptors], None]

    def __post_init__(self) -> None:
        self._wakeups = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeups[1], warn_on_full_buffer=False)
        self._handlers_sigchld = signal.signal(signal.SIGCHLD, lambda signum, frame: None)

    def serve(self) -> None:
        """Until the front hangs up."""
        poll = select.poll()
        poll.register(self._channel.socket, select.POLLIN)
        poll.register(self._wakeups[0], select.POLLIN)
        while True:
            for fd, _ in poll.poll():
                if fd == self._wakeups[0]:
                    os.read(fd, 4096)
                    self._report_exits()
                    continue
                _, fds, _, _ = socket.recv_fds(
                    self._channel.socket, 1, len(wire.Descriptors._fields)
                )
                if not fds:
                    return
                self._fork(wire.Descriptors(*fds))

    def _fork(self, fds: wire.Descriptors) -> None:
        try:
            is_parent = bool(fork())
        except OSError as error:  # There may be room again soon, and the model must not be lost.
            failure = wire.LoadFailed(
                f"No process can be started for a worker ({error}). Check the container's limits "
                "on memory and on the number of processes.",
                {"cause": wire.CROWDED},
            )
            with suppress(OSError):
                os.write(fds.channel, wire.frame(failure))
            is_parent = True
        if is_parent:
            for fd in fds:
                os.close(fd)
            return
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, self._handlers_sigchld)
            self._channel.socket.detach()
            ours = self._fds
            for fd in (ours.channel, ours.stacks, ours.lifeline, ours.shared, *self._wakeups):
                os.close(fd)
            self._run_in_fork(fds)
            leave(0)
        except BaseException:
            traceback.print_exc()
        finally:
            leave(1)

    def _report_exits(self) -> None:
        # Report before reaping: if we die in between, the front inherits the zombie.
        with suppress(ChildProcessError):
            while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                sign = 1 if exited.si_code == os.CLD_EXITED else -1
                with suppress(ConnectionError):
                    self._channel.send(wire.Exited(exited.si_pid, sign * exited.si_status))
                os.waitpid(exited.si_pid, 0)
