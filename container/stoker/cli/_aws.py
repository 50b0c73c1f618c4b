"""What the commands that use AWS share: their options, and how they tell of progress and errors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any, TypeVar

import click

from stoker._logs import Event, as_text, printable
from stoker.common import Settings, StartError, resolve, variables_for
from stoker.tools.log_analysis import format_time, parse_line
from stoker_aws import DEFAULT_INSTANCE_TYPE, Account, AwsError, Failed, Hosting, Line, explaining

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _pairs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not like KEY=VALUE")
    return dict(text.split("=", 1) for text in texts)


def _together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def apply(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


account_options = _together(
    click.option("--region", help="By default, that of the AWS profile or AWS_DEFAULT_REGION."),
    click.option("--profile", help="An AWS profile."),
)

engine_options = _together(
    click.option(
        "--engine",
        type=click.Choice(["docker", "podman"]),
        help="What builds the image. [default: whichever works]",
    ),
    click.option(
        "--engine-option",
        "engine_options",
        multiple=True,
        metavar="OPTION",
        help="Passed to each build, as in --engine-option=--network=host. Repeatable.",
    ),
)

HOSTING_OPTIONS = [field.name for field in fields(Hosting) if field.name != "configure"]
hosting_options = _together(
    click.option("--image", metavar="URI", help="An image in ECR, as from `stoker build --push`."),
    click.option(
        "--instance-type", help=f"The kind of machine. [default: {DEFAULT_INSTANCE_TYPE}]"
    ),
    click.option("--ami", help="By default, the one whose NVIDIA driver fits the image."),
    click.option("--role", metavar="ARN", help="An execution role, in place of a new one."),
    click.option("--bucket", help="Where the model is uploaded. [default: stoker-REGION-ACCOUNT]"),
    click.option(
        "--subnet",
        "subnets",
        multiple=True,
        metavar="ID",
        help="A subnet of the VPC to run in. Repeatable.",
    ),
    click.option(
        "--security-group",
        "security_groups",
        multiple=True,
        metavar="ID",
        help="A security group of that VPC. Repeatable.",
    ),
    click.option("--network-isolation", is_flag=True, help="Allow the container no network."),
    click.option("--kms-key", metavar="ARN", help="Encrypt the model, results and logs with this."),
    click.option(
        "--tag",
        "tags",
        multiple=True,
        callback=_pairs,
        metavar="KEY=VALUE",
        help="A tag for the AWS resources. Repeatable.",
    ),
    click.option(
        "--env",
        multiple=True,
        callback=_pairs,
        metavar="KEY=VALUE",
        help="A variable for the container, such as STOKER_WORKERS=2. Repeatable.",
    ),
)


def take_hosting(options: dict[str, Any]) -> Hosting:
    """Remove the values of `hosting_options` from a command's keyword arguments."""
    if not options["image"]:
        raise click.UsageError("Missing option '--image'. `stoker build --push` makes one.")
    return Hosting(configure, **{name: options.pop(name) for name in HOSTING_OPTIONS})


def configure(
    wanted: Mapping[str, object], env: Mapping[str, str]
) -> tuple[dict[str, str], Settings]:
    """A mistake in the container's variables is better found before it starts."""
    variables = {**env, **variables_for(wanted, env)}
    try:
        return variables, resolve({}, variables)
    except StartError as error:
        raise AwsError(str(error)) from None


def say(text: str) -> None:
    click.echo(printable(text), err=True)


def event_of(line: Line) -> Event:
    return parse_line(line.text, format_time(datetime.fromtimestamp(line.time_ms / 1000, UTC)))


@contextmanager
def telling_errors() -> Iterator[None]:
    try:
        yield
    except AwsError as error:
        if isinstance(error, Failed):
            _show_last_events(error)
        raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None


@contextmanager
def connect(region: str | None, profile: str | None) -> Iterator[Account]:
    """The account that the command was given as its context's object, or else the user's."""
    with telling_errors(), explaining():
        yield click.get_current_context().find_object(Account) or Account(region, profile, say)


def _show_last_events(failure: Failed) -> None:
    events = [event for event in map(event_of, failure.last_lines) if event["event"] != "metrics"]
    say("The container's last events:" if events else "No log events of the container were found.")
    for event in events:
        click.echo(as_text(event), err=True, nl=False)
