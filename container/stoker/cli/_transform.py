"""`stoker transform`."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, BinaryIO

import click

from stoker._logs import Event, as_json, printable
from stoker.cli._aws import say
from stoker.cli._local_server import local_server
from stoker.cli._on_sagemaker import also_on_sagemaker
from stoker.tools.transform import (
    Container,
    JobFailed,
    Plan,
    Runner,
    common_type,
    counted,
    make_plan,
)
from stoker_aws import (
    ASSEMBLY_TYPES,
    BATCH_STRATEGIES,
    COMPRESSION_TYPES,
    JOIN_SOURCES,
    SPLIT_TYPES,
    InvalidJob,
    Job,
)

_FROM_CONTAINER = "By default, from /execution-parameters."


def _choice(flag: str, choices: tuple[str, ...], help: str) -> Callable[[Any], Any]:
    default = getattr(Job, flag[2:].replace("-", "_"))
    return click.option(
        flag,
        type=click.Choice(choices, case_sensitive=False),
        metavar=f"[{'|'.join(choices)}]",
        default=default,
        help=f"{help} [default: {default}]" if default else help,
    )


@click.command()
@click.argument("input")
@click.argument("output")
@click.option("--model", help="Start a server for this model. STOKER_* variables reach it.")
@click.option("--url", help="Use a running server or container instead.")
@click.option(
    "--content-type", help="The Content-Type of every request. By default, from each suffix."
)
@click.option("--accept", help="The Accept of every request.")
@_choice("--compression-type", COMPRESSION_TYPES, "How the inputs are compressed.")
@_choice("--split-type", SPLIT_TYPES, "What a record is. None is a whole file.")
@_choice("--batch-strategy", BATCH_STRATEGIES, f"Records in a request. {_FROM_CONTAINER}")
@_choice("--assemble-with", ASSEMBLY_TYPES, "Line ends each reply with a newline.")
@click.option("--max-payload-mb", type=int, help=f"0 means no limit. {_FROM_CONTAINER}")
@click.option("--max-concurrent", type=int, help=f"Requests in flight. {_FROM_CONTAINER}")
@click.option("--input-filter", default="$", help="JSONPath: what the model gets of a record.")
@_choice("--join-source", JOIN_SOURCES, "Input puts each record before its result.")
@click.option("--output-filter", default="$", help="JSONPath: what is kept of a result.")
@click.option(
    "--max-retries",
    default=Job.max_retries,
    show_default=True,
    help="How often a failed request is sent again.",
)
@click.option(
    "--timeout-s", default=Job.timeout_s, show_default=True, help="How long a request may take."
)
@click.option("--skip-finished", is_flag=True, help="Skip files with an up-to-date .out.")
@click.option("--workers", type=click.IntRange(1, 256), help="With --model: worker processes.")
@click.option(
    "--server-log",
    type=click.File("wb", lazy=False),
    help="With --model: save the server's log, tracebacks included. - is standard output.",
)
@also_on_sagemaker
def transform(
    model: str | None,
    url: str | None,
    skip_finished: bool,
    workers: int | None,
    server_log: BinaryIO | None,
    **options: Any,
) -> None:
    """Run a batch transform job here, as SageMaker would.

    INPUT is a file, a folder or an s3:// prefix. Each file in it gives NAME.out in OUTPUT, a
    folder or an s3:// prefix. Exits with 1 if any file fails.
    """
    if bool(model) == bool(url):
        raise click.UsageError("Give either --model or --url.")
    if url and (workers or server_log):
        raise click.UsageError("--workers and --server-log need --model.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Both remove unfinished output.
    try:
        if not options["content_type"]:
            options["content_type"] = common_type(options["input"], options["output"])
        job = Job(**options)
        plan = make_plan(job, skip_finished)
        if not plan.files:
            click.echo(f"Nothing to do: {counted(plan.skipped, 'file')} finished.", err=True)
            return
        with _serve(model, job, workers, server_log) if model else nullcontext(str(url)) as at:
            container = Container(at, job)
            container.await_ping(say)
            has_succeeded = _run(Runner(job, plan, container), plan)
    except InvalidJob as error:
        raise click.UsageError(str(error)) from None
    except JobFailed as error:
        raise click.ClickException(printable(str(error))) from None
    sys.exit(0 if has_succeeded else 1)


@contextmanager
def _serve(model: str, job: Job, workers: int | None, log: BinaryIO | None) -> Iterator[str]:
    def keep(event: Event) -> None:
        if log:
            log.write(as_json(event))
            log.flush()

    flags = [f"--workers={workers}"] if workers else []
    if job.timeout_s != Job.timeout_s:  # Or the server would still give up after 590 s.
        flags.append(f"--deadline-s={job.deadline_s}")
    with local_server([*flags, "--", model], job.container_environ(), keep) as server:
        yield server.url


def _run(runner: Runner, plan: Plan) -> bool:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    size_bytes, total = sum(file.size_bytes for file in plan.files), len(plan.files)
    task = bar.add_task(f"0/{total} files", total=size_bytes)
    started_at, written, failed, records = time.monotonic(), 0, 0, 0
    with bar, closing(runner.run(lambda done: bar.update(task, completed=done))) as outcomes:
        for outcome in outcomes:
            if outcome.failure:
                failed += 1
                console.print(printable(f"Failed: {outcome.failure.describe(outcome.file.name)}"))
            else:
                written += 1
                records += outcome.records
            bar.update(task, description=f"{written + failed}/{total} files")
    summary = [f"{counted(written, 'file')} written ({counted(records, 'record')})"]
    summary += [f"{plan.skipped:,} skipped"] if plan.skipped else []
    summary += [f"{failed:,} failed"] if failed else []
    console.print(f"{', '.join(summary)}, in {time.monotonic() - started_at:.1f} s.")
    return not failed
