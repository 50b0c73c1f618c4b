"""The part of JSONPath that the host's filters take. No I/O.

A general library would accept paths that the host refuses, and returns a flat list of matches
where a filter has to keep the record's shape.
"""

import re
from collections.abc import Callable
from typing import Any

_Step = Callable[[Any], Any]
_NAME = r"""'[^']*'|"[^"]*\""""
_SPAN = r"\s*(?:-?\d+|(?:-?\d+)?\s*:\s*(?:-?\d+)?)\s*"
_TOKEN = re.compile(
    rf"""(?P<all>\.\*|\[\s*\*\s*\])
    |\.(?P<name>[^.\[\]*\s]+)
    |\[\s*(?P<names>(?:{_NAME})(?:\s*,\s*(?:{_NAME}))*)\s*\]
    |\[(?P<spans>{_SPAN}(?:,{_SPAN})*)\]""",
    re.VERBOSE,
)
_SYNTAX = "$, .name, .*, ['a','b'], [0,-1], [1:3] and [0,5:]"


class NoMatch(ValueError):
    """A record lacks what a path names."""


class JsonPath:
    def __init__(self, text: str) -> None:
        if not text.startswith("$"):
            raise ValueError("must start with $")
        self.text = text
        # Each step, and whether it selects several values.
        self._steps: list[tuple[_Step, bool]] = []
        position = 1
        while position < len(text):
            position += text.startswith(".[", position)  # AWS's guide writes $.a.['b'].
            if not (token := _TOKEN.match(text, position)):
                raise ValueError(f"cannot be read from {text[position:]!r}. Filters take {_SYNTAX}")
            self._steps.append(_step_of(token))
            position = token.end()

    def select(self, value: Any, opened: _Step = lambda value: value) -> Any:
        """`opened` makes a list or dict of a value that is held in some other form."""
        return _follow(self._steps, value, opened)


def _follow(steps: list[tuple[_Step, bool]], value: Any, opened: _Step) -> Any:
    for index, (step, selects_several) in enumerate(steps):
        value = step(opened(value))
        if selects_several and (rest := steps[index + 1 :]):
            return [_follow(rest, each, opened) for each in _children(value)]
    return value


def _step_of(token: re.Match[str]) -> tuple[_Step, bool]:
    if token["all"]:
        return _children, True
    if token["name"] or token["names"]:
        quoted = re.findall(_NAME, token["names"] or "")
        names = [name[1:-1] for name in quoted] or [token["name"]]
        if len(names) == 1:
            return lambda value: _member(value, names[0]), False
        return lambda value: {name: _member(value, name) for name in names}, True
    spans = [_span_of(text) for text in token["spans"].split(",")]
    if len(spans) == 1 and isinstance(spans[0], int):
        return lambda value: _items(value, spans)[0], False
    return lambda value: _items(value, spans), True


def _span_of(text: str) -> int | slice:
    if ":" not in text:
        return int(text)
    return slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))


def _children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else _array(value)


def _member(value: Any, name: str) -> Any:
    if not isinstance(value, dict) or name not in value:
        raise NoMatch(f"there is no member {name!r}")
    return value[name]


def _items(value: Any, spans: list[int | slice]) -> list[Any]:
    array, items = _array(value), []
    for span in spans:
        if isinstance(span, slice):
            items += array[span]
        elif -len(array) <= span < len(array):
            items.append(array[span])
        else:
            raise NoMatch(f"there is no index {span} among {len(array)} values")
    return items


def _array(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise NoMatch("an index or a slice needs an array")
    return value
