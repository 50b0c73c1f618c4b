"""The front's end of its conversation with the template."""

import sys
from collections.abc import Callable
from typing import Self
from weakref import WeakSet

import gevent
from msgspec.structs import replace

from stoker.common import LogEvent
from stoker.ipc import wire
from stoker.ipc.parent import Process
from stoker.pool.io._link import EXIT_STATUS_WAIT_S, FORK_WAIT_S, Link, LinkContext
from stoker.pool.io._root_template import RootTemplate, template_environ
from stoker.pool.policy import events

_EXIT_WAIT_S = 2.0


class TemplateLink(Link):
    def __init__(
        self,
        context: LinkContext,
        await_order: Callable[[], wire.Load],
        after: Self | None,
        root: RootTemplate | None,
    ) -> None:
        super().__init__(context, context.reporter.output)
        model, parent = context.model, None
        # A model with requirements of its own has an interpreter of its own.
        if root and root.is_ready.is_set() and model.python == sys.executable:
            parent = root.fork(self.process)
        else:
            self.process.spawn("stoker.template", template_environ(model.environ), model.python)
            self._be_watched()
        self._forks: WeakSet[Process] = WeakSet()
        self._is_frozen = self._has_loaded = False
        self._end: wire.LoadFailed | None = None
        self.listener = gevent.spawn(self._listen, await_order, after, parent)

    @property
    def working_pid(self) -> int | None:
        return None if self._has_loaded else self.process.pid

    def restore(self) -> None:
        """After a time in reserve, during which it may have died."""
        self.is_dismissed = False
        if self._end:
            gevent.spawn(self._context.handle, events.TemplateSaid(self._end))

    def fork(self, worker: Process) -> None:
        self._forks.add(worker)
        worker.fork_from(self.process)

    def abandon(self, *, is_frozen: bool) -> None:
        """It has failed to make a fork. Returns once the scheduler knows of its end."""
        self._is_frozen |= is_frozen
        self.process.kill()
        self.listener.join(EXIT_STATUS_WAIT_S)

    def discard(self, overdue: str | None) -> None:
        def end() -> None:
            if overdue:
                stack = self._stack_now()
                self._context.reporter.note(LogEvent.START_FAILED, message=overdue, **stack)
            else:
                self.process.hang_up()
                self.process.await_exit(_EXIT_WAIT_S)
            self.process.kill()

        self.is_dismissed = True
        self._context.reporter.pending.spawn(end)

    def _listen(
        self, await_order: Callable[[], wire.Load], predecessor: Self | None, parent: Process | None
    ) -> None:
        if parent:
            self._await_fork(parent)
        # The template imports torch while the GPUs are counted and its predecessor lets go.
        if predecessor:
            predecessor.listener.join()
        self.process.send([wire.frame(replace(await_order(), journal=str(self.journal.path)))])
        for message in self.process.messages():
            self.process.collect_output()
            if isinstance(message, wire.Exited):
                for fork in (each for each in self._forks if each.pid == message.pid):
                    fork.note_exit(message.exit_code)
            elif not self.is_dismissed:
                self._has_loaded = True
                self._context.handle(events.TemplateSaid(message))
        text, details = self._explain_end("template process")
        if self._is_frozen:
            text = (
                f"The process that starts workers did not respond for {FORK_WAIT_S:g} s, so "
                "it was killed and the model will be loaded again. If this recurs, see "
                "whether the machine is short of memory or CPU."
            )
        self._end = wire.LoadFailed(text, details)
        if not self.is_dismissed:
            self._context.handle(events.TemplateSaid(self._end))
        self._reap()
        self._dispose_of_files()

    def _await_fork(self, parent: Process) -> None:
        first = gevent.with_timeout(
            FORK_WAIT_S, next, self.process.messages(), None, timeout_value=self
        )
        if isinstance(first, wire.Forked):
            self._identify(first.pid)
        elif isinstance(first, wire.LoadFailed) and not self.is_dismissed:  # It could not fork.
            self._context.handle(events.TemplateSaid(first))
        elif first is self:  # The root template is frozen. Its end closes our channel.
            parent.kill()
