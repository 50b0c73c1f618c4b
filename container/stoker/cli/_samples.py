"""The options that give a command its sample requests."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from stoker.tools.check import Sample
from stoker_handler._for_server import CUSTOM_ATTRIBUTES, is_clutter, type_of_file

_Command = TypeVar("_Command", bound=Callable[..., Any])


def sample_options(command: _Command) -> _Command:
    """The command gets them as the arguments of `read_samples`."""
    options = [
        click.option(
            "--sample",
            "file",
            metavar="PATH",
            multiple=True,
            required=True,
            help="A request's body, or a folder of them. Repeat it for more.",
        ),
        click.option("--content-type", callback=_header_value, help="By default, from the suffix."),
        click.option("--accept", callback=_header_value, help="The type of reply to ask for."),
        click.option("--custom-attributes", callback=_header_value, help="Passed to the handler."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def read_samples(
    file: tuple[str, ...],
    content_type: str | None,
    accept: str | None,
    custom_attributes: str | None,
) -> list[Sample]:
    headers = {"Accept": accept or "*/*"}
    if custom_attributes:
        headers[CUSTOM_ATTRIBUTES] = custom_attributes
    try:
        bodies = {name: _read(name) for given in file for name in _names_in(given)}
    except OSError as error:
        message = f"{error.filename!r}: {error.strerror}"
        raise click.BadParameter(message, param_hint="--sample") from None
    return [
        Sample(
            body,
            headers | {"Content-Type": content_type or type_of_file(name)},
            name if len(bodies) > 1 else Sample.name,
        )
        for name, body in bodies.items()
    ]


def _names_in(given: str) -> list[str]:
    if given == "-" or not (folder := Path(given)).is_dir():
        return [given]
    names = [
        str(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(map(is_clutter, path.relative_to(folder).parts))
    ]
    if not names:
        raise click.BadParameter(f"there are no files in {given}", param_hint="--sample")
    return names


def _read(name: str) -> bytes:
    return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()


def _header_value(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text and not (text.isascii() and text.isprintable()):
        raise click.BadParameter("a header takes printable ASCII only")
    return text
