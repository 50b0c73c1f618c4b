"""Keeping work on files off the front's one thread."""

from collections.abc import Callable
from functools import cache
from typing import Any

from gevent.threadpool import ThreadPool

_THREADS = 6


@cache
def start_threads() -> Any:
    """They are started at once and kept, since a handler may later take all that are allowed."""
    pool = ThreadPool(_THREADS, idle_task_timeout=-1)
    pool.size = _THREADS
    return pool


def in_a_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Work on files can take long enough to hold up a deadline."""

    def attempt() -> tuple[Any, Exception | None]:
        try:
            return function(*arguments), None
        except Exception as error:  # gevent would also report it as a crash.
            return None, error

    result, error = start_threads().apply(attempt)
    if error:
        raise error
    return result
