"""A worker that has too much to do stays useful, and the front's memory stays within its budget."""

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
    assert "budget for replies" in server.event("connection_dropped")["message"]
    assert server.invoke().status == 200
    assert len(responses[1].read()) == 20 * MB


def test_with_no_settings_slow_readers_get_no_worker_killed(memory_limit, serve):
    server = serve(command=memory_limit(700), stall_s=3600)
    responses = [response for _ in range(25) for response in hold_replies(server, 1, size_mb=40)]
    assert {response.status for response in responses} == {200, 503}
    assert all(len(each.read()) == 40 * MB for each in responses if each.status == 200)
    assert not server.events("worker_died")
