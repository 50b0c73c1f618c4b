"""Which trace a request belongs to."""

import os

import pytest

from stoker import _logs
from stoker.common import LogEvent
from stoker.front.routes._trace_id import trace_id_in

ID, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
W3C = f"00-{ID}-{PARENT}-01"
X_RAY = "1-67891233-abcdef012345678912345678"
ATTRIBUTES = "X-AMZN-SAGEMAKER-CUSTOM-ATTRIBUTES"


@pytest.mark.parametrize(
    ("headers", "trace_id"),
    [
        ({"TRACEPARENT": W3C}, ID),
        ({"TRACEPARENT": f"cc-{ID}-{PARENT}-00-more"}, ID),
        ({"TRACEPARENT": f"{W3C}-more"}, None),
        ({"TRACEPARENT": f"ff-{ID}-{PARENT}-01"}, None),
        ({"TRACEPARENT": W3C.upper()}, None),
        ({"TRACEPARENT": W3C.replace(ID, "0" * 32)}, None),
        ({"TRACEPARENT": W3C.replace(PARENT, "0" * 16)}, None),
        ({"TRACEPARENT": "", "X-AMZN-TRACE-ID": f"Root={X_RAY}"}, X_RAY),
        ({"X-AMZN-TRACE-ID": f"Self=1-{'1' * 8}-{'2' * 24};Root={X_RAY};Sampled=1"}, X_RAY),
        ({"X-AMZN-TRACE-ID": f"Root={X_RAY}0"}, None),
        ({"X-AMZN-TRACE-ID": f"Root={X_RAY}", "TRACEPARENT": W3C}, ID),
        ({"X-AMZN-TRACE-ID": f"Root={X_RAY}", ATTRIBUTES: W3C}, ID),
        ({ATTRIBUTES: f"deadline_ms=5;traceparent={W3C},a=b"}, ID),
        ({ATTRIBUTES: f'{{"traceparent": "{W3C}"}}'}, ID),
        ({ATTRIBUTES: f"X-Amzn-Trace-Id=Root={X_RAY};Parent={PARENT}"}, X_RAY),
        ({ATTRIBUTES: "deadline_ms=5"}, None),
    ],
)
def test_only_a_well_formed_id_is_taken(headers, trace_id):
    assert trace_id_in(headers) == trace_id


def test_an_id_lasts_as_long_as_its_request_and_is_then_forgotten(monkeypatch):
    monkeypatch.setattr(_logs, "_ENDED_TRACES_KEPT", 2)
    log = _logs.LabelledLog(_logs.Log("json", os.open(os.devnull, os.O_WRONLY)), model="m")
    for request_id in "abcd":
        log.trace(request_id, request_id.upper())
    for request_id in "bcd":
        log.emit(LogEvent.REQUEST, request_id=request_id)
    events = [log.emit(LogEvent.HANDLER_OUTPUT, request_id=each) for each in "abcde"]
    assert [event.get("trace_id") for event in events] == ["A", None, "C", "D", None]
