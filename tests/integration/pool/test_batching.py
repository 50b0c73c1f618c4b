"""Batches: each member keeps its own answer, headers, deadline and error."""

import http.client
import json
import os
import signal
from functools import partial
from itertools import product

import pytest

from tests.harness import wait_for


@pytest.fixture(scope="module")
def server(serve_for_module):
    """No limit of time can stop work here, so only a caller's leaving can."""
    return serve_for_module(
        "batcher",
        overload="queue",
        stall_s=3600,
        deadline_s=3600,
        health_interval_s=3600,
        on_cancel="keep",
    )


@pytest.fixture
def together(server, tmp_path):
    """Makes calls while the worker is held, so that it then takes them as one batch."""

    def send(*orders):
        holder, calls = server.occupy(until=tmp_path / "free"), []
        for order in orders:
            calls.append(order() if callable(order) else server.begin(**order))
            server.wait_queue(len(calls))
        (tmp_path / "free").touch()
        holder.reply()
        return calls

    return send


def wait_for_split(server, size, said):
    """The server is shared, so other tests' batches may have been split too."""
    splits = partial(server.events, "batch_split", batch_size=size)
    wait_for(lambda: any(said in event["message"] for event in splits()), f"a split for {said}")


def test_a_fork_that_returns_from_input_fn_takes_no_requests(server, together, tmp_path):
    order = json.dumps({"do": "identify"})
    calls = together(lambda: server.send(order, "text/forking"), {"value": 1}, {"value": 2})
    assert [call.reply().json.get("double") for call in calls] == [0, 2, 4]


def test_each_line_of_output_is_logged_under_its_own_request(server, together):
    calls = together(*(partial(server.send, name, "text/chatty") for name in "abc"))
    ids = {name: call.reply().request_id for name, call in zip("abc", calls, strict=True)}
    for name, said in product("abc", ("printed", "logged")):
        assert server.event("handler_output", message=f"{said} {name}")["request_id"] == ids[name]


def test_a_result_that_is_not_a_list_is_not_taken_apart(server):
    assert "gave a dict, not a list" in server.invoke("give_a_dict").error["message"]


def test_a_lone_request_is_a_batch_of_one(server):
    assert server.invoke(value=4).json["batch_size"] == 1


def test_batched_answers_equal_unbatched_ones(server, together):
    alone = [server.invoke(value=value).json["double"] for value in range(40)]
    batched = [call.reply().json for call in together(*({"value": value} for value in range(40)))]
    assert [reply["double"] for reply in batched] == alone
    assert [reply["batch_size"] for reply in batched] == [32] * 32 + [8] * 8


def test_each_member_has_its_own_types_and_attributes(server, together):
    attributes = "X-Amzn-SageMaker-Custom-Attributes"
    text, plain = (
        call.reply()
        for call in together(
            lambda: server.send(
                "1.5", "text/plain", headers={"Accept": "text/plain", attributes: "a"}
            ),
            {"value": 7},
        )
    )
    assert (text.body, text.headers["Content-Type"]) == (b"3.0", "text/plain")
    assert (plain.json["double"], plain.json["batch_size"]) == (14, 2)
    assert (text.headers[attributes], plain.headers[attributes]) == ("a", None)


@pytest.mark.parametrize(("do", "status"), [(None, 400), ("refuse", 400), ("fail", 500)])
def test_one_bad_member_does_not_fail_the_others(server, together, do, status):
    bad = {"do": do} if do else lambda: server.send("{", "application/json")
    replies = [call.reply() for call in together({"value": 1}, bad, {"value": 2}, {"value": 3})]
    assert [reply.status for reply in replies] == [200, status, 200, 200]
    assert [reply.json.get("double") for reply in replies] == [2, None, 4, 6]


def test_an_error_in_one_members_input_fn_is_put_down_to_input_fn(server, together):
    bad, _ = together(lambda: server.send("1", "text/broken"), {})
    assert bad.reply().error["message"].startswith("input_fn raised KeyError")


def test_a_half_that_was_answered_survives_the_other_halfs_crash(together):
    first, second = together({"fits": 1}, {"do": "exit_now"})
    assert (first.reply().status, second.reply().status) == (200, 500)


@pytest.mark.parametrize("crash", ["exit_now", "segfault"])
def test_a_member_that_crashes_its_batch_costs_only_itself(together, crash):
    replies = [call.reply() for call in together({"value": 1}, {"do": crash}, {"value": 2})]
    assert [reply.json.get("double") for reply in replies] == [2, None, 4]
    assert replies[1].error["code"] == "worker_died"


def test_a_stream_that_is_not_read_holds_up_no_other_in_its_batch(together):
    unread, other = together(
        {"do": "stream", "chunks": 10**6, "size": 2**20},
        {"do": "stream", "chunks": 2000, "size": 9},
    )
    assert len(other.reply().body) == 2000 * 9
    unread.leave()


def test_a_batch_that_runs_out_of_memory_is_split_and_tried_again(server, together):
    replies = [call.reply().json for call in together(*[{"fits": 2}] * 8)]
    assert [reply["batch_size"] for reply in replies] == [2] * 8
    wait_for_split(server, 8, "out of memory")


def test_a_member_that_runs_out_of_memory_outside_the_prediction_is_tried_again_alone(together):
    bulky, other = (call.reply().json for call in together({"do": "bulky"}, {}))
    assert (bulky["batch_size"], other["batch_size"]) == (1, 2)


