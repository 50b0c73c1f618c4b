"""A caller may shorten its deadline to any time above 0, and is told if it asks for another.

Of its trace id, only hexadecimal digits and hyphens reach the log.
"""

import re

from stoker.common._errors import Failure
from stoker.front.routes._invoker import asked_deadline_s
from stoker.front.routes._trace_id import trace_id_in
from stoker_handler._for_server import CUSTOM_ATTRIBUTES

SEEDS = [
    *(b"deadline_ms=250", b"a=b; deadline_ms = 1e3,c", b"deadline_ms=nan", b"x_deadline_ms=-1"),
    b"traceparent=00-%s-%s-01" % (b"1a" * 16, b"2b" * 8),
    b"Root=1-%s-%s;Sampled=1" % (b"3c" * 4, b"4d" * 12),
]
_LONGEST_S = 58.0


def check(data):
    attributes = data.decode("latin-1")
    if trace_id := trace_id_in({CUSTOM_ATTRIBUTES.upper(): attributes}):
        assert re.fullmatch(r"[0-9a-fA-F-]{32,35}", trace_id)
    try:
        seconds = min(asked_deadline_s(attributes), _LONGEST_S)
    except Failure as failure:
        assert failure.status == 400 and "deadline_ms" in attributes
    else:
        assert 0 < seconds <= _LONGEST_S
        assert seconds == _LONGEST_S or "deadline_ms" in attributes
