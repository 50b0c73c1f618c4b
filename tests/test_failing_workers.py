"""A worker that can no longer answer is replaced, and one that soon could not is recycled."""

import resource

import pytest

from stoker.ipc._wire import Fault, PreforkStage
from tests.harness import wait_for
from tests.simulation import Simulation

BREAK = "globals().update(recall=fail)"


def add_sample(model, order):
    (model / "warmup").mkdir()
    (model / "warmup" / "sample.json").write_text(order)


def statuses(server, calls, do="recall", **arguments):
    return [server.invoke(do, **arguments).status for _ in range(calls)]


@pytest.mark.parametrize(("becomes", "status"), [("fail", 500), ("sleep", 504)])
def test_a_worker_whose_state_is_broken_is_replaced(serve, becomes, status):
    server = serve(overload="queue")
    server.invoke("evaluate", expression=f"globals().update(recall={becomes})")
    assert statuses(server, 4, deadline_ms=500) == [status] * 4
    assert statuses(server, 1) == [200]
    assert server.event("worker_recycled")["reason"] == "keeps_failing"


def test_a_sample_tells_a_broken_worker_from_bad_requests(serve, fragile):
    add_sample(fragile, '{"do": "recall"}')
    server = serve(fragile)
    pid = server.worker_pid()
    assert statuses(server, 12, "fail") == [500] * 12
    assert server.invoke("evaluate", expression=BREAK).json["pid"] == pid
    assert statuses(server, 5) == [500] * 4 + [200]
    assert "warmup/sample.json failed" in server.event("worker_recycled", pid=pid)["message"]


EXPIRING = """
from pathlib import Path
def model_fn(model_dir):
    return Path(model_dir, "key"), Path(model_dir, "key").read_text()
def transform_fn(model, body, content_type, accept):
    assert model[0].read_text() == model[1] != "revoked", "the key has expired"
    return {}
"""


@pytest.fixture
def expiring(tmp_path):
    """A model whose template goes bad when its file `key` changes."""
    (tmp_path / "inference.py").write_text(EXPIRING)
    (tmp_path / "key").write_text("first")
    return tmp_path


def test_when_fresh_workers_fail_alike_the_template_is_replaced(serve, expiring):
    server = serve(expiring)
    assert statuses(server, 1) == [200]
    (expiring / "key").write_text("second")
    assert statuses(server, 9) == [500] * 8 + [200]
    assert server.status()["template"]["stage"] == "model"
    (event,) = wait_for(lambda: server.events("requests_failing"))
    assert "warmup/" in event["hint"]


def test_a_sample_that_fails_on_fresh_workers_fails_ping_until_a_new_template_works(
    serve, expiring
):
    add_sample(expiring, "{}")
    server = serve(expiring)
    (expiring / "key").write_text("second")
    assert statuses(server, 4) == [500] * 4
    server.event("health_changed", state="dead")
    server.event("template_recycled")
    server.wait_state("serving")
    assert statuses(server, 1) == [200]

    (expiring / "key").write_text("revoked")
    assert statuses(server, 4) == [500] * 4
    assert "the key has expired" in server.wait_state("dead")["reason"]
    assert server.ping() == 503


class TestLeaks:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, serve_for_module):
        limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))  # noqa: E731
        return serve_for_module(max_growth_mb=100, popen={"preexec_fn": limit})

    @pytest.mark.parametrize(
        ("leak", "calls", "reason"),
        [
            ("[os.pipe() for _ in range(20)]", 30, "descriptor_growth"),
            ("[start_daemon_thread() for _ in range(50)]", 15, "thread_growth"),
            ("write_temporary_file(size_mb=30)", 6, "temporary_file_growth"),
            ("[write_temporary_file(0) for _ in range(1000)]", 7, "temporary_file_growth"),
            ("leak_in_a_child(size_mb=30)", 6, "host_growth"),
        ],
    )
    def test_it_is_recycled_before_any_request_fails(self, server, leak, calls, reason):
        server.invoke("exit_now")
        pid = server.worker_pid()
        assert statuses(server, calls, "evaluate", expression=leak) == [200] * calls
        assert server.event("worker_recycled", pid=pid)["reason"] == reason

    def test_what_is_made_once_or_is_only_garbage_is_no_leak(self, server):
        server.invoke("exit_now")
        pid = server.worker_pid()
        server.invoke("evaluate", expression="[start_daemon_thread() for _ in range(64)]")
        assert statuses(server, 30, "open_files_in_a_cycle", count=20) == [200] * 30
        assert server.worker_pid() == pid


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
