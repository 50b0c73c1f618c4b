"""`stoker compile`."""

import os
import re
import tempfile
import zipfile
from pathlib import Path

import click

from stoker.cli._local_server import local_server
from stoker.common import COMPILE_CACHE_FOLDER, COMPILE_CACHE_STAMP_VARIABLE, MB
from stoker.tools import Client


@click.command("compile")
@click.argument("model", type=click.Path(exists=True, file_okay=False, path_type=Path))
def compile(model: Path) -> None:
    """Run the warm-up of the folder MODEL, and store what torch.compile made of it there.

    A new instance then need not compile again. Run this in the image, on the instance type and
    with the STOKER_* variables that you will serve with.
    """
    if not os.access(model, os.W_OK):
        raise click.ClickException(
            f"{model} is read-only, so nothing can be stored in it. Compile a copy that can "
            "be written."
        )
    with tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True) as scratch:
        stamp, cache = Path(scratch, "machine"), Path(scratch, "cache")
        environ = {
            "TMPDIR": scratch,
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            COMPILE_CACHE_STAMP_VARIABLE: str(stamp),
        }
        click.echo("Loading the model and running its warm-up...", err=True)
        with local_server(["--", str(model)], environ) as server:
            gpus = Client(server.url).status()["gpus"]
        if not any(cache.glob("fxgraph/*")):
            raise click.ClickException(
                "Nothing was compiled. The handler must use torch.compile, and "
                f"{model / 'warmup'} must hold a sample request that reaches it."
            )
        name = "-".join([stamp.read_text(), *(re.sub(r"\W", "_", gpu["name"]) for gpu in gpus[:1])])
        target = model / COMPILE_CACHE_FOLDER / f"{name}.zip"
        try:
            # torch keeps its precompiled headers under TMPDIR, wherever the rest is.
            _pack([cache, *Path(scratch).glob("torchinductor_*")], target)
        except OSError as error:
            raise click.ClickException(f"{target} cannot be written: {error}") from None
    click.echo(f"Stored {target} ({target.stat().st_size / MB:.1f} MB).")


def _pack(folders: list[Path], target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    partial = target.with_suffix(".partial")
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            for folder in folders:
                for path in sorted(folder.rglob("*")):
                    if path.is_file() and path.suffix != ".lock":
                        archive.write(path, path.relative_to(folder))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
