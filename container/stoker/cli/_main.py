"""The table of commands. Each is imported only when it is used, so that all start quickly."""

from importlib import import_module

import click

import stoker

_NAMES = (
    "init", "serve", "invoke", "status", "check", "tune", "transform", "torchserve",
    "compile", "build", "deploy", "logs", "delete",
)  # fmt: skip
_MODULES = {name: f"stoker.cli._{name}" for name in _NAMES} | {"delete": "stoker.cli._deploy"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return (
            getattr(import_module(_MODULES[cmd_name]), cmd_name) if cmd_name in _MODULES else None
        )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(stoker.__version__, prog_name="stoker", message="%(prog)s %(version)s")
def main() -> None:
    """Serve a PyTorch model behind /ping and /invocations."""
