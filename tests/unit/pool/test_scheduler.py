"""The scheduler's rules, at their real timescales on a simulated clock."""

import random

import pytest

from stoker.ipc._wire import Fault, Lingering
from stoker.pool.policy import _events as events
from tests.simulation import Simulation, memory


def serve_one(world, seconds=0.0):
    request = world.submit()
    world.advance(seconds)
    world.finish(request.worker)
    return request


def goodput(overload):
    """The share of capacity that yields answers when four times too many requests come."""
    world = Simulation(overload=overload, deadline_s=3, health_interval_s=1e6).start()
    jitter = random.Random(1)
    for tick in range(4000):
        if tick % 5 == 0:
            world.submit()
        world.advance(0.05)
        for worker in world.leaving[:]:
            world.reap(worker)
        for worker in world.start().loaded:
            if worker in world.interrupted:
                world.unwind(worker)
            elif worker in world.batches and world.now - worker.progressed_at >= jitter.uniform(
                0.85, 1.1
            ):
                world.finish(worker)
    return list(world.ends.values()).count("reply") / world.now


def test_refusing_keeps_an_overloaded_worker_useful():
    assert goodput("refuse") >= 0.9
    assert goodput("queue") < 0.3


def test_an_arrival_is_refused_once_the_oldest_has_waited_half_of_its_deadline():
    world = Simulation(deadline_s=10).start()
    world.submit(), world.submit()
    world.advance(4.9)
    assert world.submit() in world.open
    world.advance(0.2)
    assert world.ends[world.submit()] == "overloaded"


def test_an_impatient_caller_in_the_queue_gets_nobody_refused():
    world = Simulation(deadline_s=10).start()
    world.submit(), world.submit(deadline_s=1)
    world.advance(0.9)
    assert world.submit() in world.open


def test_one_slow_call_does_not_lock_out_a_request_that_finds_a_worker_free():
    world = Simulation(health_interval_s=1e6).start()
    serve_one(world, 50)
    assert world.submit(deadline_s=1).worker


def test_those_whose_turn_comes_too_late_give_way_but_the_last_gets_its_chance():
    world = Simulation(deadline_s=3).start()
    serve_one(world, 1)
    first, *others, last = [world.submit() for _ in range(5)]
    world.advance(2)
    world.finish(first.worker)
    assert [world.ends[request] for request in others] == ["overloaded"] * 3
    assert world.batches[last.worker] == [last]


def test_a_deadline_from_the_start_limits_the_run_and_not_the_wait():
    world = Simulation(deadline_s=3, deadline_from="start", health_interval_s=1e6).start()
    *jobs, stuck = [world.submit() for _ in range(6)]
    for job in jobs:
        world.advance(2.9)
        world.finish(job.worker)
    world.advance(2.99)
    assert stuck in world.open
    world.advance(0.02)
    assert list(world.ends.values()) == ["reply"] * 5 + ["deadline_exceeded"]


def runs_on_for_s(world):
    """Leave a call, and let its worker be interrupted and replaced."""
    world.abandon(request := world.submit())
    left_at = world.now
    while not world.interrupted:
        world.advance(0.01)
    world.unwind(request.worker)
    for worker in world.leaving[:]:
        world.reap(worker)
    world.start()
    return world.now - left_at


@pytest.mark.parametrize(("start_s", "grace_s"), [(0.02, 0.5), (6, 6), (100, 30)])
def test_unwanted_work_runs_on_for_as_long_as_a_replacement_would_take(start_s, grace_s):
    assert runs_on_for_s(Simulation().start(start_s)) == pytest.approx(grace_s, abs=0.02)


@pytest.mark.parametrize(
    ("on_cancel", "wait_s", "recycles"), [("keep", 0, 0), ("replace", 0, 1), ("finish", 58, 1)]
)
def test_on_cancel_says_when_to_interrupt_and_whether_that_costs_the_worker(
    on_cancel, wait_s, recycles
):
    world = Simulation(on_cancel=on_cancel).start()
    assert runs_on_for_s(world) == pytest.approx(wait_s, abs=0.02)
    assert len(world.events("worker_recycled")) == recycles


def test_finish_waits_for_the_servers_deadline_and_not_the_callers():
    world = Simulation(on_cancel="finish").start()
    world.submit(deadline_s=1)
    world.advance(57.9)
    assert not world.interrupted


def test_the_grace_period_doubles_until_a_long_call_ends_or_a_minute_is_quiet():
    world = Simulation(deadline_s=3, health_interval_s=1e6).start()
    waits_s = [runs_on_for_s(world) for _ in range(5)]
    assert waits_s == pytest.approx([0.5, 1, 2, 3, 3], abs=0.02)
    serve_one(world, 0.6)
    assert [runs_on_for_s(world) for _ in range(3)] == pytest.approx([0.5, 0.5, 1], abs=0.02)
    world.advance(61)
    assert runs_on_for_s(world) == pytest.approx(0.5, abs=0.02)


def test_work_that_must_finish_is_stopped_only_when_it_no_longer_must_or_by_the_servers_deadline():
    world = Simulation().start()
    world.protected.update(world.loaded)
    assert runs_on_for_s(world) == pytest.approx(58, abs=0.06)
    world.protected.update(world.loaded)
    world.abandon(world.submit())
    world.advance(10)
    world.protected.clear()
    world.advance(0.56)
    assert world.interrupted and not world.leaving


