"""What must stay quick, or level, while one long-lived worker is kept busy."""

import time

import psutil
import pytest

from tests.harness import wait_for

MB = 2**20
PING_LIMIT_S = 2  # SageMaker's.


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("temporary")


@pytest.fixture(scope="module")
def server(serve_for_module, temporary):
    return serve_for_module(max_queue=20, overload="queue", environ={"TMPDIR": str(temporary)})


def test_large_and_abandoned_uploads_leave_nothing_in_any_process_or_on_disk(server, temporary):
    body, worker = bytes(5 * MB), server.worker_pid()
    processes = [psutil.Process(pid) for pid in (server.process.pid, *server.descendants())]

    def memory_mb_after(calls):
        server.upload_and_abandon_some(body, calls)
        return [process.memory_info().rss / MB for process in processes]

    def handles():
        return sum(process.num_fds() for process in processes) + len(list(temporary.rglob("*")))

    before_mb, handles_before = memory_mb_after(20), handles()
    after_mb = memory_mb_after(100)
    assert server.worker_pid() == worker
    assert all(after < before + 40 for before, after in zip(before_mb, after_mb, strict=True))
    wait_for(lambda: handles() <= handles_before, "descriptors and temporary files to go")


def test_ping_is_within_the_hosts_limit_while_the_gil_is_held_and_the_queue_is_full(server):
    calls = [server.occupy("hold_gil"), *(server.send(bytes(MB)) for _ in range(20))]
    server.wait_queue(20)
    for _ in range(20):
        sent_at = time.monotonic()
        assert server.ping() == 200
        assert time.monotonic() - sent_at < PING_LIMIT_S
    for call in calls:
        call.leave()
