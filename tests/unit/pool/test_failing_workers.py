"""A worker that can no longer answer is replaced, and one that soon could not is recycled."""

import pytest

from stoker.ipc._wire import Fault, LoadFailed, PreforkStage
from stoker.pool.policy import events
from tests.simulation import Simulation

# The policy alone.


def settle(world):
    """Let every check pass, and every replacement start."""
    for worker in world.checking[:]:
        world.done(worker)
    for worker in world.leaving[:]:
        world.reap(worker)
    world.start()


def call(world, *, succeeds):
    world.finish(world.submit().worker, status=200 if succeeds else 500)
    settle(world)


def crash(world):
    world.die(world.submit().worker)
    settle(world)


@pytest.mark.parametrize("good_callers_too", [False, True])
def test_an_hour_of_bad_requests_reloads_rarely_and_never_fails_ping(good_callers_too):
    world = Simulation(health_interval_s=1e6).start()
    call(world, succeeds=True)
    for second in range(3600):
        call(world, succeeds=good_callers_too and second % 20 == 0)
        assert world.state == "serving"
        world.advance(1)
        settle(world)
    assert 50 <= len(world.events("worker_recycled")) <= 80
    assert len(world.events("template_recycled")) <= 7
    assert good_callers_too or len(world.events("requests_failing")) == 1


def test_a_success_starts_the_count_again():
    world = Simulation().start()
    for _ in range(10):
        for succeeds in (False, False, False, True):
            call(world, succeeds=succeeds)
    assert not world.events("worker_recycled")


def test_callers_that_leave_or_ask_for_too_little_time_are_no_failures():
    world = Simulation(on_cancel="keep", health_interval_s=1e6).start()
    for _ in range(10):
        for request in (world.submit(deadline_s=0.05), None):
            request = request or world.submit()
            world.advance(0.06)
            world.abandon(request)
            world.unwind(request.worker)
    assert not world.events("worker_recycled")


def fail_until(world, condition):
    """No new template or worker is let finish its start."""
    while not condition():
        world.finish(world.submit().worker, status=500)
        for worker in world.leaving[:]:
            world.reap(worker)
        for worker in world.loading[:] if world.template == "ready" and not condition() else ():
            world.ready(worker)


def test_a_template_in_doubt_is_gone_back_to_if_the_model_no_longer_loads():
    world = Simulation().start()
    call(world, succeeds=True)
    fail_until(world, lambda: world.template == "loading")
    assert world.loaded
    world.tell(events.TemplateSaid(LoadFailed("no weights", {})))
    settle(world)
    crash(world)
    call(world, succeeds=True)
    assert (world.state, world.stage) == ("serving", PreforkStage.MODEL)


def test_a_template_whose_forks_crashed_is_gone_back_to_if_workers_cannot_load_without_it():
    world = Simulation().start()
    crash(world)
    world.die(world.submit().worker)
    world.reap(world.leaving[0])
    world.load_template()
    world.fail_to_load(world.loading[0])
    settle(world)
    assert (world.state, world.stage) == ("serving", PreforkStage.MODEL)


@pytest.mark.parametrize(("cause", "is_kept"), [(None, True), ("out_of_memory", False)])
def test_the_last_worker_stays_while_its_replacement_cannot_load_unless_it_is_in_the_way(
    cause, is_kept
):
    world = Simulation(preload="off").start()
    (worker,) = world.loaded
    fail_until(world, lambda: world.loading)
    world.fail_to_load(world.loading[0], cause=cause)
    world.reap(world.leaving[0])
    for _ in range(4):
        world.finish(world.submit().worker, status=500)
    assert (worker in world.loaded, world.state != "dead") == (is_kept, True)


def test_a_worker_in_doubt_goes_once_its_replacement_has_loaded():
    world = Simulation(preload="off").start()
    (worker,) = world.loaded
    fail_until(world, lambda: world.loading)
    assert world.start().leaving == [worker]


def test_callers_that_break_each_fresh_worker_cannot_fail_ping_through_the_sample():
    world = Simulation(has_sample=True).start()
    for _ in range(5):
        for _ in range(4):
            world.finish(worker := world.submit().worker, status=500)
        world.done(worker, fault=Fault("keeps_failing", "the sample failed"))
        assert world.state == "recovering"
        settle(world)


def test_a_stage_that_bad_requests_cost_is_regained_after_a_minute_and_a_success():
    world = Simulation().start()
    for _ in range(6):
        crash(world)
    call(world, succeeds=True)
    assert world.stage is PreforkStage.TORCH
    world.advance(60)
    settle(world)
    call(world, succeeds=True)
    world.advance(0.1)
    assert world.stage is PreforkStage.MODEL


@pytest.mark.parametrize(("deadline_s", "stage"), [(0.1, "model"), (58, "weights")])
def test_hangs_count_against_a_stage_only_if_they_had_a_fair_deadline(deadline_s, stage):
    world = Simulation(health_interval_s=1e6).start()
    for _ in range(2):
        world.submit(deadline_s)
        world.advance(deadline_s + 3)
        settle(world)
    assert str(world.stage) == stage


@pytest.mark.parametrize("has_sample", [False, True])
def test_refusals_in_a_row_get_the_sample_replayed_but_cost_no_worker(has_sample):
    world = Simulation(has_sample=has_sample).start()
    for _ in range(4):
        world.finish(world.submit().worker, status=400)
    assert (bool(world.checking), world.events("worker_recycled")) == (has_sample, [])
