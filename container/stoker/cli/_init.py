"""`stoker init`."""

import shlex
import shutil
from pathlib import Path

import click

from stoker.cli._options import EXAMPLE_NAMES, EXAMPLES


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--example", type=EXAMPLE_NAMES, default="segment", show_default=True, help="Which one to copy."
)
def init(folder: Path, example: str) -> None:
    """Copy an example into DIR, to start a model of your own."""
    source = EXAMPLES / example
    files = [
        path.relative_to(source)
        for path in sorted(source.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    ]
    if taken := [str(folder / name) for name in files if (folder / name).exists()]:
        raise click.ClickException(
            f"Nothing was copied, since that would overwrite {', '.join(taken)}. Give another "
            "folder."
        )
    try:
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
            click.echo(folder / name)
    except OSError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"\nServe it with: stoker serve {shlex.quote(str(folder))}")