def test_a_handler_that_does_not_stop_is_killed():
    world = Simulation().start()
    world.abandon(world.submit())
    world.advance(0.99)
    assert (world.state, world.leaving) == ("recovering", [])
    world.advance(0.07)
    assert world.events("worker_recycled") == [] and len(world.leaving) == 1


@pytest.mark.parametrize(("free_mb", "is_replaced_at_once"), [(100_000, True), (150, False)])
def test_a_replacement_need_not_wait_for_background_work_if_both_fit(free_mb, is_replaced_at_once):
    world = Simulation(max_requests=1, free_mb=free_mb).start()
    world.tell(events.WorkerSaid(old := serve_one(world).worker, Lingering()))
    assert (bool(world.loading), world.hurried) == (
        is_replaced_at_once,
        [old] * (not is_replaced_at_once),
    )


def test_background_work_is_hurried_when_a_request_runs_out_of_memory():
    world = Simulation(max_requests=2).start()
    serve_one(world)
    world.tell(events.WorkerSaid(old := serve_one(world).worker, Lingering()))
    world.start().advance(4)
    assert (world.state, world.hurried) == ("serving", [])
    for worker in world.checking[:]:
        world.done(worker)
    world.finish(world.submit().worker, memory(ran_out=True), status=507)
    assert world.hurried == [old]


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
    world = Simulation(deadline_s=500).start(40)
    world.die(serve_one(world).worker)
    world.reap(world.leaving[0])
    queued = world.submit()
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
    world.finish(first.worker, status=500)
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
    lone = world.submit()
    world.advance(1)
    others = [world.submit() for _ in range(4)]
    assert world.batches[lone.worker] == [lone]
    world.finish(lone.worker)
    assert world.batches[lone.worker] == others[:3]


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
    assert (world.ends[request], round(ended_before)) == ("deadline_exceeded", 500)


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


def test_a_slow_reader_loses_its_stream_only_if_others_want_the_worker():
    world = Simulation().start()
    stream = world.submit()
    world.reply(stream.worker, is_last=False)
    world.tell(events.StreamPaused(stream, is_paused=True))
    world.advance(30)
    world.submit()
    world.advance(4.9)
    assert stream in world.open
    world.advance(0.2)
    assert world.ends[stream] == "overloaded"


def batch_of(world, count):
    world.tell(events.Paused(True))
    members = [world.submit() for _ in range(count)]
    world.tell(events.Paused(False))
    return members


def test_a_slow_batch_is_left_alone_until_its_deadline():
    world = Simulation(batch_size=4).start()
    serve_one(world, 0.1)
    members = batch_of(world, 4)
    world.advance(57)
    world.finish(members[0].worker)
    assert {world.ends[each] for each in members} == {"reply"}


def test_a_crashed_batchs_members_fail_at_once_if_no_worker_could_be_back_in_time():
    world = Simulation(batch_size=2, deadline_s=10).start(20)
    members = batch_of(world, 2)
    world.die(members[0].worker)
    assert [world.ends[each] for each in members] == ["worker_died"] * 2


def quick_world(**settings):
    """Its workers are known to be quick, so they are sent requests ahead."""
    world = Simulation(**settings).start()
    for work_s in (0.002, 0.001, 0.0011):  # No worker's first call counts.
        serve_one(world, work_s)
    return world


def test_the_next_requests_are_already_in_the_worker_and_a_crash_costs_them_nothing():
    world = quick_world()
    guilty, *others = [world.submit() for _ in range(5)]
    assert world.inboxes[guilty.worker] == others
    world.die(guilty.worker)
    world.reap(world.leaving[0])
    world.start()
    for request in others:
        world.finish(request.worker)
    assert [world.ends[each] for each in (guilty, *others)] == ["worker_died", *["reply"] * 4]


def test_a_request_that_kills_whoever_reads_it_gets_only_one_more_chance():
    world = Simulation(is_prompt=False, preload="off").start()
    request = world.submit()
    for _ in range(2):
        assert request in world.open
        world.die(request.worker)
        world.reap(world.leaving[0])
        world.start()
    assert world.ends[request] == "worker_died"


@pytest.mark.parametrize("other_is_ever_idle", [True, False])
def test_no_request_stays_behind_a_slow_one(other_is_ever_idle):
    world = quick_world(workers=2)
    slow, *others = [world.submit() for _ in range(8)]
    assert world.inboxes[slow.worker]
    (quick,) = set(world.loaded) - {slow.worker}
    for _ in range(8 if other_is_ever_idle else 30):
        world.advance(0.001)
        if not other_is_ever_idle:
            world.submit()
        if quick in world.batches:
            world.reply(quick, pauses=False)
    assert {world.ends.get(each) for each in others} == {"reply"}


def test_a_frozen_workers_request_goes_to_another():
    world = Simulation(is_prompt=False, workers=2).start()
    frozen = (request := world.submit()).worker
    world.advance(2.1)
    assert request.worker not in (frozen, None) and frozen.check == "health"


def test_max_requests_is_exact_though_requests_are_sent_ahead():
    world = quick_world(max_requests=5)
    first, _, third = [world.submit() for _ in range(3)]
    assert (len(world.held(first.worker)), third.worker) == (2, None)


def test_requests_that_wait_in_a_worker_count_against_max_queue():
    world = quick_world(max_queue=2)
    requests = [world.submit() for _ in range(4)]
    assert [each in world.open for each in requests] == [True, True, True, False]
