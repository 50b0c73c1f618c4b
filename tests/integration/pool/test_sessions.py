"""Sessions, through real workers that are recycled, interrupted and killed."""

import json
import os
import re
import stat
import subprocess

import boto3
import pytest

from tests.harness import STOKER, wait_for
from tests.local_handler import torchserve_files, write_files

SESSION, NEW = "X-Amzn-SageMaker-Session-Id", "X-Amzn-SageMaker-New-Session-Id"


class Session:
    def __init__(self, server, **order):
        self.server, self.id = server, "NEW_SESSION"
        self.opening = self.call("open", **order)
        assert self.opening.status == 200, self.opening.body
        self.id = self.opening.headers[NEW].partition(";")[0]

    def send(self, do="add", **order):
        body = json.dumps({"do": do, **order}, default=str)
        return self.server.send(body, "application/json", headers={SESSION: self.id})

    def call(self, do="add", **order):
        return self.send(do, **order).reply()

    def occupy(self, folder, **order):
        call = self.send(started=folder / "started", until=folder / "gate", **order)
        wait_for((folder / "started").exists)
        return call


def counts(server):
    return server.status()["sessions"]


def kill_workers(server):
    def idle_pids():
        """From one look, since a worker that is near max_requests may be replaced at any time."""
        workers = server.workers()
        return all(each["state"] == "idle" for each in workers) and {w["pid"] for w in workers}

    pids = wait_for(idle_pids, "idle workers")
    for pid in pids:
        os.kill(pid, 9)
    wait_for(lambda: pids.isdisjoint(worker["pid"] for worker in server.workers()))
    wait_for(lambda: [worker["state"] for worker in server.workers()] == ["idle"] * len(pids))


def await_saves(server):
    wait_for(lambda: (now := counts(server))["on_disk"] == now["open"], "the sessions' files")


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("tmp")


@pytest.fixture(scope="module")
def shared_server(serve_for_module, temporary):
    settings = {"workers": 2, "max_requests": 7, "max_sessions": 4, "max_sessions_mb": 25}
    return serve_for_module("totals", environ={"TMPDIR": str(temporary)}, **settings)


@pytest.fixture
def server(shared_server, monkeypatch):
    """Closes each test's sessions."""
    opened, open_one = [], Session.__init__

    def opening(self, *arguments, **order):
        open_one(self, *arguments, **order)
        opened.append(self)

    monkeypatch.setattr(Session, "__init__", opening)
    yield shared_server.wait_ready()
    for session in opened:
        session.call("close")


def test_a_session_outlives_its_workers_and_its_calls_keep_their_order(server):
    first, second = Session(server), Session(server)
    assert re.fullmatch(
        r"[a-z0-9-]{42}; Expires=\d{4}-\d\d-\d\dT[\d:]{8}Z", first.opening.headers[NEW]
    )
    calls = [(first.send(add=1), second.send(add=2)) for _ in range(30)]
    answers = [(one.reply().json, other.reply().json) for one, other in calls]
    assert sorted(one["total"] for one, _ in answers) == list(range(1, 31))
    assert sorted(other["total"] for _, other in answers) == list(range(2, 62, 2))
    assert len({one["pid"] for one, _ in answers}) > 3


def test_the_model_is_not_copied_and_views_stay_views(server):
    session = Session(server, predictor=True)
    await_saves(server)
    assert counts(server)["disk_mb"] < 1
    kill_workers(server)
    answer = session.call().json
    assert (answer["view"], answer["is_shared"]) == ([2, 2], True)
    assert (answer["tail"], answer["head"]) == ([2, 2], 0.5)


def test_a_session_that_a_thread_still_changes_is_not_saved_until_it_has_ended(server, tmp_path):
    kill_workers(server)  # So that none is about to be recycled.
    session = Session(server, later=tmp_path / "gate")
    Session(server)
    wait_for(lambda: counts(server)["on_disk"])
    (tmp_path / "gate").touch()
    await_saves(server)
    kill_workers(server)
    assert session.call().json["total"] == 100


def test_files_are_private_and_go_with_their_session(server, temporary):
    def files():
        return list(temporary.glob("stoker-*/tmp/sessions/*/*"))

    session = Session(server)
    await_saves(server)
    (file,) = wait_for(lambda: len(found := files()) == 1 and found)
    assert session.id not in str(file)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    assert session.call("close").headers["X-Amzn-SageMaker-Closed-Session-Id"] == session.id
    wait_for(lambda: not files())
    reply = session.call()
    assert (reply.status, reply.error["code"]) == (400, "session_not_found")


