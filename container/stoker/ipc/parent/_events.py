"""gevent's events, with a `wait` that returns at once if the event is set.

On an event that has just been set, gevent's `wait` ignores its timeout and queues behind earlier
waiters. If the last of those times out in that same turn of the loop, the queue is never woken.
"""

from typing import Any

from gevent import event  # noqa: TID251


class Event(event.Event):  # type: ignore[misc]
    def wait(self, timeout: float | None = None) -> bool:
        return bool(self.is_set() or super().wait(timeout))


class AsyncResult(event.AsyncResult):  # type: ignore[misc]
    def wait(self, timeout: float | None = None) -> Any:
        return self.value if self.ready() else super().wait(timeout)
