"""Letting the front's other work in, between the pieces of a large body."""

import gevent


def give_way() -> None:
    """gevent.sleep(0) would not do: it looks at sockets and timers only once in 50 calls."""
    gevent.sleep(1e-9)
