"""Batches: each member keeps its own answer, headers, deadline and error."""

import time

from stoker._logs import Log
from stoker.ipc.parent import give_way
from stoker.pool.io._handover import Handover
from stoker.pool.io._invocation import Invocation
from stoker.pool.io._reporter import Reporter
from stoker.pool.policy._state import Request


def test_a_busy_front_does_not_sit_on_a_large_batchs_replies():
    log = Log("json")
    handover, turns = Handover(Reporter(log)), 0
    for number in range(200):
        handover.add(Invocation(Request(str(number), time.monotonic(), 1), {}), {})
    while handover.is_busy:
        time.sleep(0.01)  # What a dozen large uploads cost in each turn of the front's loop.
        give_way()
        turns += 1
    log.flush()
    assert turns <= 5
