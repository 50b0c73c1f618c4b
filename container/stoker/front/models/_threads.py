"""Keeping work on files off the front's one thread."""

from collections.abc import Callable
from typing import Any

import gevent


def in_a_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Work on files can take long enough to hold up a deadline."""

    def attempt() -> tuple[Any, Exception | None]:
        try:
            return function(*arguments), None
        except Exception as error:  # gevent would also report it as a crash.
            return None, error

    result, error = gevent.get_hub().threadpool.apply(attempt)
    if error:
        raise error
    return result
