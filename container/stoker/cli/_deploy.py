"""`stoker deploy` and `stoker delete`."""

import json
import re
import sys
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from stoker._logs import printable
from stoker.cli._aws import (
    account_options,
    connect,
    engine_options,
    hosting_options,
    say,
    take_hosting,
    telling_errors,
)
from stoker.cli._options import EXAMPLE_NAMES, model_source, setting_options
from stoker.common import DECLARATIONS, variable_of
from stoker.tools.build import Builder, BuildFailed
from stoker_aws import (
    LIMITS,
    Account,
    AwsError,
    Change,
    Deployment,
    ModelData,
    ModelStore,
    Removal,
    deploy_endpoint,
    template_without_aws,
)

# The host fixes the first two. `stoker logs` and the alarms depend on the next two.
_NOT_FOR_ENDPOINTS = ("api_key", "host", "port", "log_format", "endpoint_name", "reload")
# Stands for the image that is yet to be built, while the options are checked.
_UNBUILT_IMAGE = "000000000000.dkr.ecr.us-east-1.amazonaws.com/stoker"
_PROTECTIONS = ("--kms-key", "--network-isolation", "--subnet")
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL|URL", re.IGNORECASE)


@click.command()
@click.argument("model", required=False)
@click.option("--example", type=EXAMPLE_NAMES, help="Deploy a bundled example.")
@click.option("--name", required=True, help="The endpoint's name.")
@click.option(
    "--mode",
    type=click.Choice(list(LIMITS)),
    default="realtime",
    show_default=True,
    help="The kind of endpoint.",
)
@hosting_options
@engine_options
@click.option(
    "--min-instances",
    type=click.IntRange(0),
    help="The fewest instances. [default: 1 if realtime, else 0]",
)
@click.option("--max-instances", type=click.IntRange(1), help="The most instances. [default: 2]")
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
@click.option(
    "--log-retention-days", type=int, default=30, show_default=True, help="How long logs are kept."
)
@click.option("--alarm-topic", metavar="ARN", help="An SNS topic for the alarms to notify.")
@click.option(
    "--all-at-once",
    is_flag=True,
    help="Update a realtime endpoint in one step, with no wait and no rollback on alarms.",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask before an update removes a setting.")
@click.option("--print", "only_print", is_flag=True, help="Print the template, and call no AWS.")
@account_options
@partial(setting_options, leaving_out=_NOT_FOR_ENDPOINTS)
def deploy(
    model: str | None,
    example: str | None,
    only_print: bool,
    yes: bool,
    region: str | None,
    profile: str | None,
    **options: Any,
) -> None:
    """Create or update a SageMaker endpoint that serves MODEL.

    MODEL is a folder, a .tar.gz, a .mar or an s3:// address. Each run states the whole
    deployment: an option that is left out goes back to its default. Without --image, one is
    built for MODEL and pushed.
    """
    source = model_source(model, example)
    flags = {name: options.pop(name) for name in DECLARATIONS if name in options}
    options["env"] |= {variable_of(name): text for name, text in flags.items() if text}
    engine = {name: options.pop(name) for name in ("engine", "engine_options")}
    if options["image"] and any(engine.values()):
        raise click.UsageError(
            "--engine and --engine-option are for a build, and --image skips it."
        )
    if must_build := not (options["image"] or only_print):
        options["image"] = _UNBUILT_IMAGE
    with telling_errors():
        deployment = Deployment(hosting=take_hosting(options), **options)
        is_store = deployment.settings.multi_model
        data = ModelStore(source) if is_store else ModelData(source)
        for note in data.notes:
            say(note)
        for warning in deployment.warnings:
            say(f"Warning: {warning}")
        if only_print:
            click.echo(json.dumps(template_without_aws(deployment, data), indent=2))
            if data.is_local:
                say("Nothing was uploaded. To use the template as it is, give an s3:// MODEL.")
            return
    with connect(region, profile) as account:
        local = source if data.is_local and not is_store else None
        build = partial(_build_image, account, profile, deployment, local, **engine)
        try:
            review = partial(_review, deployment, is_agreed=yes)
            deploy_endpoint(account, deployment, data, build if must_build else None, review)
        except KeyboardInterrupt:
            say("\nWhatever CloudFormation has begun goes on. `stoker delete` removes it.")
            raise
        where = f"--endpoint {deployment.name} --region {account.region}"
    click.echo(f"{deployment.name} is deployed.")
    target = " --target-model NAME.tar.gz" if is_store else ""
    click.echo(f"  stoker invoke FILE {where}{target}\n  stoker logs --follow {where}")


def _build_image(
    account: Account, profile: str | None, deployment: Deployment, model: str | None, **engine: Any
) -> str:
    if not model:
        say("Only one local model's requirements can be built in. Others are installed at start.")
    builder = Builder(
        say,
        is_for_cpu=not deployment.gpus,
        has_huggingface=deployment.settings.dialect == "huggingface",
        environ={"AWS_PROFILE": profile} if profile else {},
        **engine,
    )
    try:
        return builder.build(model, "stoker", deployment.name, [f"--region={account.region}"])
    except BuildFailed as error:
        raise AwsError(f"{error} To use an image that is in ECR already, give --image.") from None


def _flags_left_out() -> set[str]:
    context = click.get_current_context()
    return {
        each.opts[0]
        for each in context.command.params
        if context.get_parameter_source(str(each.name)) is ParameterSource.DEFAULT
    } - {"--image", "--ami"}  # These two have defaults that move on.


def _review(deployment: Deployment, changes: list[Change], *, is_agreed: bool) -> None:
    """A setting that goes back to the mode's default is as good as removed."""
    if changes:
        say("This update changes:")
    lost = []
    for name, before, after in changes:
        is_hidden = not name.startswith(("-", "STOKER_")) and _SECRET_NAME.search(name)
        before_text, after_text = (
            "not set" if each is None else "****" if is_hidden else each for each in (before, after)
        )
        say(f"  {name}: {before_text} -> {after_text}")
        is_default = name in deployment.environment and name not in deployment.hosting.env
        # Its default rises with the workers.
        is_raised = name == "--concurrency" and (after or 0) > (before or 0)
        if after is None or is_default or (name in _flags_left_out() and not is_raised):
            lost.append(name)
    if lost and not is_agreed and sys.stdin.isatty():
        click.confirm(printable(f"It removes {', '.join(lost)}. Go on?"), abort=True, err=True)
    elif not is_agreed and (protections := [name for name in lost if name in _PROTECTIONS]):
        raise AwsError(
            f"It would remove {', '.join(protections)}. To keep that, repeat the options of "
            "the last deployment. To remove it, add --yes."
        )
    elif lost:
        say(f"Warning: it removes {', '.join(lost)}.")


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