def test_a_file_that_has_been_removed_is_a_loss_and_not_an_empty_session(server, temporary):
    session = Session(server)
    await_saves(server)
    kill_workers(server)
    for file in temporary.glob("stoker-*/tmp/sessions/*/*"):
        file.unlink(missing_ok=True)
    assert [session.call().status for _ in range(2)] == [410, 410]
    assert counts(server)["open"] == 0


def test_bad_input_loses_nothing_and_a_failed_opening_opens_nothing(server):
    session = Session(server, add=3)
    assert session.call(fail=True).status == 400
    assert session.call().json["total"] == 3
    assert NEW not in (reply := server.invoke("open", fail=True)).headers and reply.status == 400
    assert counts(server)["open"] == 1


@pytest.mark.parametrize("fault", ["crash", "leave"])
def test_an_unanswered_call_loses_its_own_session_and_no_other(server, tmp_path, fault):
    sessions = [Session(server, add=1) for _ in range(4)]
    await_saves(server)
    lost = counts(server)["lost"]
    call = sessions[0].occupy(tmp_path, do=fault)
    behind = sessions[0].send(add=1)
    server.wait_queue(1)
    call.leave() if fault == "leave" else (tmp_path / "gate").touch()
    for reply in behind.reply(), sessions[0].call():
        assert (reply.status, reply.error["code"]) == (410, "session_lost")
        assert "began and was not answered" in reply.error["message"]
    call.leave()
    assert [each.call().json["total"] for each in sessions[1:]] == [1, 1, 1]
    assert counts(server)["lost"] == lost + 1
    assert f"stoker_lost_sessions_total {lost + 1}" in server.get("/metrics").body.decode()


def test_a_batch_that_fails_never_applies_a_sessions_call_twice(serve, tmp_path):
    script = """
        def model_fn(model_dir):
            return None

        def input_fn(body, content_type, context):
            session = context.open_session() if body == b"open" else context.session
            if session is not None:
                session["calls"] = session.get("calls", 0) + 1
            return session["calls"] if session else int(body)

        def batch_predict_fn(items, model):
            return [1 / item for item in items]
    """
    model = write_files(tmp_path, {"code/inference.py": script})
    server = serve(model, max_batch_size=2, max_batch_delay_ms=20_000)
    opening, _ = server.send(b"open"), server.post(b"1")
    headers = {SESSION: opening.reply().headers[NEW]}
    own, bad = server.send(b"", headers=headers), server.post(b"0")
    assert "ZeroDivisionError" in bad.error["message"]
    error = own.reply().error
    assert error["code"] == "session_lost" and "Zero" not in error["message"]
    assert server.post(b"", headers=headers).status == 410


def test_a_member_that_cannot_be_written_is_named(server):
    session = Session(server, lock=True)
    assert (
        "context.session['lock'] cannot be written" in server.event("session_not_saved")["message"]
    )
    error = wait_for(lambda: session.call().json.get("error"))
    assert error["code"] == "session_lost" and "context.session['lock']" in error["message"]


def test_a_full_table_or_disk_refuses_a_new_session_and_keeps_the_others(server):
    sessions = [Session(server) for _ in range(4)]
    reply = server.invoke("open")
    assert (reply.status, reply.error["code"]) == (503, "too_many_sessions")
    assert {server.invoke("open").status for _ in range(12)} == {503}
    assert not server.events("worker_recycled", reason="keeps_failing")
    assert "max_sessions." in reply.error["message"]
    assert [each.call("close").status for each in sessions] == [200] * 4

    sessions = [Session(server, mb=10) for _ in range(2)]
    await_saves(server)
    assert "max_sessions_mb" in server.invoke("open").error["message"]
    assert sessions[0].call("close").status == 200
    assert Session(server, mb=10).call().status == 200


@pytest.mark.parametrize(
    ("session_id", "status"), [("nonsense", 400), ("a" * 300, 400), (f"s00000000-{'0' * 32}", 410)]
)
def test_an_id_that_is_not_this_models(server, session_id, status):
    assert (
        server.post('{"do": "add"}', "application/json", headers={SESSION: session_id}).status
        == status
    )


