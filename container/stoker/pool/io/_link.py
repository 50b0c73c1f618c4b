"""What the front's conversations with the template and with a worker have in common.

Each link has one greenlet that listens to its process from start to end, and sends the scheduler
events. Its other methods carry out the scheduler's actions, and never block.
"""

from collections.abc import Callable
from signal import SIGKILL
from typing import Any, NamedTuple

import gevent

from stoker.common import ModelSettings
from stoker.host import Host
from stoker.ipc.parent import Output, Process, explain_exit, explain_stack
from stoker.model import Model
from stoker.pool.io._handover import Handover
from stoker.pool.io._reporter import Reporter
from stoker.pool.policy import events

EXIT_STATUS_WAIT_S = 5.0
FORK_WAIT_S = 10.0
# How often to look for an exit that nobody has reported. Idle models must cost next to nothing.
_POLL_S, _MANY_POLL_S = 1.0, 10.0
_LAST_STACK_WAIT_S = 0.1  # A kill waits for this one.


class LinkContext(NamedTuple):
    settings: ModelSettings
    model: Model
    host: Host
    reporter: Reporter
    handover: Handover
    handle: Callable[[events.Event], None]
    signature: dict[str, Any]  # As the workers report it.
    is_one_of_many: bool


class Link:
    listener: gevent.Greenlet

    def __init__(self, context: LinkContext, on_output: Callable[[str, Output], None]) -> None:
        self._context = context
        self._oom_kills = context.host.cgroup.oom_kills()
        self.is_dismissed = False  # Its end is no news to the scheduler.
        self.process = Process(on_output, _MANY_POLL_S if context.is_one_of_many else _POLL_S)

    def _stack_now(self) -> dict[str, str]:
        self.process.signal()
        return self._explain_stack(self.process.await_stack(_LAST_STACK_WAIT_S))

    def _explain_stack(self, dump: str) -> dict[str, str]:
        return explain_stack(dump, self._context.model.folder)

    def _explain_end(self, what: str) -> tuple[str, dict[str, Any]]:
        process, host = self.process, self._context.host
        process.await_exit(EXIT_STATUS_WAIT_S)
        process.drain_output()
        was_oom_killed = process.exit_code == -SIGKILL and host.claim_oom_kill(self._oom_kills)
        message, details = explain_exit(what, process.exit_code, was_oom_killed)
        _, is_fatal, crash = process.stack_dumps.rpartition("Fatal Python error")
        return message, details | self._explain_stack(crash if is_fatal else "")
