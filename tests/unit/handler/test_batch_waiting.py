"""A batch waits briefly for callers that have just been answered, but only while that fills it."""

import time
from math import inf

import pytest

from stoker_handler._batching import Batcher
from stoker_handler._protocol import Runtime
from tests.local_handler import request

SCRIPT = """
    def model_fn(model_dir): return None
    def input_fn(body, content_type): return 0
    def batch_predict_fn(items, model):
        import time
        time.sleep(0.1)
        return items
"""


class Queue(Runtime):
    """Its requests arrive only once the batch has waited for them."""

    def __init__(self):
        self.coming, self.step, self.has_waited = [], None, False

    def enter_step(self, name):
        self.step = name

    def count_waiting(self):
        return len(self.coming) * self.has_waited

    def admit_latecomers(self, free_slots):
        return [self.coming.pop() for _ in range(self.count_waiting())]


@pytest.fixture
def size_and_wait(load, monkeypatch):
    queue, clock = Queue(), [0.0]

    def sleep(seconds):
        clock[0] += seconds
        queue.has_waited |= seconds < 0.1
        assert (queue.step == "batch_wait") == (seconds < 0.1)

    def run(on_time, late, idle_s=0, deadline_s=inf):
        clock[0] += idle_s
        queue.coming, queue.has_waited = [request(1) for _ in range(late)], False
        requests = [request(1) for _ in range(on_time)]
        requests[-1].deadline_at = clock[0] + deadline_s
        return len(batcher.answer(requests)), queue.has_waited

    loaded = load({"inference.py": SCRIPT})
    loaded.context._runtime, batcher = queue, Batcher(loaded.handler, loaded.context)
    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    return run


def test_it_waits_for_returning_callers_and_stops_when_they_stay_away(size_and_wait):
    assert size_and_wait(4, 0) == (4, False)
    assert size_and_wait(1, 3) == (4, True)
    assert size_and_wait(3, 0, idle_s=1) == (3, False)
    assert size_and_wait(2, 0) == (2, True)
    assert size_and_wait(1, 0) == (1, False)


@pytest.mark.parametrize(("deadline_s", "expected"), [(0.115, (2, False)), (1, (4, True))])
def test_it_does_not_wait_when_a_deadline_is_near(size_and_wait, deadline_s, expected):
    size_and_wait(4, 0)
    assert size_and_wait(2, 2, deadline_s=deadline_s) == expected
