"""A worker that has too much to do stays useful, and the front's memory stays within its budget."""

from concurrent.futures import ThreadPoolExecutor

from tests.harness import wait_for

MB = 2**20


def hold_replies(server, count, size_mb=20):
    """Callers that have their reply's head, and read no more of it."""
    calls = (server.begin("give_bytes", size_mb=size_mb) for _ in range(count))
    return [call.connection.getresponse() for call in calls]


def test_unread_replies_get_new_requests_refused_until_they_are_read(serve):
    server = serve(max_queue_mb=50, stall_s=3600)
    responses = hold_replies(server, 3)
    refused = server.invoke()
    assert (refused.status, refused.error["code"]) == (503, "overloaded")
    assert "waiting for callers to read" in refused.error["message"]
    assert [len(response.read()) for response in responses] == [20 * MB] * 3
    wait_for(lambda: server.invoke().status == 200)


def test_queued_requests_wait_for_room_and_an_overdue_reader_is_dropped_for_them(serve):
    server = serve(max_queue_mb=30, stall_s=3600, deadline_s=3, overload="queue")
    responses = hold_replies(server, 2)
    waiting = server.begin(deadline_ms=100)
    assert "before a worker was free" in waiting.reply().error["message"]
    assert "had not read its reply" in server.event("connection_dropped")["message"]
    assert server.invoke().status == 200
    assert len(responses[1].read()) == 20 * MB


def test_with_no_settings_slow_readers_get_no_worker_killed(memory_limit, serve):
    server = serve(command=memory_limit(700), stall_s=3600)
    responses = [response for _ in range(25) for response in hold_replies(server, 1, size_mb=40)]
    assert {response.status for response in responses} == {200, 503}
    assert all(len(each.read()) == 40 * MB for each in responses if each.status == 200)
    assert not server.events("worker_died")


def test_a_crash_with_requests_sent_ahead_fails_only_the_guilty_and_runs_none_twice(
    serve, tmp_path
):
    server = serve()
    note = f"print(context.request_id, file=open({str(tmp_path / 'ran')!r}, 'a'))"

    def call(number):
        crash = " or os._exit(1)" * (number % 100 == 99)
        return server.invoke("evaluate", expression=note + crash)

    with ThreadPoolExecutor(12) as callers:
        replies = list(callers.map(call, range(500)))
    assert [number for number, each in enumerate(replies) if each.status != 200] == [
        *range(99, 500, 100)
    ]
    assert sorted((tmp_path / "ran").read_text().split()) == sorted(
        each.request_id for each in replies
    )


def test_no_quick_request_waits_for_a_slow_one_while_another_worker_could_run_it(serve, tmp_path):
    server = serve(workers=2)
    with ThreadPoolExecutor(12) as callers:
        quick = [callers.submit(server.invoke) for _ in range(600)]
        wait_for(quick[100].done)
        slow = server.begin("wait", until=tmp_path / "go")
        assert {each.result().status for each in quick} == {200}
    (tmp_path / "go").touch()
    assert slow.reply().status == 200


def test_another_servers_timeout_limits_the_run_and_not_the_wait(serve):
    server = serve(environ={"TS_DEFAULT_RESPONSE_TIMEOUT": "2"})
    calls = [server.begin("sleep", seconds=0.1) for _ in range(26)]
    assert [call.reply().status for call in calls] == [200] * 26
    assert "while the handler was running" in server.invoke("sleep").error["message"]
