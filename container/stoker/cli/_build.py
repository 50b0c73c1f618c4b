"""`stoker build`."""

import re
from pathlib import Path
from typing import Any

import click

from stoker._logs import printable
from stoker.cli._aws import account_options, engine_options, say
from stoker.cli._options import EXAMPLE_NAMES, model_source
from stoker.tools.build import Builder, BuildFailed


@click.command()
@click.argument("model", required=False)
@click.option("--example", type=EXAMPLE_NAMES, help="Build for a bundled example.")
@click.option("--tag", help="The image's tag. [default: the model's name]")
@click.option("--repository", default="stoker", show_default=True, help="The image's name.")
@click.option(
    "--apt",
    "apt_packages",
    multiple=True,
    metavar="PACKAGE",
    help="A system package to install. Repeatable.",
)
@click.option("--weights", "has_weights", is_flag=True, help="Put the whole model in the image.")
@click.option(
    "--hub-model",
    "hub_models",
    multiple=True,
    metavar="ID",
    help="Put a model of the Hugging Face hub in the image. Repeatable.",
)
@click.option("--cpu", "is_for_cpu", is_flag=True, help="Build on Stoker's CPU image.")
@click.option(
    "--huggingface",
    "has_huggingface",
    is_flag=True,
    help="Build on the image with the packages of AWS's Hugging Face image.",
)
@click.option("--base", metavar="IMAGE", help="An image of Stoker's to build on, instead.")
@engine_options
@click.option("--push", is_flag=True, help="Push it to ECR.")
@click.option("--registry", metavar="HOST", help="Push here, instead of to ECR's own address.")
@click.option("--print", "only_print", is_flag=True, help="Print the Dockerfile instead.")
@account_options
def build(
    model: str | None,
    example: str | None,
    tag: str | None,
    repository: str,
    push: bool,
    registry: str | None,
    only_print: bool,
    region: str | None,
    profile: str | None,
    **options: Any,
) -> None:
    """Build an image with MODEL's requirements installed, and print its name.

    MODEL is a folder, a .tar.gz or a .mar. With only a --hub-model, it may be left out.
    """
    is_hub_only = options["hub_models"] and not (model or example or options["has_weights"])
    source = None if is_hub_only else model_source(model, example)
    builder = Builder(say, environ={"AWS_PROFILE": profile} if profile else {}, **options)
    name = Path(source or options["hub_models"][0]).resolve().name.partition(".tar")[0]
    tag = tag or re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:100] or "model"
    places = {"--region": region, "--registry": registry}
    push_options = [f"{flag}={value}" for flag, value in places.items() if value]
    try:
        if only_print:
            click.echo(builder.dockerfile(source), nl=False)
        else:
            click.echo(builder.build(source, repository, tag, push_options if push else None))
    except BuildFailed as error:
        raise click.ClickException(printable(str(error))) from None
