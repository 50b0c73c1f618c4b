"""A worker that can no longer answer is replaced, and one that soon could not is recycled."""

import pytest

from stoker.ipc._wire import Fault, PreforkStage
from tests.simulation import Simulation

# The policy alone.


def settle(world):
    """Let every check pass, and every replacement start."""
    for worker in world.checking[:]:
        world.done(worker)
    for worker in world.leaving[:]:
        world.reap(worker)
    world.start()


def call(world, *, succeeds, fingerprint=0):
    worker = world.submit(fingerprint=fingerprint).worker
    world.reply(worker, has_succeeded=succeeds)
    world.done(worker)
    settle(world)


def crash(world, fingerprint=0):
    world.die(world.submit(fingerprint=fingerprint).worker)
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


@pytest.mark.parametrize(("patience_s", "calls"), [(30, 4), (1, 20)])
def test_callers_that_give_up_before_the_deadline_also_show_a_wedged_worker(patience_s, calls):
    world = Simulation(health_interval_s=1e6).start()
    for _ in range(calls):
        assert not world.leaving
        request = world.submit()
        world.advance(patience_s + 0.001)
        world.abandon(request)
        world.done(request.worker)
    assert world.leaving


def test_callers_that_break_each_fresh_worker_cannot_fail_ping_through_the_sample():
    world = Simulation(has_sample=True).start()
    for _ in range(5):
        for _ in range(4):
            worker = world.submit().worker
            world.reply(worker, has_succeeded=False)
            world.done(worker)
        world.done(worker, fault=Fault("keeps_failing", "the sample failed"))
        assert world.state == "recovering"
        settle(world)


def test_a_stage_that_bad_requests_cost_is_regained_after_a_success():
    world = Simulation().start()
    for _ in range(6):
        crash(world, fingerprint=1)
    assert world.stage is PreforkStage.TORCH
    call(world, succeeds=True, fingerprint=2)
    world.advance(0.1)
    assert world.stage is PreforkStage.MODEL


def test_a_stage_in_which_a_good_request_crashed_is_not_tried_again_for_an_hour():
    world = Simulation(health_interval_s=1e6).start()
    for _ in range(2):
        crash(world, fingerprint=1)
    call(world, succeeds=True, fingerprint=1)
    world.advance(3599)
    assert world.stage is PreforkStage.WEIGHTS
    world.advance(2)
    assert world.stage is PreforkStage.MODEL


@pytest.mark.parametrize(("deadline_s", "stage"), [(0.1, "model"), (58, "weights")])
def test_hangs_count_against_a_stage_only_if_they_had_a_fair_deadline(deadline_s, stage):
    world = Simulation(health_interval_s=1e6).start()
    for _ in range(2):
        world.submit(deadline_s)
        world.advance(deadline_s + 1)
        settle(world)
    assert str(world.stage) == stage


@pytest.mark.parametrize(("silent_s", "recycles"), [(0.1, 0), (5.1, 1)])
def test_streams_that_hang_count_as_failures_and_those_that_flow_do_not(silent_s, recycles):
    world = Simulation(health_interval_s=3600).start()
    for _ in range(4):
        worker = (request := world.submit()).worker
        world.advance(10)
        world.reply(worker, is_last=False)
        world.advance(silent_s)
        world.abandon(request)
        world.done(worker)
    assert len(world.events("worker_recycled")) == recycles


def test_deadlines_that_are_too_short_for_the_model_cost_no_worker():
    world = Simulation().start()
    worker = world.submit().worker
    world.advance(2)
    world.finish(worker)
    for _ in range(20):
        world.submit(deadline_s=0.05)
        world.advance(0.05)
        world.done(worker)
    assert not world.events("worker_recycled")


@pytest.mark.parametrize("has_sample", [False, True])
def test_refusals_in_a_row_get_the_sample_replayed_but_cost_no_worker(has_sample):
    world = Simulation(has_sample=has_sample).start()
    for _ in range(4):
        world.reply(worker := world.submit().worker, status=400)
        world.done(worker)
    assert (bool(world.checking), world.events("worker_recycled")) == (has_sample, [])
