"""The scheduler, with workers that run requests side by side."""

import pytest

from tests.simulation import Simulation, memory


def busy(**settings):
    world = Simulation(concurrency=3, **settings).start()
    return world, world.loaded[0], [world.submit() for _ in range(2)]


def test_a_crash_runs_nothing_twice():
    world, worker, requests = busy()
    world.die(worker)
    assert [world.ends.get(each) for each in requests] == ["worker_died"] * 2


def test_the_members_of_a_batch_that_crashed_run_one_at_a_time():
    world = Simulation(batch_size=2, max_batch_delay_ms=100).start()
    first, _ = world.submit(), world.submit()
    world.die(worker := world.loaded[0])
    world.reap(worker)
    world.start(start_s=1)
    assert world.held() == [first]


def test_time_that_others_spend_on_the_loop_is_not_held_against_a_leaver():
    world, worker, (leaver, _) = busy()
    world.is_computing = True
    world.abandon(leaver)
    world.advance(5)
    assert world.cancelled == [leaver] and not worker.fault
    world.is_computing = False
    world.advance(0.6)
    assert worker.fault and world.loading and not world.interrupted


def test_what_running_requests_hold_costs_one_rest_and_no_worker():
    world, worker, _ = busy(max_growth_mb=100, has_sample=True)
    world.report(worker, memory(300, is_clean=False))
    assert not world.submit().worker
    world.finish(worker)
    world.done(worker)
    world.report(worker, memory(300, is_clean=False))
    assert world.submit().worker is worker
    world.report(worker, memory(400, is_clean=False))
    assert not world.submit().worker


@pytest.mark.parametrize("protected_s", [0.45, 0.7, 0.95, 1.2, 1.45])
def test_a_leaver_has_time_to_stop_once_its_file_is_closed(protected_s):
    world, worker, (leaver, _) = busy()
    world.protected.add(worker)
    world.abandon(leaver)
    world.advance(protected_s)
    world.protected.clear()
    world.advance(0.15)
    assert not worker.fault
    world.advance(0.5)
    assert worker.fault
