"""The worker's inbox, with this process at both ends of a real channel and shared state."""

import os
import socket
import threading
from contextlib import nullcontext
from math import inf

import pytest

from stoker.ipc import Channel, SharedState, wire
from stoker.ipc._shared_state import create_shared_state_file
from stoker.worker import _inbox
from stoker.worker._inbox import Inbox


class Front:
    def __init__(self):
        self.socket, theirs = socket.socketpair()
        self.shared, self.channel = (
            SharedState(create_shared_state_file()),
            Channel(theirs.detach()),
        )
        self.inbox, self.sent = Inbox(self.channel, self.shared, batch_size=4, obey=print), 0

    def send(self, count=1, deadline_at=inf):
        for _ in range(count):
            self.sent += 1
            self.shared.assign(self.sent, self.sent)
            about = str(self.sent), {}, deadline_at, inf, "", "invoke", ""
            self.socket.sendall(wire.frame(wire.Request(self.sent, self.sent, *about)))

    def batch(self, while_reading=lambda: None):
        batch = [self.inbox.take()]
        for _ in self.inbox.fill(batch, nullcontext):
            while_reading()
        return [int(request.id) for request in batch]


@pytest.fixture
def front():
    front = Front()
    with front.socket, front.channel.socket:
        yield front
    front.shared.close()


def test_a_batch_takes_what_waits_and_what_comes_while_it_is_read(front):
    front.send(6)
    assert [front.batch(), front.batch()] == [[1, 2, 3, 4], [5, 6]]
    front.send()
    assert front.batch(while_reading=front.send) == [7, 8, 9, 10]


def test_what_was_taken_back_or_cancelled_never_begins_and_what_has_begun_stays(front):
    front.send(4)
    front.shared.cancel(3)
    first = front.inbox.take()
    assert front.shared.take_back([1, 2]) == [2]
    assert [each.id for each in front.inbox.fill([first], nullcontext)] == ["1", "4"]


def test_a_paused_worker_begins_nothing(front):
    front.send(2)
    front.shared.pause()
    assert (front.inbox.take(), front.shared.take_back([1])) == (None, [1])
    front.shared.resume()
    assert front.inbox.take().id == "2"


def test_of_two_processes_that_race_for_each_request_exactly_one_gets_it(front):
    slots, (results, theirs) = range(1, 2000), os.pipe()
    for slot in slots:
        front.shared.assign(slot, slot)
    if not (pid := os.fork()):
        os.write(theirs, bytes(bool(front.shared.begin(slot, slot)) for slot in slots))
        os._exit(0)
    taken = [bool(front.shared.take_back([slot])) for slot in slots]
    os.waitpid(pid, 0)
    assert not any(
        begun and took for begun, took in zip(os.read(results, 4096), taken, strict=True)
    )
    os.close(results), os.close(theirs)


@pytest.mark.parametrize(("deadline_at", "size"), [(inf, 2), (0, 1)])
def test_it_waits_for_a_returning_caller_unless_a_deadline_is_near(
    front, monkeypatch, deadline_at, size
):
    monkeypatch.setattr(_inbox, "_MOST_WAITING_S", 3600)
    front.inbox.note_batch(size=2, batch_s=3600)
    front.send(deadline_at=deadline_at)
    (returning := threading.Timer(0.05 if size == 2 else 3600, front.send)).start()
    assert len(front.batch()) == size
    returning.cancel()