def test_a_reply_that_has_begun_is_not_tried_again_but_the_others_are(together):
    begun, other = together({"do": "begin_reply_and_fail"}, {"value": 1})
    with pytest.raises(http.client.IncompleteRead) as broken:
        begun.reply()
    assert (broken.value.partial, other.reply().json["double"]) == (b"begun", 2)


def test_a_second_try_gets_the_body_as_it_was_sent(server, together):
    changed_in_place, _ = together(
        lambda: server.send(b"\x04", "application/octet-stream"), {"do": "fail"}
    )
    assert changed_in_place.reply().json["double"] == (4 + 1) * 2


def test_a_member_that_left_before_the_second_try_is_no_error(server, together, tmp_path):
    slow = {"do": "wait", "started": tmp_path / "in", "until": tmp_path / "go"}
    staying, leaving, bad = together(slow, {}, {"do": "fail"})
    wait_for((tmp_path / "in").exists)
    cancelled = len(server.events("request_cancelled"))
    leaving.leave()
    wait_for(lambda: len(server.events("request_cancelled")) > cancelled)
    (tmp_path / "go").touch()
    first = staying.reply()
    assert (first.status, bad.reply().status) == (200, 500)
    server.event("request", request_id=server.invoke().request_id)
    assert all(each["request_id"] < first.request_id for each in server.events("late_error"))


def test_members_that_leave_or_expire_do_not_interrupt_the_rest(server, together, tmp_path):
    slow = {"do": "wait", "started": tmp_path / "in", "until": tmp_path / "go"}
    staying, leaving, expiring = together(slow, {}, {"deadline_ms": 3000})
    wait_for((tmp_path / "in").exists)
    leaving.leave()
    assert expiring.reply().status == 504
    (tmp_path / "go").touch()
    assert staying.reply().json["batch_size"] == 3


def test_a_batch_that_everyone_has_left_is_interrupted(server, together, tmp_path):
    calls = together({"do": "sleep", "started": tmp_path / "in"}, {})
    wait_for((tmp_path / "in").exists)
    for call in calls:
        call.leave()
    assert server.invoke().status == 200


def test_streams_in_one_batch_take_turns_and_end_on_their_own(together, tmp_path):
    endless = {"do": "stream", "chunks": 10**9, "closed": tmp_path / "closed"}
    long, short, whole = together(endless, {"do": "stream", "chunks": 2}, {"value": 1})
    assert list(map(json.loads, short.reply().body.splitlines())) == [{"index": 0}, {"index": 1}]
    assert whole.reply().json["double"] == 2
    long.leave()
    wait_for((tmp_path / "closed").exists)


@pytest.mark.parametrize(
    "within", ["torch.no_grad()", "torch.inference_mode()", "torch.autocast('cpu')"]
)
def test_streams_in_one_batch_keep_their_own_torch_modes(server, together, within):
    orders = [
        {"do": "stream_modes", "within": within, "chunks": 1},
        {"do": "stream_modes", "within": within, "chunks": 3},
        {"do": "stream_modes", "within": "contextlib.nullcontext()", "chunks": 3},
    ]
    alone = [server.invoke(**order).body for order in orders]
    assert alone[1] != alone[2]
    assert [call.reply().body for call in together(*orders)] == alone
    assert server.invoke(**orders[2]).body == alone[2]


@pytest.mark.parametrize("others", [0, 1])
def test_a_stream_is_not_closed_inside_a_shield(together, tmp_path, others):
    shielded, *endless = together(
        {"do": "shielded_flood_stream", "finished": tmp_path / "finished"},
        *[{"do": "stream", "chunks": 10**9}] * others,
    )
    response = shielded.connection.getresponse()
    response.close()
    shielded.leave()
    try:
        wait_for((tmp_path / "finished").exists)
    finally:
        for call in endless:
            call.leave()


def test_a_script_that_did_not_ask_for_batches_never_gets_one(serve, tmp_path):
    server = serve(max_batch_size=8)
    holder = server.occupy(until=tmp_path / "go")
    calls = [server.begin("evaluate", expression="len(context.request_ids)") for _ in range(3)]
    server.wait_queue(3)
    (tmp_path / "go").touch()
    assert holder.reply().status == 200
    assert [call.reply().json["value"] for call in calls] == [1, 1, 1]


def test_a_whole_batch_leaving_at_once_costs_no_worker(server, together, tmp_path):
    pid = server.worker_pid()
    calls = together({"do": "spin", "started": tmp_path / "in"}, *[{}] * 31)
    wait_for((tmp_path / "in").exists)
    for call in calls:
        call.leave()
    assert server.worker_pid() == pid


def test_members_expiring_together_do_not_disturb_the_one_that_is_left(server, together, tmp_path):
    slow = {"do": "spin", "started": tmp_path / "in", "until": tmp_path / "go"}
    staying, *expiring = together(slow, *[{"deadline_ms": 4000}] * 31)
    pid = server.workers()[0]["pid"]
    wait_for((tmp_path / "in").exists)
    os.kill(pid, signal.SIGSTOP)  # So that every signal that is sent has to queue.
    assert {call.reply().status for call in expiring} == {504}
    os.kill(pid, signal.SIGCONT)
    (tmp_path / "go").touch()
    assert staying.reply().json["pid"] == pid
