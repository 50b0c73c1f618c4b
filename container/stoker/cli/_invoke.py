"""`stoker invoke`."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import click
from click.core import ParameterSource

from stoker._logs import printable
from stoker.cli._aws import account_options, connect
from stoker.cli._options import api_key_option, url_option
from stoker.common import MB, STATUS_BY_CODE
from stoker.tools import CallFailed, Client, describe_error, raise_for_status
from stoker_aws import Endpoint, ModelError
from stoker_handler._for_server import (
    BINARY,
    CLOSED_SESSION_ID,
    CUSTOM_ATTRIBUTES,
    NEW_SESSION_ID,
    SESSION_ID,
    TARGET_MODEL,
    bare_type,
    type_of_file,
)

_API_FIELDS = {
    "Content-Type": "ContentType",
    "Accept": "Accept",
    CUSTOM_ATTRIBUTES: "CustomAttributes",
    TARGET_MODEL: "TargetModel",
    SESSION_ID: "SessionId",
}


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Save the reply here.",
)
@click.option("--content-type", help="By default, from FILE's suffix.")
@click.option("--accept", help="By default, from the suffix of --output.")
@click.option("--custom-attributes", help="Passed to the handler.")
@click.option("--target-model", metavar="NAME", help="Which model of a multi-model server.")
@click.option("--session-id", metavar="ID", help="A session's id, or NEW_SESSION.")
@click.option("--deadline-ms", type=click.IntRange(1), help="Shorten this call's deadline.")
@url_option
@api_key_option
@click.option("--endpoint", metavar="NAME", help="A SageMaker endpoint, in place of --url.")
@click.option("--component", metavar="NAME", help="If the endpoint has several.")
@click.option(
    "--wait-s",
    type=click.IntRange(0),
    default=3600,
    show_default=True,
    help="How long to wait for the endpoint to wake, or for an asynchronous result.",
)
@account_options
def invoke(
    file: BinaryIO,
    output: Path | None,
    content_type: str | None,
    accept: str | None,
    custom_attributes: str | None,
    target_model: str | None,
    session_id: str | None,
    deadline_ms: int | None,
    url: str,
    api_key: str | None,
    endpoint: str | None,
    component: str | None,
    wait_s: int,
    region: str | None,
    profile: str | None,
) -> None:
    """Send FILE (or - for standard input) to the model, and print its reply."""
    has_url = click.get_current_context().get_parameter_source("url") is ParameterSource.COMMANDLINE
    if endpoint and has_url:
        raise click.UsageError("Give --url or --endpoint, not both.")
    if not endpoint and (component or region or profile):
        raise click.UsageError("--component, --region and --profile go with --endpoint.")
    if output and not output.parent.is_dir():
        raise click.BadParameter(f"there is no folder {output.parent}", param_hint="--output")
    if output and not accept and type_of_file(output.name) != BINARY:
        accept = type_of_file(output.name)
    attributes = [custom_attributes, deadline_ms and f"deadline_ms={deadline_ms}"]
    named = {
        "Content-Type": content_type or type_of_file(str(file.name)),
        "Accept": accept or "*/*",
        CUSTOM_ATTRIBUTES: ";".join(str(each) for each in attributes if each),
        TARGET_MODEL: target_model,
        SESSION_ID: session_id,
    }
    headers = {name: value for name, value in named.items() if value}
    if endpoint:
        fields = {_API_FIELDS[name]: value for name, value in headers.items()}
        with connect(region, profile) as account:
            try:
                result = Endpoint.find(account, endpoint, component).invoke(
                    file.read(), fields, wait_s
                )
            except ModelError as error:
                status = error.status or STATUS_BY_CODE.get(error.code, 500)
                raise click.ClickException(describe_error(status, error.body)) from None
        _tell_of_sessions(result.new_session, result.closed_session)
        deliver([result.body], bare_type(result.content_type), output)
        return
    client = Client(url, api_key)
    _wait_while_starting(client)
    with client.call("/invocations", file.read(), headers, timeout_s=None) as reply:
        raise_for_status(reply)
        _tell_of_sessions(*map(reply.headers.get, (NEW_SESSION_ID, CLOSED_SESSION_ID)))
        chunks = reply.stream(MB, decode_content=False)
        deliver(chunks, bare_type(reply.headers.get("Content-Type")), output)


def _tell_of_sessions(opened: str | None, closed: str | None) -> None:
    if opened:
        click.echo(
            printable(f"Opened a session: --session-id {opened.partition(';')[0]}"), err=True
        )
    if closed:
        click.echo("Closed the session.", err=True)


def deliver(chunks: Iterable[bytes], media_type: str, output: Path | None) -> None:
    if output:
        body = b"".join(chunks)  # First, so that a reply that breaks off replaces nothing.
        try:
            output.write_bytes(body)
        except OSError as error:
            raise click.ClickException(f"Cannot save the reply: {error}") from None
        click.echo(f"Saved {len(body):,} bytes of {media_type} to {output}", err=True)
        return
    is_terminal = sys.stdout.isatty()
    if is_terminal and not (media_type.startswith("text/") or "json" in media_type):
        raise click.ClickException(f"The reply is {media_type}. Save it with --output FILE.")
    chunk = b"\n"
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    if is_terminal and not chunk.endswith(b"\n"):
        click.echo()


def _wait_while_starting(client: Client) -> None:
    """A first call often follows `stoker serve` closely. The load has a limit of its own."""
    with suppress(CallFailed):  # The call itself will say what is wrong.
        if client.status()["state"] == "starting":
            click.echo("Waiting for the model to load...", err=True)
            while client.status()["state"] == "starting":
                time.sleep(0.1)