def test_boto3(server):
    def invoke(session_id, **order):
        options = {"ContentType": "application/json", "Body": json.dumps(order)}
        return client.invoke_endpoint(EndpointName="any", SessionId=session_id, **options)

    client = boto3.client("sagemaker-runtime", endpoint_url=server.url)
    session_id = invoke("NEW_SESSION", do="open", add=2)["NewSessionId"].partition(";")[0]
    assert json.load(invoke(session_id, do="add", add=3)["Body"])["total"] == 5
    assert invoke(session_id, do="close")["ClosedSessionId"] == session_id


def test_stoker_invoke(server):
    def invoke(session_id, **order):
        command = [*STOKER, "invoke", "-", f"--url={server.url}", f"--session-id={session_id}"]
        return subprocess.run(command, input=json.dumps(order), capture_output=True, text=True)

    session_id = invoke("NEW_SESSION", do="open", add=2).stderr.split()[-1]
    closing = invoke(session_id, do="close")
    assert (json.loads(closing.stdout)["total"], closing.stderr) == (2, "Closed the session.\n")


def test_sessions_that_exceed_the_containers_memory_are_all_answered(memory_limit, serve):
    server = serve("totals", command=memory_limit(900))
    sessions = [Session(server, mb=32, add=n) for n in range(32)]
    assert [each.call().json["total"] for each in sessions] == list(range(32))
    assert 0 < counts(server)["in_memory"] < 32
    assert not server.events("worker_recycled") + server.events("worker_died")


SEQUENCES = """
    totals = {}

    def handle(data, context):
        if data is None:
            return None
        sequence_id, number = context.get_sequence_id(0), int(data[0]["body"])
        context.set_response_header(0, context.header_key_sequence_id, sequence_id)
        if number < 0:
            context.set_response_header(0, context.header_key_sequence_end, sequence_id)
        totals[sequence_id] = totals.get(sequence_id, 0) + number
        return [str(totals[sequence_id])]
"""


def test_torchserves_sequences_keep_to_one_worker_and_are_lost_with_it(serve, tmp_path):
    def call(number, sequence_id=None, **headers):
        headers |= {"ts_request_sequence_id": sequence_id} if sequence_id else {}
        return server.post(str(number), path="/predictions/demo", headers=headers)

    config = "sequenceBatching: true\nminWorkers: 2\nmaxNumSequence: 2"
    server = serve(write_files(tmp_path, torchserve_files(SEQUENCES, config)))
    invented = call(1).headers["ts_request_sequence_id"]
    assert [call(2, each).body for each in (invented, "mine") * 2] == [b"3", b"2", b"5", b"4"]
    assert call(1, "third").error["code"] == "too_many_sessions"
    assert call(-1, invented).body == b"4"
    assert call(1, invented).error["code"] == "session_not_found"

    kill_workers(server)
    server.event("sessions_lost")
    assert "did not keep it in context.session" in call(1, "mine").error["message"]
    assert call(7, "mine", ts_request_sequence_start="true").body == b"7"


def test_tritons_sequences(serve, tmp_path):
    def call(number, sequence_id=7, padding=0, **flags):
        inputs = [{"name": "x", "datatype": "INT64", "shape": [1], "data": [number]}]
        body = json.dumps({"inputs": inputs, "parameters": {"sequence_id": sequence_id, **flags}})
        reply = server.post(" " * padding + body, "application/json", path="/v2/models/model/infer")
        return reply.json["outputs"][0]["data"][0] if reply.status == 200 else reply.json["code"]

    script = """
        def model_fn(model_dir):
            return None

        def predict_fn(data, model, context):
            number = data["x"] if isinstance(data, dict) else data
            context.session["total"] = context.session.get("total", 0) + number
            return context.session["total"]
    """
    server = serve(write_files(tmp_path, {"code/inference.py": script}), max_requests=2)
    assert call(1) == "session_not_found"
    assert [call(1, sequence_start=True), call(5, "other", sequence_start=True)] == [1, 5]
    assert [call(2), call(3, padding=2**21), call(1, "other")] == [3, 6, 6]
    assert [call(10, sequence_start=True), call(1, sequence_end=True)] == [10, 11]
    assert [call(1), call(1, 0, sequence_start=True), call(1, [1])] == [
        "session_not_found",
        "bad_input",
        "bad_input",
    ]
