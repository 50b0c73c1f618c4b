"""Handing finished requests back to the greenlets that serve their callers, a few at a time.

Sending a whole batch's replies in one go would keep the front from reading new requests, and the
worker idle, until the last had gone.
"""

from collections import deque
from time import monotonic
from typing import Any

import gevent

from stoker.pool.io._invocation import Invocation
from stoker.pool.io._reporter import Reporter

_REPLIES_PER_TURN = 4
# No deadline watches a reply that waits here, and the turns of a busy front are long.
_MOST_WAIT_S = 0.02


class Handover:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._loop = gevent.get_hub().loop
        self._next_turn = self._loop.timer(0)  # Unlike a callback, it lets sockets be read first.
        self._answered: deque[tuple[float, Invocation, dict[str, Any]]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._answered)

    def add(self, invocation: Invocation, log_fields: dict[str, Any]) -> None:
        if not self._answered:  # Later, so that the worker has its next job first.
            self._loop.run_callback(self._take_turn)
        self._answered.append((monotonic(), invocation, log_fields))

    def _take_turn(self) -> None:
        count, overdue_before = 0, monotonic() - _MOST_WAIT_S
        while self._answered and (
            count < _REPLIES_PER_TURN or self._answered[0][0] < overdue_before
        ):
            count += 1
            _, invocation, log_fields = self._answered.popleft()
            invocation.wake()
            self._reporter.answered(invocation, log_fields)
        if self._answered:
            self._next_turn.start(self._take_turn)
