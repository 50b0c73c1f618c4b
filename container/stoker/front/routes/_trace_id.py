"""Tying a request's log events to its caller's trace, in W3C's form or in X-Ray's."""

import re
from collections.abc import Mapping

from stoker._logs import Log
from stoker.front.http import new_request_id
from stoker_handler._for_server import CUSTOM_ATTRIBUTES

_ATTRIBUTES = CUSTOM_ATTRIBUTES.upper()
# An id of zeros and version ff are invalid, and only versions after 00 may have further fields.
_W3C = re.compile(
    r"(?<![\w-])(?:(?P<first>00)|(?!00|ff)[0-9a-f]{2})-(?!0{32})(?P<id>[0-9a-f]{32})"
    r"-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?(first)(?![\w-])|(?!\w))"
)
_X_RAY = re.compile(r"\bRoot=(?P<id>1-[0-9a-fA-F]{8}-[0-9a-fA-F]{24})(?![\w-])")
# SageMaker passes on neither header, hence the attributes. A load balancer adds the last by itself.
_PLACES = (
    ("TRACEPARENT", _W3C),
    (_ATTRIBUTES, _W3C),
    (_ATTRIBUTES, _X_RAY),
    ("X-AMZN-TRACE-ID", _X_RAY),
)


def traced_request_id(headers: Mapping[str, str], log: Log) -> str:
    """A new request id. The headers' names are in upper case."""
    request_id = new_request_id()
    may_be_traced = "TRACEPARENT" in headers or "X-AMZN-TRACE-ID" in headers
    if (may_be_traced or _ATTRIBUTES in headers) and (trace_id := trace_id_in(headers)):
        log.trace(request_id, trace_id)
    return request_id


def trace_id_in(headers: Mapping[str, str]) -> str | None:
    """As its tracer shows it."""
    for name, pattern in _PLACES:
        if name in headers and (found := pattern.search(headers[name])):
            return found["id"]
    return None
