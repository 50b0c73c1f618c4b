"""The scheduler's rules, at their real timescales on a simulated clock."""

import random

import pytest

from stoker.ipc._wire import Fault
from stoker.pool.policy import _events as events
from tests.simulation import Simulation


def serve_one(world, seconds=0.0):
    request = world.submit()
    world.advance(seconds)
    world.finish(request.worker)
    return request


def goodput(overload):
    """The share of capacity that yields answers when four times too many requests come."""
    world = Simulation(overload=overload, deadline_s=3, health_interval_s=1e6).start()
    (worker,) = world.loaded
    jitter = random.Random(1)
    for tick in range(4000):
        if tick % 5 == 0:
            world.submit()
        world.advance(0.05)
        if worker in world.interrupted:
            world.done(worker)
        elif worker in world.jobs and world.now - worker.job.started_at >= jitter.uniform(
            0.85, 1.1
        ):
            world.finish(worker)
    return list(world.ends.values()).count("reply") / world.now


def test_refusing_early_keeps_an_overloaded_worker_useful():
    assert goodput("refuse") > 0.95
    assert goodput("queue") < 0.3


def test_what_cannot_finish_is_refused_at_once():
    world = Simulation(deadline_s=3).start()
    serve_one(world, 2)
    world.submit()
    assert world.ends[world.submit()] == "overloaded"


def test_one_slow_call_does_not_lock_out_a_request_that_finds_a_worker_free():
    world = Simulation(health_interval_s=1e6).start()
    serve_one(world, 50)
    assert world.submit(deadline_s=1).worker


def test_with_no_history_requests_that_can_no_longer_finish_are_never_started():
    world = Simulation(deadline_s=3).start()
    first, *others = [world.submit() for _ in range(5)]
    world.advance(2)
    world.finish(first.worker)
    assert [world.ends[request] for request in others] == ["overloaded"] * 4
    assert not world.leaving


@pytest.mark.parametrize(("start_s", "grace_s"), [(0.02, 0.5), (6, 6), (100, 30)])
def test_a_handler_gets_as_long_to_stop_as_a_replacement_would_take(start_s, grace_s):
    world = Simulation().start(start_s)
    world.abandon(world.submit())
    world.advance(grace_s - 0.01)
    assert (world.state, world.leaving) == ("recovering", [])
    world.advance(0.07)
    assert len(world.leaving) == 1


def test_back_off_grows_to_ten_seconds_and_dead_holds_until_a_worker_is_ready():
    world = Simulation(preload="off", exit_after_s=1e6).start()
    world.die(serve_one(world).worker)
    waits, states = [], []
    for _ in range(8):
        world.reap(world.leaving[0])
        since = world.now
        while not world.loading:
            world.advance(0.05)
        waits.append(world.now - since)
        states.append(world.state)
        world.fail_to_load(world.loading[0])
    assert waits == pytest.approx([0, 0.1, 0.3, 0.9, 2.7, 8.1, 10, 10], abs=0.11)
    assert states == ["recovering"] * 2 + ["dead"] * 6
    world.reap(world.leaving[0])
    world.advance(10.1)
    assert world.start().state == "serving"


def test_a_start_is_overdue_after_three_times_the_slowest():
    world = Simulation().start(40)
    world.die(serve_one(world).worker)
    world.reap(world.leaving[0])
    queued = world.submit(deadline_s=500)
    world.advance(119)
    assert world.state == "recovering"
    world.advance(2)
    assert (world.state, world.ends[queued]) == ("dead", "unavailable")


def test_a_killed_worker_that_does_not_exit_is_death_and_then_the_end():
    world = Simulation().start()
    world.die(serve_one(world).worker)
    world.advance(59)
    assert (world.state, world.loading) == ("recovering", [])
    world.advance(2)
    assert (world.state, world.exit_status) == ("dead", None)
    world.advance(120)
    assert world.exit_status == 1


def test_workers_that_fail_their_checks_before_any_success_are_failed_starts():
    world = Simulation(preload="off").start()
    for _ in range(2):
        assert world.state == "serving"
        world.advance(5.1)
        world.done(world.checking[0], fault=Fault("health_check_failed", "sick"))
        last_state = world.state
        world.reap(world.leaving[0])
        world.start(1)
    assert last_state == "dead"


def test_a_sibling_that_cannot_start_does_not_turn_one_crash_into_death():
    world = Simulation(workers=2, preload="off")
    world.load_template()
    world.ready(world.loading[0])
    for _ in range(3):
        world.fail_to_load(world.loading[0])
        world.reap(world.leaving[0])
        world.advance(1)
    serve_one(world)
    world.die(world.submit().worker)
    assert world.state == "recovering"


