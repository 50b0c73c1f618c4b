"""Which requests a piece of the handler's code is working for, on any of its threads."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import wraps
from threading import Thread, current_thread
from typing import Any

from stoker_handler._protocol import HandlerRequest

_running: "ContextVar[Call | None]" = ContextVar("stoker_call", default=None)
_is_side_task = ContextVar("stoker_is_side_task", default=False)


class Call:
    """A call of a handler function, for one request or a batch. Enter it while that runs."""

    __slots__ = ("_token", "assigned", "is_batch", "requests")

    def __init__(self, requests: Sequence[HandlerRequest], is_batch: bool = False) -> None:
        self.requests = requests
        self.is_batch = is_batch  # Even if it has only one request this time.
        self.assigned: dict[str, Any] = {}  # What the handler has put in place of a member.

    def __enter__(self) -> "Call":
        self._token = _running.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _running.reset(self._token)

    @property
    def is_over(self) -> bool:
        return all(request.is_over for request in self.requests)


def is_in_a_call() -> bool:
    """Even one that is over."""
    return _running.get() is not None


def _in_progress() -> Call | None:
    """An asyncio task keeps the variable's value for life, and may outlive that call."""
    return call if (call := _running.get()) and not call.is_over else None


def call_that_started(thread: Thread) -> Call | None:
    """For a pool's thread, the call that submitted its present task."""
    return getattr(thread, "_stoker_call", None)


def current_call(given: Call | None = None) -> Call | None:
    """The call that this thread works for. `given` is that of the context which it is asking.

    A handler may have stored that context during another request, so a call in progress comes
    first. But a thread or task that a call has started may be working for any other, so it goes
    by the context that it holds, and once that call is over by nothing else.
    """
    running = _in_progress()
    if running and (running is given or not _is_side_task.get()):
        return running
    if given and not given.is_over:
        return given
    if running:
        return given or running
    starter = call_that_started(current_thread())
    return starter if starter and not starter.is_over else given


def is_for_another_request(given: Call) -> bool:
    """Whether one request waits for this task or thread, and it has asked another's context.

    That context may have been stored, or handed over on purpose, and nothing can tell which.
    """
    thread = current_thread()
    own = _in_progress() or call_that_started(thread)
    if not own or own.is_over or own.requests[0] in given.requests:
        return False
    if current_call(given) is not given:
        return False
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return bool(task._callbacks if task else vars(thread).get("_stoker_is_pooled"))


def current_request_id() -> str | None:
    """None where there is no request, or more than one."""
    call = current_call()
    return call.requests[0].id if call and len(call.requests) == 1 else None


def for_a_side_task() -> Context:
    """The variables for an asyncio task that the handler starts."""
    variables = copy_context()
    variables.run(_is_side_task.set, True)
    return variables


def hand_calls_to_threads() -> None:
    """Have each new thread and pool task remember its call. A ContextVar reaches neither."""
    start = Thread.start
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @wraps(start)
    def starting(thread: Thread) -> None:
        vars(thread)["_stoker_call"] = _in_progress() or call_that_started(current_thread())
        start(thread)

    @wraps(submit)
    def submitting(
        pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        call = _in_progress() or call_that_started(current_thread())

        def task() -> Any:
            thread = vars(current_thread())
            thread.update(_stoker_call=call, _stoker_is_pooled=True)
            try:
                return function(*args, **kwargs)
            finally:
                thread["_stoker_call"] = None

        return submit(pool, task)

    Thread.start = starting  # type: ignore[assignment, method-assign]
    ThreadPoolExecutor.submit = submitting  # type: ignore[method-assign]
