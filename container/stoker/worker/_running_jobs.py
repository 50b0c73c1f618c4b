"""The requests that are running side by side, and which one the handler's code is acting for."""

import asyncio
from contextlib import AbstractContextManager
from typing import Any

from stoker.ipc import SharedState
from stoker.worker._helpers import Helpers
from stoker.worker._jobs import Job, TaskJob
from stoker.worker._replies import Replies
from stoker_handler._for_server import HandlerRequest, Runtime, Session, current_call


class RunningJobs(Runtime):
    """What a context asks of the server goes to its own."""

    def __init__(self, whole: Replies, shared: SharedState, helpers: Helpers) -> None:
        self._whole, self._shared, self.helpers = whole, shared, helpers
        self.by_slot: dict[int, Job] = {}
        self._watch_threads()
        self._watch_connections()
        self._watch_locks()

    def enter_step(self, name: str) -> None:
        if job := self._current():
            job.runner.steps.enter_step(name)

    def note_deadline_check(self) -> None:
        if job := self._current():
            job.runner.replies.may_stop_early = True

    def shield(self) -> AbstractContextManager[None]:
        if not (job := self._current()):
            return self._whole.shield()
        self._shared.note_state()
        return job.runner.replies.shield()

    def send_chunk(self, request_id: str, chunk: bytes) -> None:
        for job in list(self.by_slot.values()):
            if job.request.id == request_id:
                job.runner.replies.send_chunk(request_id, chunk)

    def is_cancelled(self, request: HandlerRequest) -> bool:
        return self._whole.is_cancelled(request)

    def record_metric(self, name: str, value: float, unit: str, is_counter: bool) -> None:
        self._whole.record_metric(name, value, unit, is_counter)

    def open_session(self) -> Session:
        return self._whole.open_session()

    def read_session(self, session: Session) -> dict[Any, Any]:
        return self._whole.read_session(session)

    def _current(self) -> Job | None:
        request = call.requests[0] if (call := current_call()) else None
        job = self.by_slot.get(request.slot) if request else None
        return job if job and job.request is request else None

    # asyncio does not say what a task is waiting for, and not every wait may be cancelled.

    def _current_task(self) -> TaskJob | None:
        return job if isinstance(job := self._current(), TaskJob) else None

    def _watch_threads(self) -> None:
        """One would run on with its task's locks released. `to_thread` ends in `wrap_future`."""
        wrap_future = asyncio.wrap_future

        def wrapping(future: Any, **options: Any) -> Any:
            wrapped = wrap_future(future, **options)
            if job := self._current_task():
                job.begin_wait()
                wrapped.add_done_callback(lambda _: job.end_wait(is_suspended=True))
            return wrapped

        asyncio.wrap_future = asyncio.futures.wrap_future = wrapping

    def _watch_connections(self) -> None:
        """An answer would be left on one for the next request. HTTP clients close theirs."""
        wait_for_data = asyncio.StreamReader._wait_for_data  # type: ignore[attr-defined]

        async def waiting(reader: asyncio.StreamReader, name: str) -> None:
            if job := self._current_task():
                job.begin_wait()
                job.has_read_a_connection = True
            try:
                await wait_for_data(reader, name)
            finally:
                if job:
                    job.end_wait(is_suspended=False)

        asyncio.StreamReader._wait_for_data = waiting  # type: ignore[attr-defined]

    def _watch_locks(self) -> None:
        """A lock is what keeps one request's exchange with a helper apart from the next's."""
        acquire, release = asyncio.Lock.acquire, asyncio.Lock.release

        async def acquiring(lock: Any) -> Any:
            await acquire(lock)
            if job := vars(lock).setdefault("_stoker_job", self._current_task()):
                job.locks += 1
            return True

        def releasing(lock: Any) -> None:
            release(lock)
            if job := vars(lock).pop("_stoker_job", None):
                job.locks -= 1

        asyncio.Lock.acquire, asyncio.Lock.release = acquiring, releasing  # type: ignore[assignment, method-assign]
