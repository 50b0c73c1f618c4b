"""A worker that can no longer answer is replaced, and one that soon could not is recycled."""

import resource

import pytest

from tests.harness import PATIENCE_S, wait_for

BREAK = "globals().update(recall=fail)"


def add_sample(model, order):
    (model / "warmup").mkdir()
    (model / "warmup" / "sample.json").write_text(order)


def statuses(server, calls, do="recall", **arguments):
    return [server.invoke(do, **arguments).status for _ in range(calls)]


@pytest.mark.parametrize(("becomes", "status"), [("fail", 500), ("sleep", 504)])
def test_a_worker_whose_state_is_broken_is_replaced(serve, becomes, status):
    deadline_s = 0.5 if status == 504 else PATIENCE_S
    server = serve(overload="queue", on_cancel="keep", deadline_s=deadline_s, deadline_from="start")
    server.invoke("evaluate", expression=f"globals().update(recall={becomes})")
    assert statuses(server, 4) == [status] * 4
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
    assert statuses(server, 8) == [500] * 8
    wait_for(lambda: statuses(server, 1) == [200])
    assert server.status()["template"]["stage"] == "model"
    (event,) = wait_for(lambda: server.events("requests_failing"))
    assert "warmup/" in event["hint"]


@pytest.mark.parametrize("preload", ["auto", "off"])
def test_bad_requests_never_cost_a_model_that_can_no_longer_be_loaded(serve, fragile, preload):
    server = serve(fragile, preload=preload)
    server.worker_pid()
    (fragile / "weights.pt").unlink()
    wait_for(lambda: statuses(server, 1, "fail") != [500] or server.events("start_failed"))
    assert statuses(server, 1, "exit_now" if preload == "auto" else "fail") == [500]
    assert (statuses(server, 1), server.ping()) == ([200], 200)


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
