"""Options that several commands share."""

import os
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import click

import stoker_handler
from stoker.common import (
    DECLARATIONS,
    SWITCH,
    Settings,
    StartError,
    describe_default,
    flag_of,
    resolve,
)

_Command = TypeVar("_Command", bound=Callable[..., Any])

EXAMPLES = Path(stoker_handler.__path__[0], "examples")
EXAMPLE_NAMES = click.Choice(
    sorted(path.parts[-3] for path in EXAMPLES.glob("*/code/inference.py"))
)


def model_source(model: str | None, example: str | None) -> str:
    if bool(model) == bool(example):
        raise click.UsageError("Give either MODEL or --example.")
    return model or str(EXAMPLES / str(example))


def setting_options(command: _Command, leaving_out: Container[str] = ()) -> _Command:
    """One flag for each setting. The command gets their text, or None, as keyword arguments."""
    for name, declaration in reversed(DECLARATIONS.items()):
        help_text = declaration.help.replace("`", "")
        options: dict[str, Any] = {"flag_value": "true", "default": None, "help": help_text}
        if declaration.kind is not SWITCH:
            options = {
                "metavar": "VALUE",
                "help": f"{help_text} [default: {describe_default(name)}]",
            }
        if name not in leaving_out:
            command = click.option(flag_of(name), name, **options)(command)
    return command


def _local_url() -> str:
    port = Settings.port
    with suppress(StartError):
        port = resolve({}, os.environ).port
    return f"http://127.0.0.1:{port}"


url_option = click.option(
    "--url", default=_local_url, show_default="http://127.0.0.1:8080", help="A running server."
)
api_key_option = click.option(
    "--api-key", metavar="KEY", help="That server's key. By default, STOKER_API_KEY."
)
