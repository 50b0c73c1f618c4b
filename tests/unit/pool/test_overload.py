"""A worker that has too much to do stays useful, and the front's memory stays within its budget."""

import random
from collections import Counter

import pytest

from tests.simulation import Simulation

TICK_S = 0.02


def run(world, arrivals, reload_s=0.0):
    """One worker meets (time, work_s) pairs. Returns the share of its time that gave answers."""
    arrivals, work_s, start = list(reversed(arrivals)), {}, world.now
    while arrivals or world.open or world.batches:
        while arrivals and start + arrivals[-1][0] <= world.now:
            work_s[world.submit()] = arrivals.pop()[1]
        world.advance(TICK_S)
        for worker in world.leaving[:]:
            world.reap(worker)
        for worker in world.fleet.workers[:]:
            if worker in world.loading and world.now - worker.since >= reload_s:
                world.ready(worker)
            elif worker in world.interrupted:
                world.unwind(worker)
            elif worker in world.checking:
                world.done(worker)
            elif (batch := world.batches.get(worker)) and world.now - world.began[
                batch[0]
            ] >= work_s[batch[0]]:
                world.finish(worker)
    useful_s = sum(s + reload_s for request, s in work_s.items() if world.ends[request] == "reply")
    return useful_s / (world.now - start)


def arrivals(phases, load):
    """Each phase is (seconds, sizes of work to draw from)."""
    draw, now, found = random.Random(1), 0.0, []
    for seconds, sizes_s in phases:
        ends_at, mean_s = now + seconds, sum(sizes_s) / len(sizes_s)
        while (now := now + draw.expovariate(load / mean_s)) < ends_at:
            found.append((now, draw.choice(sizes_s) * draw.uniform(0.9, 1.1)))
    return found


QUICK, SLOW = [0.1], [1.1]
MIXES = {
    "quick, then slow": [(5, QUICK), (60, SLOW)],
    "slow, then quick": [(30, SLOW), (30, QUICK)],
    "back and forth": [(10, QUICK), (30, SLOW)] * 4,
    "a slow minority": [(120, QUICK * 4 + SLOW)],
}


@pytest.mark.parametrize("load", [2, 4])
@pytest.mark.parametrize("mix", MIXES)
def test_goodput_holds_when_the_mix_of_work_changes(mix, load):
    world = Simulation(deadline_s=3).start()
    assert run(world, arrivals(MIXES[mix], load)) >= 0.85


def test_a_light_load_of_any_mix_is_hardly_ever_refused():
    world = Simulation(deadline_s=10).start()
    run(world, arrivals([(60, QUICK), (60, SLOW), (60, QUICK * 4 + SLOW)], load=0.5))
    assert set(world.ends.values()) == {"reply"}


def test_a_few_slow_jobs_get_no_burst_of_quick_ones_refused():
    world = Simulation(deadline_s=10).start()
    run(world, [(at, 0.1) for at in range(20)] + [(20, 8), (30, 8)])
    run(world, [(1, 0.1)] * 10)
    assert set(world.ends.values()) == {"reply"}


def test_one_hang_gets_nobody_refused():
    world = Simulation(deadline_s=10).start()
    run(world, [(0, 0.1), (1, 0.1), (2, 0.1), (3, 3600)])
    world.ends.clear()
    run(world, [(1, 0.1)] * 50)
    assert Counter(world.ends.values()) == {"reply": 50}


def test_goodput_holds_when_each_request_costs_a_reload():
    world = Simulation(deadline_s=8, max_requests=1).start(2)
    assert run(world, [(at / 2, 0.1) for at in range(200)], reload_s=2) >= 0.85
    assert Counter(world.ends.values())["overloaded"] > 50


def test_a_slow_first_call_gets_nobody_refused():
    world = Simulation(deadline_s=4).start()
    run(world, [(0, 2.0), *[(0.01, 0.0)] * 7])
    assert set(world.ends.values()) == {"reply"}


def test_time_in_a_batch_that_crashed_is_no_wait_that_turns_others_away():
    world = Simulation(batch_size=2, max_batch_delay_ms=100, deadline_s=20).start()
    world.submit(), world.submit()
    world.advance(15)
    world.die(world.loaded[0])
    assert world.submit() not in world.ends
