"""One JSON object a line, whatever a handler prints and whether or not anyone reads it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker._logs import as_json, as_text
from stoker.ipc._wire import LogRecord
from stoker.ipc.parent._output import OutputParser
from stoker.tools.log_analysis._events import parse_line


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


def test_a_callers_text_in_a_text_log_is_not_read_back_as_an_event():
    forged = json.dumps(EVENT | {"level": "error", "event": "worker_died"})
    lines = as_text(EVENT | {"message": f"prompt:\n{forged}"}).decode().splitlines()
    assert [parse_line(line, "")["event"] for line in lines] == ["text"] * 3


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


EVENT = {"time": "2000-01-01T00:00:00.000Z", "level": "info", "event": "e"}
ANY_TEXT = st.text(st.characters(exclude_categories=()))


@given(st.dictionaries(st.sampled_from(["a", "b", "message"]), ANY_TEXT), st.integers(1, 30_000))
def test_any_event_is_one_short_line_of_json(fields, repeats):
    line = as_json(EVENT | {name: (text * repeats)[:100_000] for name, text in fields.items()})
    assert len(line) < 16 * 1024
    assert line.count(b"\n") == 1
    assert json.loads(line).keys() == (EVENT | fields).keys()


def test_text_format_cannot_steer_a_terminal():
    text = as_text(EVENT | {"message": "a\x1b[2Jb\r", "stack": "one\ntwo\x07"})
    assert text == b"00:00:00.000  info     e  a\\x1b[2Jb\\r\n    one\n    two\\x07\n"


@given(st.integers(1, 200))
def test_output_is_parsed_alike_however_it_is_cut(size):
    traceback = 'Traceback (most recent call last):\n  File "a", line 1\nKeyError: 1'
    data = f'one\r\n\r1%\r2%\n{traceback}\nhalf\x1emark["LogRecord","info","l","m"]\n\x1ebad\nend'
    parser, output = OutputParser(b"\x1emark"), []
    for start in range(0, len(data), size):
        output += parser.feed(data[start : start + size].encode())
    output += parser.flush()
    assert output == ["one", "2%", traceback, "half", LogRecord("info", "l", "m"), "\x1ebad", "end"]
