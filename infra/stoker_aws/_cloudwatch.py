"""Reading a container's lines from CloudWatch Logs."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker_aws import _names as names
from stoker_aws._account import Account, AwsError, ignoring_denial, ignoring_errors
from stoker_aws._resources import given

_POLL_S = 2
# Instances deliver their lines late and out of step, so each poll looks this far back again.
_LATENESS_MS = 30_000
_LAST_LINES = 30
_LAST_STREAMS = 4
_MOST_PAGES = 50
_CLOCK_SKEW_MS = 60_000


class Line(NamedTuple):
    time_ms: int
    text: str


class Source(NamedTuple):
    group: str
    stream_prefix: str | None = None

    @staticmethod
    def of_endpoint(account: Account, name: str) -> "Source":
        """A scale-to-zero endpoint's container logs as the component, which has the same name."""
        component = names.component_log_group(name)
        with ignoring_denial():
            if has_group(account, component):
                return Source(component)
        return Source(names.endpoint_log_group(name))

    @staticmethod
    def of_transform_job(name: str) -> "Source":
        return Source(names.TRANSFORM_LOG_GROUP, f"{name}/")


class Failed(AwsError):
    """A failure on SageMaker, with what the container last said."""

    def __init__(self, message: str, last_lines: list[Line]) -> None:
        super().__init__(message)
        self.last_lines = last_lines


def now_ms() -> int:
    return int(time.time() * 1000)


def has_group(account: Account, group: str) -> bool:
    found = account.client("logs").describe_log_groups(logGroupNamePrefix=group)["logGroups"]
    return any(each["logGroupName"] == group for each in found)


def last_lines(account: Account, source: Source, since_ms: int) -> list[Line]:
    """Of containers that have started since then: after a failed update, the old ones serve on."""
    logs, lines = account.client("logs"), []
    order = {"orderBy": "LastEventTime", "descending": True}
    choice = {"logStreamNamePrefix": source.stream_prefix} if source.stream_prefix else order
    # A failure must be told even if its log cannot be read.
    with ignoring_denial(), ignoring_errors("ResourceNotFoundException"):
        found = logs.describe_log_streams(logGroupName=source.group, **choice)
        new = [s for s in found["logStreams"] if s["creationTime"] >= since_ms - _CLOCK_SKEW_MS]
        for stream in new[:_LAST_STREAMS]:
            lines += _tail(logs, source.group, stream["logStreamName"])
    return sorted(lines, key=lambda line: line.time_ms)[-_LAST_LINES:]


def _tail(logs: Any, group: str, stream: str) -> list[Line]:
    """A page may be empty or short without being the last. Only a repeated token ends them."""
    lines: list[Line] = []
    token = None
    for _ in range(_MOST_PAGES):
        page = logs.get_log_events(
            **given(logGroupName=group, logStreamName=stream, limit=_LAST_LINES, nextToken=token)
        )
        lines[:0] = [Line(event["timestamp"], event["message"]) for event in page["events"]]
        previous, token = token, page.get("nextBackwardToken")
        if len(lines) >= _LAST_LINES or token in (previous, None):
            break
    return lines


def read_log_lines(
    account: Account, source: Source, since_ms: int, pattern: str | None, follow: bool
) -> Iterator[Line]:
    """`pattern` only saves on the download. More than it asks for may come."""
    seen: dict[str, int] = {}
    absent = f"There is no log group {source.group} in {account.region}."
    has_said_so = False
    while True:
        polled_at_ms, has_found_group = now_ms(), False
        with ignoring_errors("ResourceNotFoundException"):
            for event in _events(account, source, since_ms, pattern):
                if event["eventId"] not in seen:
                    yield Line(event["timestamp"], event["message"])
                if follow and event["timestamp"] >= polled_at_ms - _LATENESS_MS:
                    seen[event["eventId"]] = event["timestamp"]
            has_found_group = True
        if not has_found_group and not follow:
            raise AwsError(f"{absent} Check the name, and that the container has ever started.")
        if not has_found_group and not has_said_so:
            account.say(f"{absent} Waiting for it...")
            has_said_so = True
        if not follow:
            return
        since_ms = max(since_ms, polled_at_ms - _LATENESS_MS)
        seen = {event_id: time_ms for event_id, time_ms in seen.items() if time_ms >= since_ms}
        account.sleep(_POLL_S)


def _events(account: Account, source: Source, since_ms: int, pattern: str | None) -> Iterator[Any]:
    request = given(
        logGroupName=source.group,
        logStreamNamePrefix=source.stream_prefix,
        startTime=since_ms,
        filterPattern=pattern,
    )
    for page in account.client("logs").get_paginator("filter_log_events").paginate(**request):
        yield from page["events"]
