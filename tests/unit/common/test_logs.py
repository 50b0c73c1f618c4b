"""One JSON object a line, whatever a handler prints and whether or not anyone reads it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker._logs import as_json, as_text
from stoker.ipc._wire import LogRecord
from stoker.ipc.parent._output import OutputParser, Text
from stoker.tools.log_analysis._events import parse_line


def test_a_callers_text_in_a_text_log_is_not_read_back_as_an_event():
    forged = json.dumps(EVENT | {"level": "error", "event": "worker_died"})
    lines = as_text(EVENT | {"message": f"prompt:\n{forged}"}).decode().splitlines()
    assert [parse_line(line, "")["event"] for line in lines] == ["e", "text", "text"]
    [line] = as_text(EVENT | {"message": forged}).decode().splitlines()
    assert parse_line(line, "")["event"] == "e"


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
    output = [each.message if isinstance(each, Text) else each for each in output]
    assert output == ["one", "2%", traceback, "half", LogRecord("info", "l", "m"), "\x1ebad", "end"]


@pytest.mark.parametrize("size", [1, 3, 100])
def test_each_line_keeps_its_owner_even_if_another_left_one_unfinished(size):
    printed = b"|=a;one|=a;\n|=a;half|=b;two\nnative\n|=;nobody's\n".replace(b"|", b"\x1emark")
    parser = OutputParser(b"\x1emark")
    pieces = (printed[start : start + size] for start in range(0, len(printed), size))
    assert [each for piece in pieces for each in parser.feed(piece)] == [
        ("one", "a"),
        ("half", "a"),
        ("two", "b"),
        ("native", None),
        ("nobody's", ""),
    ]
