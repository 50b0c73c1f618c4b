"""Whatever a child prints, and however the pipe cuts it, each event is one line of JSON."""

import json

import msgspec

from stoker._logs import as_json, as_text
from stoker.ipc import _wire as wire
from stoker.ipc.parent._output import OutputParser

_MARK = b"\x1emark"


def _record(message):
    return _MARK + msgspec.json.encode(message) + b"\n"


# The first byte is the size of a read, and the second how often the rest is repeated.
SEEDS = [
    b"\x05\x00plain\nTraceback (most recent call last):\n  File x\nError: y\nunfinished",
    b"\x03\x00\r10%\r20%\r\n\xff\x1b[2J\n",
    b"\x07\x00before" + _record(wire.LogRecord("info", "model", "two\nlines")),
    b"\xff\x40" + _record(wire.Metric("rows", 1.5, "Count", True)),
    b"\x02\x00" + _MARK + b"=a;one" + _MARK + b"=b;two" + _MARK + b"=b;\n",
    b"\xff\xff" + b"\x01" * 100,
]


def check(data):
    if len(data) < 2:
        return
    printed = data[2:] * (1 + data[1] // 4)
    read_bytes = (1 + data[0]) * (1 + data[1] // 8)
    parser, outputs = OutputParser(_MARK), []
    for start in range(0, len(printed), read_bytes):
        outputs += parser.feed(printed[start : start + read_bytes])
    outputs += parser.flush()
    assert not list(parser.flush())
    for output in outputs[:20]:
        if not isinstance(output, wire.Metric):
            text = output.message
            event = {"time": "", "level": "info", "event": "handler_output", "message": text}
            line = as_json(event)
            assert len(line) <= 16_384 and line.count(b"\n") == 1
            assert json.loads(line)["event"] == "handler_output"
            assert b"\x1b" not in as_text(event)
