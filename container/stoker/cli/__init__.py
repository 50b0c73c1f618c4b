"""The `stoker` command."""

from stoker.cli._main import main
