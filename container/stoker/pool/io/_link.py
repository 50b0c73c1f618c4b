"""What the front's conversations with the template and with a worker have in common.

Each link has one greenlet that listens to its process from start to end, and sends the scheduler
events. Its other methods carry out the scheduler's actions, and never block.
"""

from collections.abc import Callable
from contextlib import suppress
from signal import SIGKILL
from typing import Any, NamedTuple

import gevent
import psutil

from stoker.common import Failure, ModelSettings, explain_stack, to_mb
from stoker.ipc.parent import Output, Process, explain_exit
from stoker.machine import Machine, in_a_thread
from stoker.model import Model
from stoker.pool.io._held_replies import HeldReplies
from stoker.pool.io._invocation import Invocation
from stoker.pool.io._reporter import Reporter
from stoker.pool.io._session_files import SessionFiles
from stoker.pool.policy import Scheduler, events
from stoker.system import Journal

EXIT_STATUS_WAIT_S = 5.0
FORK_WAIT_S = 10.0
# How often to look for an exit that nobody has reported. Idle models must cost next to nothing.
_POLL_S, _MANY_POLL_S = 1.0, 10.0
_LAST_STACK_WAIT_S = 0.1  # A kill waits for this one.


class LinkContext(NamedTuple):
    settings: ModelSettings
    model: Model
    machine: Machine
    reporter: Reporter
    held_replies: HeldReplies
    session_files: SessionFiles
    scheduler: Scheduler
    handle: Callable[[events.Event], None]
    deliver: Callable[[Invocation, list[bytes], Failure | None], None]
    end_turn: Callable[[], None]  # Have the scheduler step once this turn of the loop is over.
    signature: dict[str, Any]  # As the workers report it.
    is_one_of_many: bool


class Link:
    listener: gevent.Greenlet

    def __init__(self, context: LinkContext, on_output: Callable[[str, Output], None]) -> None:
        self._context = context
        self._oom_kills = context.machine.cgroup.oom_kills()
        self.is_dismissed = False  # Its end is no news to the scheduler.
        self.process = Process(on_output, _MANY_POLL_S if context.is_one_of_many else _POLL_S)
        self.journal = Journal(next(context.machine.journals))
        self.was_stopped_for_memory = False
        self._reserved_bytes = 0  # At its start, and then what it asked for on top, once stopped.

    @property
    def working_pid(self) -> int | None:
        raise NotImplementedError

    def make_room(self) -> None:
        """Only a worker has anything to give up."""

    def stop_for_memory(self, reserved_bytes: int) -> None:
        if not self.was_stopped_for_memory:
            self.was_stopped_for_memory = True
            self._reserved_bytes = reserved_bytes - self._reserved_bytes
            self.process.kill()

    def _identify(self, pid: int) -> None:
        self.process.identify(pid)
        with suppress(psutil.Error):
            self._reserved_bytes = psutil.Process(pid).memory_info().data
        self._be_watched()

    def _be_watched(self) -> None:
        self._context.machine.memory_watch.watched.add(self)
        self._context.machine.memory_watch.wake()

    def _reap(self) -> None:
        self._context.machine.memory_watch.watched.discard(self)
        self.process.reap()

    def _dispose_of_files(self) -> None:
        if self.journal.path.exists():
            in_a_thread(self.journal.dispose)

    def _stack_now(self) -> dict[str, str]:
        self.process.signal()
        return self._explain_stack(self.process.await_stack(_LAST_STACK_WAIT_S))

    def _explain_stack(self, dump: str) -> dict[str, str]:
        return explain_stack(dump, self._context.model.folder)

    def _explain_end(self, what: str) -> tuple[str, dict[str, Any]]:
        process, machine = self.process, self._context.machine
        process.await_exit(EXIT_STATUS_WAIT_S)
        process.drain_output()
        if self.was_stopped_for_memory:
            message = f"The {what} was stopped, as it was about to use up the container's memory."
            details = explain_exit(what, -SIGKILL, was_oom_killed=True)[1]
            return message, details | {"wanted_mb": to_mb(self._reserved_bytes) or None}
        was_oom_killed = process.exit_code == -SIGKILL and machine.claim_oom_kill(self._oom_kills)
        message, details = explain_exit(what, process.exit_code, was_oom_killed)
        _, is_fatal, crash = process.stack_dumps.rpartition("Fatal Python error")
        return message, details | self._explain_stack(crash if is_fatal else "")
