"""What the front's conversations with the template and with a worker have in common.

Each link has one greenlet that listens to its process from its start to its end, and reports to the
scheduler. Its other methods carry out the scheduler's actions, and never block.
"""

from __future__ import annotations

from signal import SIGKILL
from typing import TYPE_CHECKING, Any

import gevent

from stoker.ipc.parent._exit_reason import explain_exit, explain_stack
from stoker.ipc.parent._output import Output
from stoker.ipc.parent._process import Process
from stoker.pool.policy._state import Worker

if TYPE_CHECKING:
    from stoker.pool._pool import Pool

EXIT_STATUS_WAIT_S = 5.0
_LAST_STACK_WAIT_S = 0.1  # A kill waits for this one.


class Link:
    listener: gevent.Greenlet

    def __init__(self, pool: Pool, worker: Worker | None) -> None:
        self._pool = pool
        self._scheduler = pool.scheduler
        self._oom_kills = pool.cgroup.oom_kills()
        self._is_dismissed = False  # Its end is no news to the scheduler.

        def on_output(stream: str, output: Output) -> None:
            pool.reporter.output(stream, output, worker)

        self.process = Process(on_output)

    def dismiss(self) -> None:
        self._is_dismissed = True

    def leave_quietly(self) -> None:
        self.dismiss()
        self.process.hang_up()

    def _stack_now(self) -> dict[str, str]:
        self.process.signal()
        return explain_stack(self.process.await_stack(_LAST_STACK_WAIT_S), self._pool.model.folder)

    def _explain_end(self, what: str) -> tuple[str, dict[str, Any]]:
        process = self.process
        process.await_exit(EXIT_STATUS_WAIT_S)
        process.drain_output()
        was_oom_killed = process.exit_code == -SIGKILL and self._pool.claim_oom_kill(
            self._oom_kills
        )
        message, details = explain_exit(what, process.exit_code, was_oom_killed)
        _, is_fatal, crash = process.stack_dumps.rpartition("Fatal Python error")
        return message, details | explain_stack(crash if is_fatal else "", self._pool.model.folder)
