"""A wait that begins just after its event is set, in the turn in which another's time runs out."""

import subprocess
import sys

import pytest

# In a process of its own, since gevent's watcher of children would reap pytest's.
SCRIPT = """
import os, time
import gevent
from stoker.ipc.parent import AsyncResult, Event, Process

def set_and_wait():
    gevent.sleep(0.1)
    {set_it}
    {wait}

{start_another_waiter}
late = gevent.spawn(set_and_wait)
gevent.sleep(0.001)
time.sleep(0.3)  # The loop is held up, so both timers are due in one turn.
late.get(timeout=10)
"""


@pytest.mark.parametrize(
    ("start_another_waiter", "set_it", "wait"),
    [
        ("it = Event(); gevent.spawn(it.wait, 0.2)", "it.set()", "assert it.wait(1) is True"),
        ("it = AsyncResult(); gevent.spawn(it.wait, 0.2)", "it.set(7)", "assert it.wait() == 7"),
        (
            "it = Process(print, poll_interval_s=0.2); it.identify(os.getpid())",
            "it.note_exit(-9)",
            "it.await_exit(1)",
        ),
    ],
    ids=["an event", "a result", "a worker that dies as it is polled"],
)
def test_the_wait_ends(start_another_waiter, set_it, wait):
    script = SCRIPT.format(start_another_waiter=start_another_waiter, set_it=set_it, wait=wait)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
