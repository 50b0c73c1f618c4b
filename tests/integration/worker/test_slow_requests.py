"""A request that is far slower than usual says where it was, and the summary names that line."""

import json
import re
import subprocess

import pytest

from tests.harness import HANDLERS, STOKER

KINDS = {
    "plain": {},
    "threads": {"max_concurrency": 4},
    "async": {},
    "batch": {"max_batch_size": 4},
    "async batch": {"max_batch_size": 4},
}


def line_of(comment):
    lines = (HANDLERS / "stalling.py").read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))
    return f"code/inference.py:{number} in "


def logged(server, reply):
    assert reply.status == 200, reply.body
    return server.event("request", request_id=reply.request_id)


def settle(server, **order):
    """Make this the usual request."""
    for _ in range(9):
        assert server.invoke(**order).status == 200


@pytest.fixture(scope="module")
def server_of(serve_for_module):
    servers = {}

    def server_of(kind):
        if kind not in servers:
            servers[kind] = serve_for_module("stalling", environ={"STALLING": kind}, **KINDS[kind])
        settle(servers[kind])
        return servers[kind]

    return server_of


def test_stalls_beside_an_innocent_leak_are_traced_to_their_line(server_of, tmp_path):
    server = server_of("plain")
    replies = [
        server.invoke(work_s=0.011, leak_kb=256, sleep_s=1 if number % 50 == 49 else 0)
        for number in range(150)
    ]
    events = [logged(server, reply) for reply in replies]
    # A request that a busy machine held up is a stall too, and the summary would rightly say so.
    held_up = [each for n, each in enumerate(events) if n % 50 != 49 and each["total_ms"] >= 100]
    kept = [each for each in events if each not in held_up]
    assert len(kept) > 100
    (tmp_path / "log").write_text("".join(f"{json.dumps(each)}\n" for each in kept))

    told = subprocess.check_output([*STOKER, "logs", tmp_path / "log", "--summary"], text=True)

    ids = re.search(rf"their time:\n  2 at {line_of('sleeps')}work, up to .* ms: (.*)", told)[1]
    assert set(ids.split(", ")) < {reply.request_id for reply in replies[49::50]}
    assert f"- 3 requests were slow at {line_of('sleeps')}work." in told
    assert re.search("(?s)were slow at .*leaks memory.* That is not what made the slowest", told)


@pytest.mark.parametrize("kind", KINDS)
def test_native_code_is_located_and_not_disturbed(server_of, kind):
    server = server_of(kind)
    for name, comment in (("native_us", "native"), ("with_gil_us", "keeps the GIL")):
        reply = server.invoke(**{name: 600_000})
        event = logged(server, reply)
        assert reply.json["results"] == [0, 0]
        assert event["where"] == f"{line_of(comment)}work"
        assert 0 < event["where_ms"] <= event["total_ms"]
        assert "predict" in event["stack"]


@pytest.mark.parametrize("kind", ["async", "async batch"])
def test_a_task_is_located_at_its_await(server_of, kind):
    server = server_of(kind)
    assert logged(server, server.invoke(await_s=0.6))["where"].startswith(line_of("awaits"))


@pytest.mark.parametrize(("kind", "name", "comment"), [
    ("async", "pauses_s", "awaits a word"), ("threads", "pauses_s", "pauses"),
])  # fmt: skip
def test_requests_side_by_side_each_get_their_own_line(server_of, kind, name, comment):
    server = server_of(kind)
    other, its_comment = ("await_s", "awaits") if kind == "async" else ("sleep_s", "sleeps")
    calls = server.begin(**{name: [0.7]}), server.begin(**{other: 0.7})
    for call, expected in zip(calls, (comment, its_comment), strict=True):
        assert logged(server, call.reply())["where"].startswith(line_of(expected))


def test_a_thread_that_waited_for_the_gil_is_not_blamed_for_that_time(server_of):
    server = server_of("threads")
    bystander = server.begin(sleep_s=0.3)
    assert server.invoke(with_gil_us=1_500_000).status == 200
    assert logged(server, bystander.reply()).get("where_ms", 0) < 1400


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_stream_is_slow_only_if_it_stalls(server_of, kind):
    server = server_of(kind)
    long = logged(server, server.invoke(pauses_s=[0, *[0.002] * 200]))
    assert long["longest_wait_ms"] <= long["total_ms"] - 390
    assert "where" not in long or long["longest_wait_ms"] >= 50  # A busy machine may stall it.
    stalled = logged(server, server.invoke(pauses_s=[0, 0, 0.6, 0]))
    assert stalled["where"].startswith(line_of("pauses" if kind == "plain" else "awaits a word"))
    assert stalled["longest_wait_ms"] >= 600


def test_a_stall_that_comes_before_long_usual_work_is_found(serve):
    server = serve("stalling")
    settle(server, work_s=0.15)
    usual = logged(server, server.invoke(work_s=0.15))
    assert "where" not in usual or usual["total_ms"] >= 450
    stalled = logged(server, server.invoke(sleep_s=1.2, work_s=0.15))
    assert stalled["where"].startswith(line_of("sleeps"))


def test_a_run_of_stalls_does_not_soon_become_the_usual(server_of):
    for _ in range(4):
        server = server_of("plain")
    replies = [server.invoke(sleep_s=0.25) for _ in range(12)]
    assert any("where" in logged(server, reply) for reply in replies[9:])


def test_a_handler_that_counts_its_threads_sees_only_its_own(server_of):
    assert server_of("plain").invoke().json["threads"] == 1
