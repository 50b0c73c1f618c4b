"""Where a session's calls go, and when it is saved, dropped and ended."""

import pytest

from stoker.pool.policy import SessionCall
from tests.simulation import memory
from tests.unit.pool.test_sessions_machine import World


def open_session(world):
    request = world.submit()
    world.begin_one(worker := request.worker)
    world.answer(worker, 0, True, pauses=False)
    return SessionCall(f"id-{request.id}"), worker


def test_a_session_expires_on_time_even_while_the_pool_rests():
    world = World(session_idle_s=2, health_interval_s=100).start()
    call, worker = open_session(world)
    world.advance(1)
    world.obey(worker)
    world.advance(1.01)
    assert world.ends[world.submit(None, call)] == "session_not_found"
    assert not world.files


def test_a_call_leaves_its_busy_worker_only_once_its_session_is_saved():
    world = World(workers=2).start()
    call, worker = open_session(world)
    open_session(world)
    world.advance(0.5)
    assert world.submit().worker is worker
    click = world.submit(None, call)
    assert click.worker is None
    world.obey(worker)
    assert click.worker not in (None, worker)


def test_sessions_leave_memory_before_a_worker_is_blamed_and_a_leak_still_shows():
    world = World(max_growth_mb=100, has_sample=True).start()
    calls = [open_session(world)[0] for _ in range(3)]
    (worker,) = world.loaded
    world.submit()
    world.begin_one(worker)
    world.reply(worker)
    for kept in (["key-2"], []):
        world.done(worker, memory(300))
        world.obey(worker)
        assert (list(world.in_memory[worker]), world.leaving) == (kept, [])
    world.done(worker, memory(300))
    assert world.events("worker_recycled")[0]["reason"] == "host_growth"
    assert len(world.files) == len(calls) and not world.events("sessions_lost")


def test_a_handler_that_keeps_sessions_of_its_own_gets_their_calls():
    world = World().start()
    assert world.submit(None, SessionCall("its-own-id")).worker


def test_a_call_makes_its_sessions_file_void():
    world = World().start()
    call, worker = open_session(world)
    world.advance(0.5)
    world.obey(worker)
    world.submit(None, call)
    world.begin_one(worker)
    world.answer(worker, 0, False, pauses=False)
    world.die(worker)
    assert world.ends[world.submit(None, call)] == "session_lost"


@pytest.mark.parametrize("was_read_whole", [True, False])
def test_a_stream_whose_caller_left_after_its_last_chunk_was_answered(was_read_whole):
    world = World().start()
    call, worker = open_session(world)
    stream = world.submit(None, call)
    world.begin_one(worker)
    world.reply(worker, is_last=False)
    world.abandon(stream)
    stream.was_read_whole = was_read_whole
    world.answer(worker, 0, False, pauses=False)
    assert (world.submit(None, call) in world.open) == was_read_whole
