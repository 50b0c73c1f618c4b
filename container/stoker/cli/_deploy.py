"""`stoker deploy` and `stoker delete`."""

import json
from functools import partial
from typing import Any

import click

from stoker.cli._aws import (
    account_options,
    connect,
    hosting_options,
    say,
    take_hosting,
    telling_errors,
)
from stoker.cli._options import EXAMPLE_NAMES, model_source, setting_options
from stoker.common import DECLARATIONS, variable_of
from stoker_aws import (
    LIMITS,
    Deployment,
    ModelData,
    ModelStore,
    Removal,
    deploy_endpoint,
    template_without_aws,
)

# The host fixes the first two, and `stoker logs` and the alarms depend on the others.
_NOT_FOR_ENDPOINTS = ("host", "port", "log_format", "endpoint_name")


@click.command()
@click.argument("model", required=False)
@click.option("--example", type=EXAMPLE_NAMES, help="Deploy a bundled example.")
@click.option("--name", required=True, help="The endpoint's name.")
@click.option("--mode", type=click.Choice(list(LIMITS)), default="realtime", show_default=True)
@hosting_options
@click.option("--min-instances", type=click.IntRange(0), help="[default: 1 if realtime, else 0]")
@click.option("--max-instances", type=click.IntRange(1), help="[default: 2]")
@click.option(
    "--concurrency",
    type=click.IntRange(1, 1000),
    help="Calls at once on an instance, beyond which another is added; if serverless, in all.",
)
@click.option(
    "--memory-mb",
    type=click.IntRange(128),
    help="If serverless, its memory [default: 6144]; if scale-to-zero, what a copy reserves "
    "[default: 1024].",
)
@click.option("--log-retention-days", type=int, default=30, show_default=True)
@click.option("--alarm-topic", metavar="ARN", help="An SNS topic for the alarms to notify.")
@click.option("--print", "only_print", is_flag=True, help="Print the template, and call no AWS.")
@account_options
@partial(setting_options, leaving_out=_NOT_FOR_ENDPOINTS)
def deploy(
    model: str | None,
    example: str | None,
    only_print: bool,
    region: str | None,
    profile: str | None,
    **options: Any,
) -> None:
    """Create or update a SageMaker endpoint that serves MODEL.

    MODEL is a folder, a .tar.gz, a .mar or an s3:// address. Each run states the whole
    deployment: an option that is left out goes back to its default.
    """
    source = model_source(model, example)
    flags = {name: options.pop(name) for name in DECLARATIONS if name in options}
    options["env"] |= {variable_of(name): text for name, text in flags.items() if text}
    with telling_errors():
        deployment = Deployment(hosting=take_hosting(options), **options)
        is_store = deployment.settings.multi_model
        data = ModelStore(source) if is_store else ModelData(source)
        if is_store and deployment.gpus:
            say("Warning: AWS may not admit a custom image to a multi-model endpoint on a GPU.")
        if only_print:
            click.echo(json.dumps(template_without_aws(deployment, data), indent=2))
            if data.is_local:
                say("Nothing was uploaded. To use the template as it is, give an s3:// MODEL.")
            return
    with connect(region, profile) as account:
        try:
            deploy_endpoint(account, deployment, data)
        except KeyboardInterrupt:
            say("\nWhatever CloudFormation has begun goes on. `stoker delete` removes it.")
            raise
        where = f"--endpoint {deployment.name} --region {account.region}"
    click.echo(f"{deployment.name} is deployed.")
    target = " --target-model NAME.tar.gz" if is_store else ""
    click.echo(f"  stoker invoke FILE {where}{target}\n  stoker logs --follow {where}")


@click.command()
@click.argument("name", required=False)
@click.option("--name", "named", metavar="NAME", help="The same, as `stoker deploy` spells it.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@account_options
def delete(
    name: str | None, named: str | None, yes: bool, region: str | None, profile: str | None
) -> None:
    """Remove what `stoker deploy` made under NAME: its stack, logs and uploaded models."""
    if bool(name) == bool(named):
        raise click.UsageError("Give one NAME.")
    with connect(region, profile) as account:
        removal = Removal.of(account, str(name or named))
        say(f"This deletes, in {account.region}:")
        for thing in removal.describe():
            say(f"  {thing}")
        if not yes:
            click.confirm("Go on?", abort=True, err=True)
        removal.carry_out()
    click.echo(f"{name or named} is deleted.")
