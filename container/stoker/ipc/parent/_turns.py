"""Sharing the front's one thread between large transfers and everything else."""

from collections import deque

import gevent

from stoker.ipc.parent._events import Event

# However many transfers there are, a ping waits for only so many pieces at each of its steps.
_PIECES_BETWEEN_LOOKS = 2
_waiting: deque[Event] = deque()


def give_way() -> None:
    """Call after each piece of a large transfer."""
    _waiting.append(turn := Event())
    if len(_waiting) == 1:
        gevent.spawn(_give_turns)
    turn.wait()


def _give_turns() -> None:
    while _waiting:
        gevent.sleep(1e-9)  # With 0, it would look at sockets and timers only once in 50 calls.
        for _ in range(min(len(_waiting), _PIECES_BETWEEN_LOOKS)):
            _waiting.popleft().set()