def test_a_worker_whose_every_request_fails_still_gets_its_check():
    world = Simulation().start()
    first, _ = world.submit(), world.submit()
    world.advance(6)
    world.reply(first.worker, has_succeeded=False)
    world.done(first.worker)
    assert world.checking


def test_draining_gives_running_work_24_seconds():
    world = Simulation().start()
    request = world.submit()
    world.tell(events.Draining(world.settings.drain_s))
    world.advance(23.99)
    assert request in world.open
    world.advance(0.02)
    assert (world.ends[request], world.exit_status) == ("unavailable", 0)


def test_a_lone_request_waits_for_no_batch_and_a_free_worker_takes_all_that_waits():
    world = Simulation(batch_size=3).start()
    lone, *others = [world.submit() for _ in range(5)]
    assert world.jobs[lone.worker] == [lone]
    world.finish(lone.worker)
    assert world.jobs[lone.worker] == others[:3]


def test_a_batch_delay_ends_when_it_runs_out_or_the_batch_is_full():
    world = Simulation(batch_size=2, max_batch_delay_ms=120).start()
    first = world.submit()
    world.advance(0.119)
    assert not first.worker
    world.advance(0.002)
    world.finish(first.worker)
    assert world.submit().worker is None
    assert world.submit().worker


def test_a_stream_has_its_deadline_between_chunks_and_480_seconds_in_all():
    world = Simulation().start()
    request = world.submit()
    while request in world.open:
        world.reply(request.worker, is_last=False)
        ended_before = world.now + 50
        world.advance(50)
    assert (world.ends[request], ended_before) == ("deadline_exceeded", 500)


def test_a_batch_delay_leaves_a_request_half_of_its_deadline():
    world = Simulation(batch_size=2, max_batch_delay_ms=500).start()
    request = world.submit(deadline_s=0.3)
    world.advance(0.16)
    assert request.worker


def test_a_stream_that_waits_for_its_reader_is_not_overdue():
    world = Simulation().start()
    request = world.submit()
    world.reply(request.worker, is_last=False)
    world.tell(events.StreamPaused(request, is_paused=True))
    world.advance(400)
    assert request in world.open


def batch_of(world, count):
    holder, *members = [world.submit() for _ in range(count + 1)]
    world.advance(0.1)
    world.finish(holder.worker)
    return members


def work_through(world, hanging=(), work_s=0.1, alone_s=None):
    """Every job takes `work_s`, unless it has a hanging request in it."""
    while world.open:
        world.advance(0.05)
        for worker in world.leaving[:]:
            world.reap(worker)
        world.start()
        for worker in world.interrupted + world.checking:
            world.done(worker)
        for worker, members in list(world.jobs.items()):
            needs_s = alone_s if alone_s and len(members) == 1 else work_s
            if set(members).isdisjoint(hanging) and world.now - worker.since >= needs_s:
                world.finish(worker)


@pytest.mark.parametrize("hanging", [[0], [3], [0, 1]])
def test_a_batch_that_hangs_is_run_one_by_one_while_there_is_time(hanging):
    world = Simulation(batch_size=4).start()
    members = batch_of(world, 4)
    work_through(world, [members[index] for index in hanging])
    failed = [index for index, each in enumerate(members) if world.ends[each] != "reply"]
    assert failed == hanging


@pytest.mark.parametrize("alone_s", [40, 10])
def test_batches_that_have_really_become_slow_are_cut_short_only_once(alone_s):
    world = Simulation(batch_size=4, overload="queue").start()
    members = batch_of(world, 4)
    work_through(world, work_s=40, alone_s=alone_s)
    assert "deadline_exceeded" in {world.ends[each] for each in members}
    for _ in range(3):
        world.submit()
        work_through(world)  # Quick calls in between must not make it forget.
        world.advance(1)
        world.tell(events.Paused(True))
        members = [world.submit() for _ in range(4)]
        world.tell(events.Paused(False))
        work_through(world, work_s=40)
        assert {world.ends[each] for each in members} == {"reply"}


def test_a_crashed_batchs_members_fail_at_once_if_no_worker_could_be_back_in_time():
    world = Simulation(batch_size=2, deadline_s=10).start(20)
    members = batch_of(world, 2)
    world.die(members[0].worker)
    assert [world.ends[each] for each in members] == ["worker_died"] * 2
