"""`stoker transform --on-sagemaker`: the local command's options, sent to SageMaker instead."""

import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields
from functools import partial, wraps
from io import BytesIO
from typing import Any

import click
from click.core import ParameterSource

from stoker.cli._aws import (
    HOSTING_OPTIONS,
    account_options,
    connect,
    hosting_options,
    say,
    take_hosting,
    telling_errors,
)
from stoker.tools.transform import FileFailed, Source, type_of_input
from stoker_aws import AwsError, InvalidJob, Job, ModelData, TransformJob, run_transform_job

_ONLY_THERE = ("instance_count", "region", "profile", *HOSTING_OPTIONS)
_ON_BOTH = ("model", "workers", *(field.name for field in fields(Job)))


def also_on_sagemaker(run_here: Callable[..., None]) -> Callable[..., None]:
    @click.option("--on-sagemaker", is_flag=True, help="Run there. The options below need this.")
    @click.option(
        "--instance-count",
        type=click.IntRange(1, 100),
        default=1,
        show_default=True,
        help="Machines to share the files among.",
    )
    @hosting_options
    @account_options
    @wraps(run_here)
    def run(on_sagemaker: bool, **options: Any) -> None:
        if on_sagemaker:
            _refuse(options.keys() - {*_ONLY_THERE, *_ON_BOTH}, "is not for --on-sagemaker")
            _run_there(options)
        else:
            _refuse(_ONLY_THERE, "needs --on-sagemaker")
            run_here(**{name: options[name] for name in options.keys() - _ONLY_THERE})

    return run


def _refuse(names: Iterable[str], reason: str) -> None:
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.name in names and source is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[0]} {reason}.")


def _check_csv(job: Job, name: str, opening: bytes) -> None:
    """The host would cut another kind of CSV at its decimal commas, and give wrong scores."""
    with suppress(zlib.error, UnicodeError, FileFailed):  # The job will say what is wrong.
        if job.compression_type == "Gzip":
            opening = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(opening, 2**20)
        delimiter = Source(BytesIO(opening), job, job.content_type, 0).layout.delimiter
        if delimiter != ",":
            raise AwsError(
                f"{name} has {delimiter!r} between its fields, but SageMaker's filters and joins "
                "know only commas. Save it with commas, or run the job here."
            )


def _run_there(options: dict[str, Any]) -> None:
    if not options["model"]:
        raise click.UsageError("--on-sagemaker needs --model.")
    if options["workers"]:
        options["env"] = {**options["env"], "STOKER_WORKERS": str(options["workers"])}
    options["content_type"] = options["content_type"] or type_of_input(options["input"])
    try:
        job = Job(**{field.name: options[field.name] for field in fields(Job)})
    except InvalidJob as error:
        raise click.UsageError(str(error)) from None
    with telling_errors():
        transform = TransformJob(job, take_hosting(options), options["instance_count"])
        data = ModelData(options["model"])
    for note in data.notes:
        say(note)
    with connect(options["region"], options["profile"]) as account:
        run_transform_job(account, transform, data, partial(_check_csv, job))
    click.echo(f"The results are in {job.output}")
