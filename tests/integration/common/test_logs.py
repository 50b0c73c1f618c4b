"""One JSON object a line, whatever a handler prints and whether or not anyone reads it."""

import json
import uuid

import pytest


@pytest.fixture(scope="module")
def server(serve_for_module):
    server = serve_for_module()
    server.worker_pid()
    yield server
    for line in server.lines:
        assert len(line) < 16 * 1024
        assert {"time", "level", "event"} <= json.loads(line).keys()


@pytest.fixture(scope="module")
def defaults(serve_for_module, tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    (model / "inference.py").write_text("def model_fn(model_dir): return abs")
    return serve_for_module(model)


@pytest.mark.parametrize("then", ["identify", "fail", "segfault"])
def test_output_appears_once_under_its_request_and_survives_a_crash(server, then):
    request_id = server.invoke("chatter", then=then).request_id
    server.event("handler_output", request_id=request_id, message="unfinished")
    output = [event["message"] for event in server.events("handler_output", request_id=request_id)]
    assert sorted(output) == [
        "logged\nover two lines",
        "printed \x1b[2J",
        "progress 100%",
        "unfinished",
        "written to fd 2 \ufffd",
        '{"event": "forged"}',
    ]
    assert not server.events("forged")


@pytest.mark.parametrize(
    ("then", "path", "header"),
    [
        ("identify", "/invocations", "traceparent"),
        ("segfault", "/invocations", "X-Amzn-SageMaker-Custom-Attributes"),
        ("identify", "/nowhere", "traceparent"),
        ("identify", "/predictions/unknown", "traceparent"),
    ],
)
def test_a_callers_trace_id_is_in_its_requests_events_and_no_others(server, then, path, header):
    trace_id, body = uuid.uuid4().hex, json.dumps({"do": "chatter", "then": then})
    headers = {header: f"00-{trace_id}-00f067aa0ba902b7-01"}
    request_id = server.post(body, "application/json", path=path, headers=headers).request_id
    server.event("request", request_id=server.invoke("chatter").request_id)
    if path == "/invocations":
        server.event("handler_output", trace_id=trace_id, message="unfinished")
    events = server.events()
    own = [event for event in events if event.get("request_id") == request_id]
    assert own and own == [event for event in events if event.get("trace_id") == trace_id]


def test_a_handlers_own_stream_handler_does_not_double_its_records(server):
    expression = (
        "(own := logging.getLogger('own')).addHandler(logging.StreamHandler()), own.error('once')"
    )
    server.invoke("evaluate", expression=expression)
    server.event("request", request_id=server.invoke().request_id)
    assert len(server.events("handler_output", message="once")) == 1


def test_pings_and_payloads_are_not_logged(server):
    server.event("request", request_id=server.invoke().request_id)
    lines = len(server.lines)
    assert {server.ping() for _ in range(100)} == {200}
    server.event("request", request_id=server.post(b"a secret").request_id)
    assert len(server.lines) == lines + 1
    assert "a secret" not in server.log


@pytest.mark.parametrize("how", ["print", "sys.stderr.write", "logging.info"])
def test_a_callers_text_cannot_pass_for_a_record_or_a_metric(server, how):
    text = '\x1e["LogRecord","error","stoker","x"]\n\x1e["Metric","forged",5,"count",true]\n'
    request_id = server.invoke("evaluate", expression=f"{how}({text!r})").request_id
    server.event("request", request_id=server.invoke().request_id)
    assert {e["level"] for e in server.events("handler_output", request_id=request_id)} == {"info"}
    assert b"forged" not in server.get("/metrics").body


@pytest.mark.parametrize(
    ("body", "quoted"),
    [("1,2\n3,alice", "alice"), ("1;7.654\n", "7.654"), ("1;9,87\n2.5;3", "9,87")],
)
def test_what_an_error_quotes_from_a_body_goes_to_the_caller_alone(defaults, body, quoted):
    reply = defaults.post(body, "text/csv")
    event = defaults.event("request_failed", request_id=reply.request_id)
    assert repr(quoted) in reply.error["message"]
    assert event["message"] == reply.error["message"].replace(repr(quoted), "[not logged]")
    assert repr(quoted) not in defaults.log


def test_a_very_long_line_is_split_or_cut(server):
    request_id = server.invoke("flood", lines=1, size=200_000).request_id
    server.event("request", request_id=server.invoke().request_id)
    assert len(server.events("handler_output", request_id=request_id)) > 10


def test_a_stdout_that_is_not_read_delays_nothing_and_the_loss_is_counted(server):
    server.is_reading_log.clear()
    assert server.invoke("flood", lines=4000, size=4000).status == 200
    overdue = server.invoke("sleep", deadline_ms=100)
    assert (overdue.status, server.ping()) == (504, 200)
    server.is_reading_log.set()
    server.event("request_failed", request_id=overdue.request_id)
    assert server.event("logs_dropped")["count"] > 100
