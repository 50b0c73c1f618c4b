"""`stoker logs`."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from typing import BinaryIO

import click

from stoker._logs import Event, as_text, printable
from stoker.cli._aws import account_options, connect, event_of, say
from stoker.tools.log_analysis import (
    CONTINUATION,
    EPOCH,
    Compressed,
    Selection,
    Summary,
    format_time,
    parse_lines,
    parse_since,
    read_lines,
)
from stoker_aws import Source, component_log_group, read_log_lines


@click.command()
@click.argument("file", type=click.File("rb"), required=False)
@click.option("--endpoint", metavar="NAME", help="Read a SageMaker endpoint's log.")
@click.option("--component", metavar="NAME", help="Read an inference component's log.")
@click.option("--transform-job", metavar="NAME", help="Read a transform job's log.")
@click.option("-f", "--follow", is_flag=True, help="Keep showing new events.")
@click.option(
    "--since",
    metavar="WHEN",
    help="Such as 15m, 2d or 2026-03-01T12:00 (UTC). For an endpoint or component the default is "
    "1h, or 7d with --request-id.",
)
@click.option("--errors", is_flag=True, help="Only errors and warnings.")
@click.option("--request-id", metavar="ID", help="Only the events of one request.")
@click.option("--summary", is_flag=True, help="Add the events up, and say what is wrong.")
@account_options
def logs(
    file: BinaryIO | None,
    endpoint: str | None,
    component: str | None,
    transform_job: str | None,
    follow: bool,
    since: str | None,
    errors: bool,
    request_id: str | None,
    summary: bool,
    region: str | None,
    profile: str | None,
) -> None:
    """Show a server's log, from CloudWatch or from FILE (- for standard input)."""
    if sum(map(bool, (file, endpoint, component, transform_job))) != 1:
        raise click.UsageError("Give one of FILE, --endpoint, --component and --transform-job.")
    if summary and (follow or errors):
        raise click.UsageError(
            "--summary needs every event, so it cannot be used with --follow or --errors."
        )
    if not since and (endpoint or component):
        since = "7d" if request_id else "1h"
    try:
        start = parse_since(since or EPOCH, datetime.now(UTC))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--since") from None
    selection = Selection(format_time(start), errors, request_id)
    show = _summarise if summary else _list
    nothing = f"No events were found{f' since {selection.since}. See --since' if since else ''}."

    with suppress(KeyboardInterrupt) if follow else nullcontext():
        if file:
            show(filter(selection.takes, _file_events(file, follow)), nothing)
            return
        with connect(region, profile) as account:
            if endpoint:
                source = Source.of_endpoint(account, endpoint)
            elif component:
                source = Source(component_log_group(component))
            else:
                source = Source.of_transform_job(str(transform_job))
            since_ms = int(start.timestamp() * 1000)
            lines = read_log_lines(account, source, since_ms, selection.pattern, follow)
            show(filter(selection.takes, map(event_of, lines)), nothing)


def _file_events(file: BinaryIO, follow: bool) -> Iterator[Event]:
    try:
        yield from parse_lines(read_lines(file, follow))
    except Compressed:
        raise click.ClickException("It is compressed. Use: zcat FILE | stoker logs -") from None


def _list(events: Iterable[Event], nothing: str) -> None:
    day = None
    for event in events:
        if event["event"] == "metrics":
            continue
        if event["event"] == CONTINUATION:
            click.echo(printable(event["message"]))
            continue
        if day != (day := event["time"][:10]) and not EPOCH.startswith(day):
            click.echo(f"{day} (UTC)")
        click.echo(as_text(event), nl=False)
    if not day:
        say(nothing)


def _summarise(events: Iterable[Event], nothing: str) -> None:
    summary = Summary(events)
    if not summary.event_count:
        raise click.ClickException(f"{nothing} A summary needs a log of Stoker's.")
    for line in summary.lines():
        click.echo(printable(line))
