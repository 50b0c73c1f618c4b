"""Running requests side by side. A spell with any running is, to the worker, one long batch."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stoker.ipc import Channel, SharedState, wire
from stoker.worker._batch import BatchRunner, Outcome
from stoker.worker._inbox import Inbox
from stoker.worker._jobs import Job, OwnSteps, RequestThread, TaskJob, ThreadJob
from stoker.worker._running_jobs import RunningJobs
from stoker_handler._for_server import Cancelled, HandlerRequest

_ABANDONED = (
    "A request would not stop after its caller had left or its deadline had passed. Have the "
    "handler return once `context.cancelled` is true, and in an `async def` let "
    "CancelledError pass."
)


class ConcurrentRunner:
    """Each request has a runner and replies of its own. `whole` stands for all of them."""

    def __init__(
        self,
        whole: BatchRunner,
        inbox: Inbox,
        channel: Channel,
        shared: SharedState,
        loop: asyncio.AbstractEventLoop,
        jobs: RunningJobs,
        threads: int,
        judge: Callable[[Outcome], wire.Report | None],
    ) -> None:
        """With no `threads`, requests are tasks. `judge` hears of each that ends before others."""
        self._whole, self._inbox, self._loop, self._judge = whole, inbox, loop, judge
        self._channel, self._shared = channel, shared
        self._has_threads = bool(threads)
        self._idle_threads = [RequestThread(whole.device) for _ in range(threads)]
        self._jobs, self._find_helper = jobs.by_slot, jobs.helpers.find
        self._unsent: list[BatchRunner] = []
        self._error: BaseException | None = None

    def run(self, first: HandlerRequest) -> Outcome:
        """Return once no request is running. The last reply waits for `send_replies`."""
        self._outcome, replies = Outcome(), self._whole.replies
        self._shared.begin_batch()
        replies.begin([])
        replies.interrupter.begin_batch()
        self._begin(first)
        self._loop.add_reader(self._channel.socket, self._guarded, self._read_order)
        with suppress(Cancelled):
            while self._jobs and not (self._error or replies.interrupter.has_raised):
                replies.interrupter.run(self._loop.run_forever)
        self._loop.remove_reader(self._channel.socket)
        if self._error:
            raise self._error
        if replies.interrupter.has_raised:
            self._abandon_jobs()
        return self._outcome

    def send_replies(self, *, pauses: bool = False) -> None:
        while self._unsent:
            runner = self._unsent.pop()
            runner.send_replies(pauses=pauses and not self._unsent)

    def obey(self, order: wire.Cancel | wire.Locate) -> None:
        if not (job := self._jobs.get(order.slot)):
            return
        if isinstance(order, wire.Cancel):
            job.cancel(insists=order.insists)
        else:
            self._send(wire.Stack(order.slot, job.stack_dump(), job.runner.steps.stages_ms()))

    def _guarded(self, function: Callable[..., None], *arguments: Any) -> None:
        """The loop would only log an error of ours, such as a closed channel, and carry on."""
        try:
            function(*arguments)
        except BaseException as error:
            self._error = None if isinstance(error, Cancelled) else error
            self._loop.stop()

    def _read_order(self) -> None:
        if self._jobs and isinstance(request := self._inbox.take(), HandlerRequest):
            self._begin(request)

    def _begin(self, request: HandlerRequest) -> None:
        runner = replace(
            self._whole,
            steps=OwnSteps(),
            replies=self._whole.replies.for_one_of_many(),
            count_others=lambda: len(self._jobs) - 1,
        )
        self._whole.replies.batch.append(request)
        if self._has_threads:
            job: Job = ThreadJob(request, runner, self._loop, self._idle_threads)
        else:
            job = TaskJob(request, runner, self._loop, self._find_helper)
        self._jobs[request.slot] = job
        job.future.add_done_callback(lambda _: self._guarded(self._end, job))

    def _end(self, job: Job) -> None:
        if self._whole.replies.interrupter.has_raised:
            self._loop.stop()
            return
        outcome = job.future.result()
        outcome.gave_up &= self._has_threads  # A task stops at an await, as asyncio code expects.
        outcome.fault = self._outcome.fault or outcome.fault
        outcome.has_succeeded |= self._outcome.has_succeeded
        self._outcome = outcome
        del self._jobs[job.request.slot]
        if not self._jobs:
            self._unsent.append(job.runner)
            self._loop.stop()
            return
        self._whole.replies.batch.remove(job.request)
        job.runner.send_replies()
        if report := self._judge(outcome):
            self._send(report)

    def _abandon_jobs(self) -> None:
        self._outcome.fault = wire.Fault(wire.INTERRUPTED, _ABANDONED)
        for job in self._jobs.values():
            job.runner.replies.drop(job.request)
            self._unsent.append(job.runner)
        self._jobs.clear()

    def _send(self, message: wire.Message) -> None:
        with self._channel.lock:
            self._channel.send(message)
