"""From a log's lines back to events, and choosing among them. No I/O."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec

from stoker._logs import Event
from stoker.common import LogEvent

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z")
_PREFIX = r"(?:[\w.-]+ +\| )?(?:\d{4}-\S+Z )?"  # Compose's, and that of `docker logs -t`.
_TEXT_HEAD = re.compile(
    _PREFIX + r"(\d\d:\d\d:\d\d\.\d{3})  (debug|info|warning|error) +([a-z_]+)(?=  |$)"
)
_FIELDS = {
    event.value: {*event.fields, "hint", "model", "target_model", "trace_id"} for event in LogEvent
}
EPOCH = "1970-01-01T00:00:00.000Z"
CONTINUATION = "continuation"  # A further line of the event before, such as one of its traceback.
# These mark trouble in lines that are not ours, such as the host's own in a batch transform.
_TROUBLE_WORDS = (
    "error", "Error", "ERROR", "warning", "Warning", "WARN", "fail", "Fail", "Traceback",
    "Exception", "Bad",
)  # fmt: skip


def format_time(moment: datetime) -> str:
    """As the log has it, in which times sort as text."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_since(text: str, now: datetime) -> datetime:
    """A span such as `15m`, or a date or time, which is UTC unless it says otherwise."""
    try:
        if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip()):
            moment = now - timedelta(**{_UNITS[match[2]]: float(match[1])})
        else:
            moment = datetime.fromisoformat(text.strip())
        moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not like 30s, 15m, 2h, 7d or 2026-03-01T12:00") from None
    return max(moment, datetime.fromtimestamp(0, UTC))


def parse_line(line: str, time: str) -> Event:
    """A line that is not an event of ours becomes a `text` event, at this time."""
    if head := _TEXT_HEAD.match(line):
        return _parse_text(head, line[head.end() :], time)
    # `docker logs -t`, Compose and `aws logs tail` put words of their own first.
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        event = msgspec.json.decode(line[max(0, line.find("{")) :], type=Event)
        heads = [event.get(name) for name in ("time", "level", "event")]
        is_event = all(isinstance(head, str) for head in heads) and _TIME.fullmatch(event["time"])
        # A text log indents what a handler printed, which may be a caller's words.
        if is_event and not line.startswith("    "):
            return event
    level = "warning" if any(word in line for word in _TROUBLE_WORDS) else "info"
    return {"time": time, "level": level, "event": "text", "message": line.rstrip()}


def parse_lines(lines: Iterable[str]) -> Iterator[Event]:
    """A line with no time of its own came about when the one before did."""
    event: Event = {"time": EPOCH}
    may_go_on = False
    for line in filter(str.strip, lines):
        if may_go_on and re.match(f"{_PREFIX}    ", line):
            heads = {name: event[name] for name in ("time", "level", "request_id") if name in event}
            yield heads | {"event": CONTINUATION, "message": line}
        else:
            event, may_go_on = parse_line(line, event["time"]), bool(_TEXT_HEAD.match(line))
            yield event


def _parse_text(head: re.Match[str], rest: str, earlier_time: str) -> Event:
    """The text format has no date. Its fields follow its message, so they are read from the end."""
    clock, level, name = head.groups()
    parts, fields = rest.split("  "), {}
    while parts and (pair := parts[-1].partition("="))[1] and pair[0] in _FIELDS.get(name, ()):
        if pair[0] in fields:
            break
        fields[pair[0]] = _value_of(pair[0], pair[2])
        parts.pop()
    event: Event = {"time": f"{earlier_time[:10]}T{clock}Z", "level": level, "event": name}
    if message := "  ".join(parts).strip():
        event["message"] = message
    return event | dict(reversed(fields.items()))


def _value_of(name: str, text: str) -> object:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return (
            text if name.endswith(("id", "model")) and name != "pid" else msgspec.json.decode(text)
        )
    return text


@dataclass(frozen=True)
class Selection:
    since: str = ""  # As `format_time` gives it.
    only_errors: bool = False
    request_id: str | None = None

    def takes(self, event: Event) -> bool:
        if event["time"] < self.since:
            return False
        if self.only_errors and event["level"] not in ("warning", "error"):
            return False
        if self.request_id and event["event"] == "text":
            return self.request_id in str(event.get("message"))
        return not self.request_id or event.get("request_id") == self.request_id

    @property
    def pattern(self) -> str | None:
        """A CloudWatch filter that lets through at least all that `takes` does."""
        if self.request_id:
            return f'"{self.request_id}"' if re.fullmatch(r"[\w-]+", self.request_id) else None
        return " ".join(f"?{word}" for word in _TROUBLE_WORDS) if self.only_errors else None
