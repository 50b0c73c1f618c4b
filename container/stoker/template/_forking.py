"""The template's work: load as much of the model as a fork can carry, then fork workers."""

import atexit
import os
import select
import signal
import socket
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from stoker.ipc import Channel, leave, wire
from stoker.system import is_running
from stoker.template.loading import AfterFork, StagedLoad, fork
from stoker.worker import DeferredRemovals, Loader, load_failure, run_worker


def load_and_fork(fds: wire.Descriptors, channel: Channel) -> NoReturn:
    """It never returns, since that would free the model and so run its finalizers."""
    removals = DeferredRemovals()

    def abandon(report: wire.Message) -> NoReturn:
        with suppress(ConnectionError):
            channel.send(report)
        _exit(removals)

    with suppress(wire.ChannelClosed, ConnectionError):
        order = channel.reader.message()
        assert isinstance(order, wire.Load)
        loader, after_fork = Loader(order), AfterFork(order.threads)
        try:
            report = StagedLoad(loader, after_fork, abandon).run()
        except BaseException as error:
            report = load_failure(error)
        channel.send(report)
        if (
            isinstance(report, wire.Loaded)
            and _Forker(fds, channel, loader, after_fork, removals).serve()
        ):
            leave(0)  # Its workers live on, and need whatever its exit hooks would remove.
    _exit(removals)


def _exit(removals: DeferredRemovals) -> NoReturn:
    # Run again here, a hook could write the template's empty state over what a worker saved.
    if not removals.carry_out():
        atexit._run_exitfuncs()
    leave(0)


@dataclass
class _Forker:
    """Forks a worker whenever the front sends descriptors, and reports how each one ends."""

    _fds: wire.Descriptors
    _channel: Channel
    _loader: Loader
    _after_fork: AfterFork
    _removals: DeferredRemovals

    def __post_init__(self) -> None:
        self._workers: set[int] = set()
        self._wakeups = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeups[1], warn_on_full_buffer=False)
        self._handlers_sigchld = signal.signal(signal.SIGCHLD, lambda signum, frame: None)

    def serve(self) -> bool:
        """Until the front hangs up. Returns whether any worker is still running then."""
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
                    return any(map(is_running, self._workers))
                self._fork(wire.Descriptors(*fds))

    def _fork(self, fds: wire.Descriptors) -> None:
        if pid := fork():
            self._workers.add(pid)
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
            run_worker(
                fds, self._loader, self._after_fork.heap, self._removals, self._after_fork.claim
            )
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
                self._workers.discard(exited.si_pid)
