"""When a GPU has a standby."""

import pytest

from tests.simulation import Simulation, on_gpu


def started(live_mb=10, **settings):
    settings = {"standby": "auto", "health_interval_s": 1e6} | settings
    return Simulation(["a"], **settings).start(report=on_gpu(live_mb, 300))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 1),
        ({"standby": "off"}, 0),
        ({"live_mb": 4000}, 0),
        ({"live_mb": 4000, "standby": "on"}, 1),
        ({"live_mb": 7000, "standby": "on"}, 0),
        ({"spare_workers": 1}, 0),
        ({"free_mb": 1500}, 0),
        ({"device": "cpu", "standby": "on"}, 0),
    ],
    ids=str,
)
def test_there_is_one_only_where_memory_allows(options, count):
    assert len(started(**options).standbys) == count


def test_it_becomes_the_replacement_once_the_old_worker_has_gone():
    world = started()
    (standby,), (worker,) = world.standbys, world.loaded
    world.stand_by(standby)
    world.advance(2)
    world.die(worker)
    assert (world.state, world.loading) == ("recovering", [])
    world.reap(worker)
    assert (world.loading, world.standbys) == ([standby], [])
    world.ready(standby, on_gpu(10, 300))
    assert len(world.standbys) == 1


def test_its_context_is_nobodys_growth_but_a_leak_beside_it_is():
    world = started(max_growth_mb=100)
    for others_mb in (300, 500):
        world.finish(world.submit().worker, on_gpu(10, others_mb))
    world.stand_by(world.standbys[0])
    for others_mb in (1000, 1000, 1050):
        world.finish(world.submit().worker, on_gpu(10, others_mb))
    assert not world.leaving
    world.finish(world.submit().worker, on_gpu(10, 1150))
    assert world.events("worker_recycled")[0]["outside_torch_mb"] == 150


def test_a_report_from_before_its_context_may_arrive_after_it():
    world = started(max_growth_mb=100)
    world.finish(world.submit().worker, on_gpu(10, 300))
    request = world.submit()
    world.stand_by(world.standbys[0])
    world.finish(request.worker, on_gpu(10, 300))
    world.finish(world.submit().worker, on_gpu(10, 600))
    assert not world.leaving


def test_it_goes_for_good_when_requests_come_near_to_filling_the_gpu():
    world = started()
    world.stand_by(standby := world.standbys[0])
    world.finish(world.submit().worker, on_gpu(10, 600, peak_mb=7000))
    world.advance(0.1)
    assert world.leaving == [standby]
    world.reap(standby)
    world.advance(100)
    assert not world.standbys


def test_one_that_cannot_start_is_tried_again_later_and_fails_no_ping():
    world = started()
    for wait_s in (60, 120):
        world.fail_to_load(world.standbys[0])
        world.reap(world.leaving[0])
        world.advance(wait_s - 1)
        assert (world.state, world.standbys) == ("serving", [])
        world.advance(2)
    assert len(world.standbys) == 1


def test_one_from_a_discarded_template_is_never_used():
    world = started()
    world.stand_by(standby := world.standbys[0])
    world.fleet.template.renew("Requests keep failing.", is_certain=True)
    world.advance(0.1)
    assert world.leaving == [standby]
