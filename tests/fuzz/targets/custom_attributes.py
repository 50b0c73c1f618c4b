"""A caller may shorten its deadline to any time above 0, and is told if it asks for another."""

from stoker.common._errors import Failure
from stoker.front.routes._invoker import asked_deadline_s

SEEDS = [b"deadline_ms=250", b"a=b; deadline_ms = 1e3,c", b"deadline_ms=nan", b"x_deadline_ms=-1"]
_LONGEST_S = 58.0


def check(data):
    attributes = data.decode("latin-1")
    try:
        seconds = min(asked_deadline_s(attributes), _LONGEST_S)
    except Failure as failure:
        assert failure.status == 400 and "deadline_ms" in attributes
    else:
        assert 0 < seconds <= _LONGEST_S
        assert seconds == _LONGEST_S or "deadline_ms" in attributes
